"""A checkpoint that compressed-tensors has already quantized, as that library reads it. This imports torch."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor, compress_module
from compressed_tensors.quantization import QuantizationConfig, initialize_module_for_quantization
from compressed_tensors.utils.match import is_match, match_targets

from quantize.architectures.description import Architecture, Slot
from quantize.architectures.prequantized import ORIGINAL
from quantize.reference.blame import blamed
from quantize.reference.limits import cpu_budget
from quantize.tensors import Shape
from submission.errors import RefusedError

_DTYPES = {torch.int64: "I64", torch.int32: "I32", torch.int8: "I8", torch.uint8: "U8", torch.float8_e4m3fn: "F8_E4M3"}
_CPU_SECONDS, _SECONDS_PER_SLOT = 5, 0.002
_NOT_OF_THE_SCHEME = ("sparsity_config", "transform_config", "version")


class Schemes:
    """Which scheme each module has."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.config = QuantizationConfig.model_validate(
            {key: value for key, value in settings.items() if key not in _NOT_OF_THE_SCHEME}
        )
        groups = self.config.config_groups.values()
        self._by_target = {target: scheme for scheme in groups if scheme.weights for target in scheme.targets}
        self._kinds = {False: torch.nn.Linear(1, 1, device="meta"), True: torch.nn.Embedding(1, 1, device="meta")}
        for scheme in groups:
            if not scheme.format and self.config.format not in ("mixed-precision", "dense"):
                scheme.format = self.config.format

    def of(self, names: list[str], is_embedding: bool = False) -> Any:
        """None for a module that is not quantized. It may be known under several names."""
        module = self._kinds[is_embedding]
        if any(is_match(name, module, self.config.ignore or []) for name in names):
            return None
        targets = [target for name in names for target in match_targets(name, module, self._by_target)]
        return self._by_target[targets[0]] if targets else None


def dequantized(schemes: Schemes, module: str, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """`tensors` are the module's own, by the last part of their names."""
    scheme = schemes.of([module]) or schemes.of([module], is_embedding=True)
    weight: torch.Tensor = BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]
    return weight


def as_compressed(architecture: Architecture, model: Any, settings: dict[str, Any]) -> tuple[Slot, ...]:
    """The slots, with each quantized weight replaced by the tensors that stand for it."""
    with blamed("compressed-tensors cannot use the quantization_config of config.json", f"{ORIGINAL}."):
        schemes = Schemes(settings)
        if schemes.config.quantization_status != "compressed":
            raise RefusedError(
                "config.json has a quantization_config whose weights were not compressed. Save the model with "
                "save_compressed=True, or remove the quantization_config."
            )
        modules = dict(model.named_modules(remove_duplicate=False))
        slow = "config.json has a quantization_config whose ignore or targets patterns take too long to match."
        with cpu_budget(_CPU_SECONDS + len(architecture.slots) * _SECONDS_PER_SLOT, f"{slow} Simplify them."):
            return tuple(_slots(architecture, modules, schemes))


def _slots(architecture: Architecture, modules: dict[str, Any], schemes: Schemes) -> Iterator[Slot]:
    known: dict[tuple[int, Shape], dict[str, torch.Tensor]] = {}
    for slot in architecture.slots:
        names = [name.removesuffix(".weight") for name in (slot.name, (slot.origin or slot).name)]
        module = modules.get(names[1]) if slot.name.endswith(".weight") else None
        is_embedding = isinstance(module, torch.nn.Embedding)
        can_be = slot.linear or is_embedding or isinstance(module, torch.nn.Linear)
        scheme = schemes.of(names, is_embedding) if can_be else None
        if scheme is None:
            yield slot
            continue
        if (key := (id(scheme), slot.shape)) not in known:
            known[key] = _tensors(scheme, slot.shape)
        for ending, tensor in known[key].items():
            holds = math.prod(slot.shape) if ending in ("weight", "weight_packed") else 0
            stored = Slot(f"{names[0]}.{ending}", tuple(tensor.shape), dtype=_DTYPES.get(tensor.dtype), holds=holds)
            is_renamed = slot.origin is not None and module is not None
            origin = replace(slot.origin, name=f"{names[1]}.{ending}") if slot.origin and is_renamed else None
            yield replace(stored, origin=origin and replace(origin, shape=stored.shape, strides=tensor.stride()))


def _tensors(scheme: Any, shape: Shape) -> dict[str, torch.Tensor]:
    module: Any = torch.nn.Linear(shape[1], shape[0], bias=False, device="meta", dtype=torch.bfloat16)
    module.quantization_scheme = scheme
    initialize_module_for_quantization(module, force_zero_point=False)
    compress_module(module)
    return dict(module.state_dict())
