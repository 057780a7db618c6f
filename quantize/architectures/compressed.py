"""Reads a checkpoint that compressed-tensors already quantized, through that library. This module imports torch."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor, compress_module
from compressed_tensors.quantization import QuantizationConfig, initialize_module_for_quantization
from compressed_tensors.utils.match import is_match, match_targets

from quantize.architectures.description import Architecture, Slot
from quantize.architectures.prequantized import SUBMIT_ORIGINAL
from quantize.formats.tensors import Shape
from quantize.introspection.errors import refuse_on_error
from quantize.introspection.limits import cpu_budget
from submission.errors import RefusedError

_DTYPES = {torch.int64: "I64", torch.int32: "I32", torch.int8: "I8", torch.uint8: "U8", torch.float8_e4m3fn: "F8_E4M3"}
_CPU_SECONDS, _SECONDS_PER_SLOT = 5, 0.002
_IGNORED_KEYS = ("sparsity_config", "transform_config", "version")


class SchemeLookup:
    def __init__(self, settings: dict[str, Any]) -> None:
        relevant = {key: value for key, value in settings.items() if key not in _IGNORED_KEYS}
        self.config = QuantizationConfig.model_validate(relevant)
        groups = self.config.config_groups.values()
        self._by_target = {target: scheme for scheme in groups if scheme.weights for target in scheme.targets}
        # compressed-tensors also matches a target by the module's class, so it needs an instance of each.
        self._linear, self._embedding = torch.nn.Linear(1, 1, device="meta"), torch.nn.Embedding(1, 1, device="meta")
        for scheme in groups:
            if not scheme.format and self.config.format not in ("mixed-precision", "dense"):
                scheme.format = self.config.format

    def find(self, names: list[str], is_embedding: bool = False) -> Any:
        """Returns the scheme of a module that has any of these names, or None if it is not quantized."""
        module = self._embedding if is_embedding else self._linear
        if any(is_match(name, module, self.config.ignore or []) for name in names):
            return None
        targets = [target for name in names for target in match_targets(name, module, self._by_target)]
        return self._by_target[targets[0]] if targets else None


def dequantize(schemes: SchemeLookup, module: str, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """Returns a module's weight, given its stored tensors keyed by the last part of their names."""
    scheme = schemes.find([module]) or schemes.find([module], is_embedding=True)
    weight: torch.Tensor = BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]
    return weight


def compressed_slots(architecture: Architecture, model: Any, settings: dict[str, Any]) -> tuple[Slot, ...]:
    """Returns the slots, with each quantized weight replaced by the tensors that store it."""
    with refuse_on_error("compressed-tensors cannot use the quantization_config of config.json", f"{SUBMIT_ORIGINAL}."):
        schemes = SchemeLookup(settings)
        if schemes.config.quantization_status != "compressed":
            raise RefusedError(
                "config.json has a quantization_config whose weights were not compressed. Save the model with "
                "save_compressed=True, or remove the quantization_config."
            )
        modules = dict(model.named_modules(remove_duplicate=False))
        slow = "config.json has a quantization_config whose ignore or targets patterns take too long to match."
        with cpu_budget(_CPU_SECONDS + len(architecture.slots) * _SECONDS_PER_SLOT, f"{slow} Simplify them."):
            return tuple(_expand_slots(architecture, modules, schemes))


def _expand_slots(architecture: Architecture, modules: dict[str, Any], schemes: SchemeLookup) -> Iterator[Slot]:
    cache: dict[tuple[int, Shape], dict[str, torch.Tensor]] = {}
    for slot in architecture.slots:
        names = [name.removesuffix(".weight") for name in (slot.name, (slot.origin or slot).name)]
        module = modules.get(names[1]) if slot.name.endswith(".weight") else None
        is_embedding = isinstance(module, torch.nn.Embedding)
        is_quantizable = slot.linear or is_embedding or isinstance(module, torch.nn.Linear)
        scheme = schemes.find(names, is_embedding) if is_quantizable else None
        if scheme is None:
            yield slot
            continue
        if (key := (id(scheme), slot.shape)) not in cache:
            cache[key] = _compressed_tensors(scheme, slot.shape)
        for suffix, tensor in cache[key].items():
            holds = math.prod(slot.shape) if suffix in ("weight", "weight_packed") else 0
            stored = Slot(f"{names[0]}.{suffix}", tuple(tensor.shape), dtype=_DTYPES.get(tensor.dtype), holds=holds)
            is_renamed = slot.origin is not None and module is not None
            origin = replace(slot.origin, name=f"{names[1]}.{suffix}") if slot.origin and is_renamed else None
            yield replace(stored, origin=origin and replace(origin, shape=stored.shape, strides=tensor.stride()))


def _compressed_tensors(scheme: Any, shape: Shape) -> dict[str, torch.Tensor]:
    module: Any = torch.nn.Linear(shape[1], shape[0], bias=False, device="meta", dtype=torch.bfloat16)
    module.quantization_scheme = scheme
    initialize_module_for_quantization(module, force_zero_point=False)
    compress_module(module)
    return dict(module.state_dict())
