"""Any artifact as a transformers model, with its weights dequantized once, at load."""

from typing import Any

import torch
import transformers

from serving.checkpoint import Checkpoint, Weight
from submission.errors import RefusedError


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def dtype_for(device: torch.device) -> torch.dtype:
    """Most CPUs only emulate half precision, several times slower."""
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16


def read_config(checkpoint: Checkpoint) -> Any:
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, local_files_only=True, trust_remote_code=False)
    if hasattr(config, "quantization_config"):
        del config.quantization_config
    return config


def load_model(checkpoint: Checkpoint, config: Any, classes: Any, device: torch.device, **options: Any) -> Any:
    """`classes` is one of transformers' mappings from a config's class to a model's."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if type(config) not in classes:
        raise RefusedError(f"transformers has no model of the kind needed for {config.model_type}.")
    dtype = dtype_for(device)
    state = {name: _tensor(checkpoint.weight(name), dtype) for name in checkpoint.names()}
    model, report = classes[type(config)].from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise RefusedError(f"The artifact in {checkpoint.folder} has no tensor {missing[0]}. Build it again.")
    return model.to(device).eval().requires_grad_(False)


def _tensor(weight: Weight, dtype: torch.dtype) -> torch.Tensor:
    values = torch.from_numpy(weight.values)
    if weight.dtype == "BF16":
        values = values.view(torch.bfloat16)
    if weight.scales is not None:
        scales = torch.from_numpy(weight.scales)
        values = (values.reshape(*scales.shape, -1).float() * scales[..., None]).reshape(values.shape)
    return values.to(dtype) if values.is_floating_point() else values
