"""The memory that serving takes, and what there is."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from checks.preflight.splitting import obstacle
from quantize.architectures.decoders import FAMILIES
from submission.facts import CacheLayers, ModelFacts
from submission.settings.placement import ServingClass
from submission.settings.serving import SMALL_REWARD_PARAMETERS, SMALLEST_VLLM_SHARE, Serving
from submission.spec import Spec

GIB = 2**30

# The interpreter and its libraries, or a CUDA context; and one step's activations.
_RUNTIME = {"embedded": GIB // 2, "vllm": 3 * GIB // 2}
# vLLM gives each candidate whole blocks of this many tokens.
_BLOCK_TOKENS = 16
# What the reward model holds at its peak, for each token and each unit of its width: one layer's activations.
_SCORING_NUMBERS = 16
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Need:
    weights: int
    cache: int
    runtime: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.runtime

    def __add__(self, other: "Need") -> "Need":
        return Need(self.weights + other.weights, self.cache + other.cache, self.runtime + other.runtime)


def need(model: ModelFacts, reward: ModelFacts | None, spec: Spec, serving: Serving, gpus: int, kernels: bool) -> Need:
    """For one request at the full window: a prompt that all candidates share, and each candidate's own reply."""
    return _of_model(model, spec, serving, gpus, kernels) + _of_reward(reward, spec, serving, gpus)


def need_of_each(
    serving_class: ServingClass, model: ModelFacts, reward: ModelFacts | None, spec: Spec, serving: Serving
) -> Need:
    """Of each GPU of a class, or of a pod that has none.

    The reward model lies whole on the first GPU. vLLM takes the same share of every GPU, so it counts against each.
    """
    gpus = usable_gpus(serving_class, serving)
    whole, parts = _of_model(model, spec, serving, gpus, kernels=False), max(1, gpus)
    part = Need(whole.weights // parts, whole.cache // parts, whole.runtime // parts)
    if reward and gpus and serving.starts_vllm:
        least = int(SMALLEST_VLLM_SHARE * serving_class.gpu_memory_gib * GIB)
        part += Need(0, 0, max(0, least - part.total))
    return part + _of_reward(reward, spec, serving, gpus)


def _of_reward(reward: ModelFacts | None, spec: Spec, serving: Serving, gpus: int) -> Need:
    if reward is None:
        return Need(0, 0, 0)
    if not gpus:
        return Need(4 * reward.parameters, 0, 0)
    tokens = spec.generation_params.best_of * spec.generation_params.reward_max_token_input
    width = 4 if reward.parameters <= SMALL_REWARD_PARAMETERS else 2
    scoring = _SCORING_NUMBERS * width * tokens * (reward.hidden_size or reward.heads * reward.head_size)
    # Beside vLLM it is in another process, with a CUDA context of its own.
    return Need(width * reward.parameters, 0, scoring + (_RUNTIME["embedded"] if serving.starts_vllm else 0))


def _of_model(model: ModelFacts, spec: Spec, serving: Serving, gpus: int, kernels: bool) -> Need:
    # torch computes in fp32 on a CPU and in 16 bits on a GPU.
    params, width = spec.generation_params, 2 if gpus else 4
    if serving.vllm.url:
        return Need(0, 0, _RUNTIME["embedded"])
    if serving.engine == "vllm":
        # It keeps quantized weights as they are, and narrows fp32.
        weights, width = min(model.artifact_bytes, 2 * model.parameters), 2
    elif kernels and not gpus and serving.embedded.kernels and _runs_natively(model, spec):
        # They hold a byte for each quantized weight, or two for fp8, and the rest as it is stored.
        kept, stored = model.unquantized_parameters, 4 if model.dtype == "float32" else 2
        weights = (model.parameters - kept) * (
            2 if (model.prequantized or spec.profile) == "fp8" else 1
        ) + kept * stored
    else:
        weights = model.parameters * width
    kv_cache = width * sum(_remembered(layers, model, spec, serving, gpus) for layers in _cache_layers(model))
    logits = 2 * 4 * params.best_of * model.vocabulary
    prefixes = serving.embedded.prefix_cache_mib * 2**20 if serving.engine == "embedded" else 0
    return Need(weights, kv_cache, (_RUNTIME[serving.engine] + logits) * max(1, gpus) + prefixes)


def _cache_layers(model: ModelFacts) -> tuple[CacheLayers, ...]:
    return model.cache or (CacheLayers(layers=model.layers, per_token=2 * model.kv_heads * model.head_size),)


def _remembered(layers: CacheLayers, model: ModelFacts, spec: Spec, serving: Serving, gpus: int) -> int:
    """The numbers that these layers hold. vLLM, too, needs room for a whole prompt while it reads one."""
    params, per_token = spec.generation_params, layers.per_token
    prompt, reply = params.max_input_tokens, params.max_output_tokens + _BLOCK_TOKENS
    tokens = prompt + params.best_of * reply
    if serving.engine == "vllm" and model.latent_size and per_token:
        per_token = model.latent_size * max(1, gpus)
    elif 0 < model.kv_heads < gpus:  # each GPU holds a copy of one
        per_token = per_token * gpus // model.kv_heads
    if serving.engine == "embedded" and model.shared_context is not None and _context(spec) > model.shared_context:
        tokens = (params.best_of + 1) * min(prompt + reply, layers.window or prompt + reply)
    return layers.layers * (per_token * tokens + layers.state * (params.best_of + 1))


def _context(spec: Spec) -> int:
    return spec.generation_params.max_input_tokens + spec.generation_params.max_output_tokens


def _runs_natively(model: ModelFacts, spec: Spec) -> bool:
    if model.native_context is None:
        # Such a stack has already served, so it gets the benefit of the doubt.
        return model.architecture.removesuffix("ForCausalLM").lower() in FAMILIES
    return _context(spec) <= model.native_context


def usable_gpus(serving_class: ServingClass, serving: Serving) -> int:
    return serving_class.gpus if serving.starts_vllm else min(1, serving_class.gpus)


def capacity(serving_class: ServingClass, serving: Serving) -> int:
    if not serving_class.gpus:
        return serving_class.capacity_bytes
    share = serving.vllm.gpu_memory_share if serving.engine == "vllm" else 1
    return int(serving_class.gpu_memory_gib * GIB * usable_gpus(serving_class, serving) * share)


def splits_across(model: ModelFacts, gpus: int) -> bool:
    return obstacle(model, gpus) is None


def gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / 2**20:.0f} MiB"


@cache
def has_native_kernels() -> bool:
    """Whether the predictor's own CPU kernels are built, and this processor runs them."""
    with suppress(OSError, ImportError):
        return find_spec("serving._kernels") is not None and " avx2 " in Path("/proc/cpuinfo").read_text()
    return False


@cache
def machine_memory() -> int:
    """All of it, not what is free now, so that a verdict does not depend on the moment."""
    import psutil

    total: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        return min(total, int(_CONTAINER_LIMIT.read_text()))
    return total
