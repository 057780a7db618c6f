"""The memory that serving takes, and what there is."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from quantize.native import FAMILIES
from submission.facts import ModelFacts
from submission.placement import ServingClass
from submission.serving import Serving
from submission.spec import Spec

GIB = 2**30

# The interpreter and its libraries, or a CUDA context; and one step's activations.
_RUNTIME = {"embedded": GIB // 2, "vllm": 3 * GIB // 2}
# vLLM gives each candidate whole blocks of this many tokens.
_BLOCK_TOKENS = 16
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Need:
    weights: int
    cache: int
    runtime: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.runtime


def need(model: ModelFacts, reward: ModelFacts | None, spec: Spec, serving: Serving, gpus: int, kernels: bool) -> Need:
    """For one request at the full window: a prompt that all candidates share, and each candidate's own reply."""
    # torch computes in fp32 on a CPU and in 16 bits on a GPU.
    params, width = spec.generation_params, 2 if gpus else 4
    reward_weights = reward.parameters * width if reward else 0
    if serving.vllm.url:
        return Need(reward_weights, 0, _RUNTIME["embedded"])
    if serving.engine == "vllm":
        # It keeps quantized weights as they are, and narrows fp32.
        weights, width = min(model.artifact_bytes, 2 * model.parameters), 2
    elif kernels and not gpus and serving.embedded.kernels and _runs_natively(model, spec):
        # They hold a byte for each quantized weight, or two for fp8, and the rest as it is stored.
        kept, stored = model.unquantized_parameters, 4 if model.dtype == "float32" else 2
        weights = (model.parameters - kept) * (2 if spec.profile == "fp8" else 1) + kept * stored
    else:
        weights = model.parameters * width
    tokens = params.max_input_tokens + params.best_of * (params.max_output_tokens + _BLOCK_TOKENS)
    # With more GPUs than key-value heads, each GPU holds a copy of one.
    kv_cache = 2 * model.layers * max(model.kv_heads, gpus) * model.head_size * width * tokens
    logits = 2 * 4 * params.best_of * model.vocabulary
    prefixes = serving.embedded.prefix_cache_mib * 2**20 if serving.engine == "embedded" else 0
    return Need(weights + reward_weights, kv_cache, _RUNTIME[serving.engine] * max(1, gpus) + logits + prefixes)


def _runs_natively(model: ModelFacts, spec: Spec) -> bool:
    if model.native_context is None:
        # Such a stack has already served, so it gets the benefit of the doubt.
        return model.architecture.removesuffix("ForCausalLM").lower() in FAMILIES
    return spec.generation_params.max_input_tokens + spec.generation_params.max_output_tokens <= model.native_context


def usable_gpus(serving_class: ServingClass, serving: Serving) -> int:
    return serving_class.gpus if serving.engine == "vllm" else min(1, serving_class.gpus)


def capacity(serving_class: ServingClass, serving: Serving) -> int:
    if not serving_class.gpus:
        return serving_class.capacity_bytes
    share = serving.vllm.gpu_memory_share if serving.engine == "vllm" else 1
    return int(serving_class.gpu_memory_gib * GIB * usable_gpus(serving_class, serving) * share)


def splits_across(model: ModelFacts, gpus: int) -> bool:
    """vLLM's rule for tensor parallelism."""
    return gpus <= 1 or (model.heads % gpus == 0 and (model.kv_heads % gpus == 0 or gpus % model.kv_heads == 0))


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
