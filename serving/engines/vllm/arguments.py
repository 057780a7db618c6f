"""The arguments and variables with which vLLM is started."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from quantize.architectures.vllm import overrides
from serving.artifacts.checkpoint import ArtifactCheckpoint
from serving.engines.vllm import plugin
from serving.engines.vllm.engine import DEFAULT_MAX_LOGPROBS
from submission.errors import SlipwayError
from submission.settings.engines import ADAPTERS_PER_BATCH, COMPILE_KEY_VARIABLE, EngineConfig, EngineSettings
from submission.settings.serving import MAX_SEQUENCES, MIN_VLLM_SHARE, VllmSettings

# vLLM's cache keys cover the model's path, so every model has this one, relative to vLLM's working directory.
MODEL_FOLDER = "model"

_SECRET_PREFIXES = (
    "AWS_",
    "HF_TOKEN",
    "PULUMI_",
    "SLIPWAY_API_KEY",
    "SLIPWAY_ENGINE",
    "SLIPWAY_PREDICTOR",
    COMPILE_KEY_VARIABLE,
)
_DEFAULT_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
    # Without this (in GiB), vLLM on a CPU would claim most of the machine's memory.
    "VLLM_CPU_KVCACHE_SPACE": "2",
}
# The variable of each cache of compiled code, and its subfolder.
_CACHES = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "CUDA_CACHE_PATH": "cuda",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
}
# The head is left out. With LoRA enabled on it, vLLM crashes when it scores a prompt in a batch of several requests.
_ADAPTED_MODULES = [f"{name}_proj" for name in ("q", "k", "v", "qkv", "o", "gate", "up", "gate_up", "down")]
# Enough top log-probabilities for `slipway compare` to see most of a KL divergence.
_MAX_LOGPROBS = 512
# From Blackwell (compute capability 10.0) on, vLLM chooses this w8a8 kernel, which cannot run there. Triton's can.
_BLACKWELL, _INT8_KERNEL = 100, "CutlassInt8ScaledMMLinearKernel"
# On Hopper, vLLM prefers Humming's kernel for int8 experts, but only Marlin's supports one scale for each row.
_HOPPER = 90


@dataclass(frozen=True)
class GpuInfo:
    count: int = 0
    reward_share: float = 0.0  # the share of the first GPU's memory that the reward model needs
    capability: int = 0  # the highest compute capability, such as 90, or 0 if it is unknown
    name: str = ""


def model_arguments(config: EngineConfig, checkpoint: ArtifactCheckpoint, gpus: GpuInfo) -> list[str]:
    """Returns the arguments that decide what vLLM computes. The operator's must follow them."""
    settings = config.serving.vllm
    # vLLM treats --model as this positional argument, and refuses both.
    argv = ["serve", *([] if settings.has_argument("--model") else [MODEL_FOLDER])]
    argv += ["--served-model-name", "model", "--max-model-len", str(config.context), "--generation-config", "vllm"]
    argv += ["--enable-prefix-caching", "--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
    argv += ["--middleware", f"{plugin.MODULE}.SwapRoute", "--worker-extension-cls", f"{plugin.MODULE}.SwappingWorker"]
    # --max-num-seqs must not exceed the operator's --max-num-batched-tokens, nor override their --config file.
    if not settings.has_argument("--max-num-batched-tokens", "--config"):
        sequences = min(settings.concurrency * config.best_of, config.max_sequences or MAX_SEQUENCES)
        argv += ["--max-num-seqs", str(sequences)]
    if max_logprobs(settings) != DEFAULT_MAX_LOGPROBS:
        argv += ["--max-logprobs", str(_MAX_LOGPROBS)]
    if (changed := overrides(checkpoint.config)) and not settings.has_argument("--hf-overrides"):
        argv += ["--hf-overrides", json.dumps(changed)]
    argv += adapter_arguments(config.sharing)
    if not gpus.count:
        return [*argv, "--dtype", "float32", "--enforce-eager"]
    argv += ["--tensor-parallel-size", str(gpus.count)]
    return [*argv, "--moe-backend", "marlin"] if gpus.capability == _HOPPER and has_int8_experts(checkpoint) else argv


def memory_arguments(config: EngineConfig, gpus: GpuInfo) -> list[str]:
    if not gpus.count:
        return []
    # vLLM takes this share of every GPU, though the reward model is on the first alone.
    share = config.serving.vllm.gpu_memory_share - gpus.reward_share
    if config.kv_cache_bytes:
        # vLLM then only checks that the share is free. It skips its measurement, which a neighbour's start would upset.
        return [
            "--gpu-memory-utilization",
            f"{max(share, 0.001):.3f}",
            "--kv-cache-memory-bytes",
            str(config.kv_cache_bytes),
        ]
    if gpus.reward_share and share < MIN_VLLM_SHARE:
        raise SlipwayError(
            f"The reward model needs {gpus.reward_share:.0%} of a GPU's memory, which leaves vLLM too little. "
            "Lower best_of or reward_max_token_input, or use a larger GPU."
        )
    return ["--gpu-memory-utilization", f"{share:.3f}"]


def max_logprobs(settings: VllmSettings) -> int:
    """Returns how many top log-probabilities vLLM can be asked for."""
    is_operators = settings.url or settings.has_argument("--max-logprobs", "--config")
    return DEFAULT_MAX_LOGPROBS if is_operators else _MAX_LOGPROBS


def adapter_arguments(sharing: EngineSettings) -> list[str]:
    if not sharing.max_adapter_rank:
        return []
    limits = {
        "--max-lora-rank": sharing.max_adapter_rank,
        "--max-loras": min(ADAPTERS_PER_BATCH, sharing.max_adapters),
        "--max-cpu-loras": sharing.max_adapters,
    }
    options = [word for option, limit in limits.items() for word in (option, str(limit))]
    return ["--enable-lora", "--lora-target-modules", *_ADAPTED_MODULES, *options]


def has_int8_experts(checkpoint: ArtifactCheckpoint) -> bool:
    groups = checkpoint.config.get("quantization_config", {}).get("config_groups", {}).values()
    weights = [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]
    is_int8 = any((each.get("type", "int"), each.get("num_bits", 8)) == ("int", 8) for each in weights)
    return is_int8 and any(".experts." in name for name in checkpoint.names())


def base_environment(inherited: Mapping[str, str], key: str, caches: Path, forks: bool) -> dict[str, str]:
    """Returns vLLM's environment: none of the engine's secrets, and an API key so that no one else can call it."""
    kept = {name: value for name, value in inherited.items() if not name.startswith(_SECRET_PREFIXES)}
    folders = {variable: str(caches / name) for variable, name in _CACHES.items()}
    # A spawned process imports everything again. vLLM spawns all the same if CUDA has been initialized.
    method = {"VLLM_WORKER_MULTIPROC_METHOD": "fork" if forks else "spawn"}
    return {**_DEFAULT_ENVIRONMENT, **folders, **method, **kept, "VLLM_API_KEY": key}


def model_environment(inherited: Mapping[str, str], config: EngineConfig, gpus: GpuInfo) -> dict[str, str]:
    """Returns the variables that vLLM reads only once it has its arguments."""
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if config.sharing.max_adapter_rank else {}
    if gpus.capability >= _BLACKWELL:
        disabled = [*inherited.get("VLLM_DISABLED_KERNELS", "").split(","), _INT8_KERNEL]
        variables["VLLM_DISABLED_KERNELS"] = ",".join(dict.fromkeys(filter(None, disabled)))
    return variables
