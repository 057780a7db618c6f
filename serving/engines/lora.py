"""Reads the weights of an unmerged LoRA, and checks them against the base model before an engine sees them."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from quantize.architectures import architecture_of
from quantize.architectures.config import ModelConfig
from quantize.formats.tensors import Shape, brief
from serving.artifacts.checkpoint import StoredTensor
from submission.errors import RefusedError

_KEY = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<letter>[AB])\.weight")
_DTYPES = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
# A bound on the product of the norms of A and B, far above what training gives. An overflow would leave NaN in vLLM's
# KV cache, where it spoils other submissions' replies.
_MAX_NORM = 4096


@dataclass(frozen=True)
class LoraWeights:
    # Each module's lora_A [rank, inputs] and lora_B [outputs, rank]. The scale is part of lora_B.
    matrices: dict[str, tuple[StoredTensor, StoredTensor]]
    rank: int
    # The safetensors file that they came from.
    file: bytes


def linear_shapes(config: dict[str, Any]) -> dict[str, Shape]:
    """Returns the weight's shape for each module that a LoRA may change, given an artifact's config."""
    unquantized = {key: value for key, value in config.items() if key != "quantization_config"}
    slots = architecture_of(ModelConfig("The model", unquantized, "model")).slots
    return {slot.name.removesuffix(".weight"): slot.shape for slot in slots if slot.linear}


def parse_lora(file: bytes, shapes: dict[str, Shape], max_rank: int) -> LoraWeights:
    """Reads a file that `python -m quantize --unmerged` wrote. Raises unless it fits a base with these `shapes`."""
    parts = _read_tensors(file)
    if not parts or len({tensor.dtype for tensor in parts.values()}) > 1:
        raise _refusal("it must hold matrices, all of one dtype")
    matrices, ranks = {}, set()
    for module in dict.fromkeys(module for module, _ in parts):
        a, b = parts.get((module, "A")), parts.get((module, "B"))
        if a is None or b is None or len(a.values) != b.values.shape[1]:
            raise _refusal(f"it has no pair of matrices for {brief(module)}")
        if shapes.get(module) != (len(b.values), a.values.shape[1]):
            raise _refusal(f"the base has no linear layer {brief(module)} of its shape")
        if not (np.isfinite(a.floats()).all() and np.isfinite(b.floats()).all()):
            raise _refusal(f"its matrices for {brief(module)} hold NaN or infinity")
        if (norm := _norm(a) * _norm(b)) > _MAX_NORM:
            raise _refusal(f"its matrices for {brief(module)} are large enough to overflow (a norm of {norm:.2g})")
        matrices[module] = a, b
        ranks.add(len(a.values))
    if len(ranks) > 1 or not 0 < (rank := max(ranks)) <= max_rank:
        raise _refusal(f"its matrices must all have one rank, from 1 to {max_rank}")
    return LoraWeights(matrices, rank, file)


def null_lora(shapes: dict[str, Shape]) -> LoraWeights:
    """Returns a LoRA that changes nothing."""
    module, (rows, columns) = next(iter(shapes.items()))
    sizes = {"A": (1, columns), "B": (rows, 1)}
    zeros = {f"base_model.model.{module}.lora_{key}.weight": np.zeros(size, np.float32) for key, size in sizes.items()}
    return parse_lora(safetensors.numpy.save(zeros), shapes, 1)


def _norm(tensor: StoredTensor) -> float:
    return float(np.linalg.norm(tensor.floats().astype(np.float64)))


def _read_tensors(file: bytes) -> dict[tuple[str, str], StoredTensor]:
    """Returns the matrices by module and letter."""
    try:
        entries = safetensors.deserialize(file)
    except safetensors.SafetensorError as error:
        raise _refusal(f"it is not a safetensors file ({error})") from None
    parts = {}
    for key, entry in entries:
        if not (match := _KEY.fullmatch(key)) or entry["dtype"] not in _DTYPES or len(entry["shape"]) != 2:
            raise _refusal(f"{brief(key)} is not a LoRA matrix")
        values = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
        parts[match["module"], match["letter"]] = StoredTensor(values, entry["dtype"])
    return parts


def _refusal(reason: str) -> RefusedError:
    return RefusedError(f"The engine refuses the adapter: {reason}.")
