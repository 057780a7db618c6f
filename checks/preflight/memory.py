"""Estimates of the memory that serving a submission needs, and of the memory that is available. All are in bytes."""

from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cache
from importlib.util import find_spec
from operator import add
from pathlib import Path

from quantize.architectures.embedded_engine import NATIVE_FAMILIES
from submission.facts import CacheLayers, ModelFacts
from submission.settings.placement import ServingClass
from submission.settings.serving import MIN_VLLM_SHARE, SMALL_REWARD_PARAMETERS, ServingSettings
from submission.spec import Spec

GIB = 2**30

# Fixed overhead: the interpreter and its libraries, or a CUDA context, plus one step's activations.
_RUNTIME_BYTES = {"embedded": GIB // 2, "vllm": 3 * GIB // 2}
# vLLM gives each candidate whole blocks of this many tokens.
_BLOCK_TOKENS = 16
# vLLM aligns a hybrid model's pages to this many tokens, and pads a group of layers by at most this factor.
_STATE_CHUNK_TOKENS, _GROUP_PADDING = 256, 1.5
# The reward model's peak activations (one layer's), as values per token and per unit of hidden size.
_REWARD_ACTIVATIONS = 16
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class MemoryEstimate:
    weights: int
    kv_cache: int
    runtime: int

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.runtime

    def __add__(self, other: "MemoryEstimate") -> "MemoryEstimate":
        return MemoryEstimate(*map(add, astuple(self), astuple(other)))


def estimate(
    model: ModelFacts, reward: ModelFacts | None, spec: Spec, serving: ServingSettings, gpus: int, kernels: bool
) -> MemoryEstimate:
    """Estimates one request of the maximum length: a prompt that all candidates share, and each candidate's reply."""
    return _estimate_model(model, spec, serving, gpus, kernels) + _estimate_reward_model(reward, spec, serving, gpus)


def estimate_per_gpu(
    serving_class: ServingClass, model: ModelFacts, reward: ModelFacts | None, spec: Spec, serving: ServingSettings
) -> MemoryEstimate:
    """Estimates the memory on each GPU of a serving class, or in the pod if it has no GPUs.

    The whole reward model is on the first GPU. vLLM takes the same share of every GPU, so the reward model counts
    against each.
    """
    gpus = usable_gpus(serving_class, serving)
    whole, parts = _estimate_model(model, spec, serving, gpus, kernels=False), max(1, gpus)
    part = MemoryEstimate(whole.weights // parts, whole.kv_cache // parts, whole.runtime // parts)
    if reward and gpus and serving.starts_vllm:
        minimum = int(MIN_VLLM_SHARE * serving_class.gpu_memory_gib * GIB)
        part += MemoryEstimate(0, 0, max(0, minimum - part.total))
    return part + _estimate_reward_model(reward, spec, serving, gpus)


def _estimate_reward_model(
    reward: ModelFacts | None, spec: Spec, serving: ServingSettings, gpus: int
) -> MemoryEstimate:
    if reward is None:
        return MemoryEstimate(0, 0, 0)
    if not gpus:
        return MemoryEstimate(4 * reward.parameters, 0, 0)
    tokens = spec.generation_params.best_of * spec.generation_params.reward_max_token_input
    width = 4 if reward.parameters <= SMALL_REWARD_PARAMETERS else 2
    scoring = _REWARD_ACTIVATIONS * width * tokens * (reward.hidden_size or reward.heads * reward.head_size)
    # Next to vLLM the reward model runs in another process, with a CUDA context of its own.
    context = _RUNTIME_BYTES["embedded"] if serving.starts_vllm else 0
    return MemoryEstimate(width * reward.parameters, 0, scoring + context)


def _estimate_model(
    model: ModelFacts, spec: Spec, serving: ServingSettings, gpus: int, kernels: bool
) -> MemoryEstimate:
    # `width` is the bytes of one value: torch computes in fp32 on a CPU, and in 16 bits on a GPU.
    params, width = spec.generation_params, 2 if gpus else 4
    if serving.vllm.url:
        return MemoryEstimate(0, 0, _RUNTIME_BYTES["embedded"])
    if serving.engine == "vllm":
        # vLLM keeps quantized weights as they are, and narrows fp32.
        weights, width = min(model.artifact_bytes, 2 * model.parameters), 2
    elif kernels and not gpus and serving.embedded.kernels and _runs_natively(model, spec):
        # The native kernels hold a byte for each quantized weight, or two for fp8, and the rest as it is stored.
        unquantized, unquantized_width = model.unquantized_parameters, 4 if model.dtype == "float32" else 2
        quantized_width = 2 if (model.prequantized or spec.profile) == "fp8" else 1
        weights = (model.parameters - unquantized) * quantized_width + unquantized * unquantized_width
    else:
        weights = model.parameters * width
    groups = model.cache or (CacheLayers(layers=model.layers, per_token=2 * model.kv_heads * model.head_size),)
    kv_cache = width * sum(_cached_values(layers, model, spec, serving, gpus) for layers in groups)
    logits = 2 * 4 * params.best_of * model.vocabulary  # two float32 rows for each candidate
    prefixes = serving.embedded.prefix_cache_mib * 2**20 if serving.engine == "embedded" else 0
    return MemoryEstimate(weights, kv_cache, (_RUNTIME_BYTES[serving.engine] + logits) * max(1, gpus) + prefixes)


def _cached_values(layers: CacheLayers, model: ModelFacts, spec: Spec, serving: ServingSettings, gpus: int) -> int:
    """Counts the values in these layers' KV cache and state. Even vLLM holds a whole prompt during prefill."""
    params, per_token = spec.generation_params, layers.per_token
    prompt, reply = params.max_input_tokens, params.max_output_tokens + _BLOCK_TOKENS
    tokens = prompt + params.best_of * reply
    if serving.engine == "vllm" and model.latent_size and per_token:
        per_token = model.latent_size * max(1, gpus)
    elif 0 < model.kv_heads < gpus:  # each GPU holds a copy of one KV head
        per_token = per_token * gpus // model.kv_heads
    if serving.engine == "embedded" and model.shared_context is not None and _context(spec) > model.shared_context:
        tokens = (params.best_of + 1) * min(prompt + reply, layers.window or prompt + reply)
    return layers.layers * (per_token * tokens + layers.state * (params.best_of + 1))


def _context(spec: Spec) -> int:
    return spec.generation_params.max_input_tokens + spec.generation_params.max_output_tokens


def _runs_natively(model: ModelFacts, spec: Spec) -> bool:
    if model.native_context is None:
        # An earlier release recorded these facts. Its stack has already served, so assume the best for its family.
        return model.architecture.removesuffix("ForCausalLM").lower() in NATIVE_FAMILIES
    return _context(spec) <= model.native_context


def usable_gpus(serving_class: ServingClass, serving: ServingSettings) -> int:
    return serving_class.gpus if serving.starts_vllm else min(1, serving_class.gpus)


def capacity(serving_class: ServingClass, serving: ServingSettings) -> int:
    if not serving_class.gpus:
        return serving_class.capacity_bytes
    share = serving.vllm.gpu_memory_share if serving.engine == "vllm" else 1
    return int(serving_class.gpu_memory_gib * GIB * usable_gpus(serving_class, serving) * share)


def format_memory(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / 2**20:.0f} MiB"


@cache
def has_native_kernels() -> bool:
    """Returns True if the predictor's native CPU kernels are built and this processor can run them."""
    with suppress(OSError, ImportError):
        return find_spec("serving._kernels") is not None and " avx2 " in Path("/proc/cpuinfo").read_text()
    return False


@cache
def machine_memory() -> int:
    """Returns the total memory, not the free memory, so that a verdict does not change from moment to moment."""
    import psutil

    total: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        return min(total, int(_CONTAINER_LIMIT.read_text()))
    return total


def recurrent_block_bytes(model: ModelFacts) -> int:
    """Returns an upper bound on one block of vLLM's cache for a model with recurrent layers, or 0 for any other.

    vLLM needs a block for each sequence that it may run. A block has a page for each layer of a group, and a page holds
    a layer's state in fp32, rounded up to a whole chunk of another layer's keys and values.
    """
    recurrent = [layers for layers in model.cache if layers.state]
    chunk = 2 * _STATE_CHUNK_TOKENS * max((layers.per_token for layers in model.cache), default=0)
    page = 4 * max((layers.state for layers in recurrent), default=0) + chunk
    return int(_GROUP_PADDING * sum(layers.layers for layers in recurrent) * page)
