"""Loads an artifact as a transformers model, dequantizing its weights once at load time."""

import os
from typing import Any

import torch
import transformers

from quantize.architectures import llama4
from quantize.architectures.hf_config import attention_kwargs, inference_config
from quantize.architectures.prequantized import is_profile_format
from serving.artifacts.checkpoint import ArtifactCheckpoint, StoredTensor
from serving.engines.prepacked_linear import prepack
from submission.errors import RefusedError

# Some models would otherwise download kernels from the Hub and run them.
os.environ.setdefault("USE_HUB_KERNELS", "0")


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def dtype_for(device: torch.device) -> torch.dtype:
    """Chooses half precision on a GPU only. Most CPUs emulate it, several times slower than float32."""
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16


def load_causal_model(checkpoint: ArtifactCheckpoint, threads: int) -> Any:
    torch.set_num_threads(threads)
    config, device = inference_config(checkpoint.config), best_device()
    model = load_model(checkpoint, config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING, device, **attention_kwargs(config))
    if device.type == "cpu":
        prepack(model)
    return model


def load_model(checkpoint: ArtifactCheckpoint, config: Any, classes: Any, device: torch.device, **options: Any) -> Any:
    """Builds the model. `classes` is a transformers mapping from config class to model class."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if type(config) not in classes:
        raise RefusedError(f"transformers has no model of the kind needed for {config.model_type}.")
    dtype = options.pop("dtype", None) or dtype_for(device)
    state = _state_dict(checkpoint, dtype)
    if config.model_type in llama4.MODEL_TYPES:
        _fuse_experts(state, config.num_local_experts)
    model, report = classes[type(config)].from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise RefusedError(f"The artifact in {checkpoint.folder} has no tensor {missing[0]}. Build it again.")
    return model.to(device).eval().requires_grad_(False)


def _state_dict(checkpoint: ArtifactCheckpoint, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    settings = checkpoint.config.get("quantization_config") or {}
    if settings.get("quant_method") != "compressed-tensors" or is_profile_format(settings):
        return {name: _dequantize(checkpoint.weight(name), dtype) for name in checkpoint.names()}
    from quantize.architectures.compressed import SchemeLookup, dequantize

    schemes, state = SchemeLookup(settings), {}
    for name in checkpoint.names():
        if parts := checkpoint.parts(name):
            tensors = {suffix: _as_stored(part) for suffix, part in parts.items()}
            state[name] = dequantize(schemes, name.removesuffix(".weight"), tensors).to(dtype)
        else:
            state[name] = _dequantize(checkpoint.weight(name), dtype)
    return state


def _fuse_experts(state: dict[str, torch.Tensor], experts: int) -> None:
    """Stacks Llama 4's experts, which the artifact stores one by one, into the tensors that transformers expects."""
    for block in [name.removesuffix(".0.down_proj.weight") for name in state if ".experts.0.down_proj." in name]:
        for suffix, parts in llama4.FUSED.items():
            each = [torch.cat([state.pop(f"{block}.{n}.{part}.weight") for part in parts]).T for n in range(experts)]
            state[f"{block}.{suffix}"] = torch.stack(each)


def _as_stored(weight: StoredTensor) -> torch.Tensor:
    values = torch.from_numpy(weight.values)
    dtype = {"BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn}.get(weight.dtype)
    return values.view(dtype) if dtype else values


def _dequantize(weight: StoredTensor, dtype: torch.dtype) -> torch.Tensor:
    values = _as_stored(weight)
    if weight.scales is not None:
        scales = torch.from_numpy(weight.scales)
        values = (values.reshape(*scales.shape, -1).float() * scales[..., None]).reshape(values.shape)
    return values.to(dtype) if values.is_floating_point() else values
