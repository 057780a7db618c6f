"""Resolves the names that transformers accepts for a tensor: as saved or as loaded, with or without a prefix."""

import re
from collections import defaultdict
from dataclasses import replace

from quantize.architectures.description import Architecture, Slot
from quantize.formats.tensors import DTYPE_BYTES, Tensor

_LANGUAGE_MODEL = re.compile(r"^(model\.)?(language_model|text_model)\.")


class NameResolver:
    def __init__(self, architecture: Architecture, multimodal: bool) -> None:
        self._prefix, self._multimodal = architecture.prefix, multimodal
        self._saved = {slot.name: slot for slot in architecture.slots}
        self._parts: dict[str, list[Slot]] = defaultdict(list)
        for slot in architecture.slots:
            if slot.origin and slot.origin.name not in self._saved:
                self._parts[slot.origin.name].append(slot)

    def canonical(self, name: str) -> str | None:
        """Returns a tensor's name in the language model, or None if it is in another part of a multimodal model."""
        short = _LANGUAGE_MODEL.sub("", name)
        for option in (name, short, self._prefix + short):
            if option in self._saved or option in self._parts:
                return option
        if short.startswith(("layers.", "h.")):
            return self._prefix + short
        is_text = short != name or name.startswith((f"{self._prefix}layers.", "lm_head."))
        return short if is_text or not self._multimodal else None

    def slots_of(self, canonical: str) -> list[Slot]:
        """Returns the slots that a tensor fills: one, or several for a fused tensor such as a layer's experts."""
        return [self._saved[canonical]] if canonical in self._saved else self._parts.get(canonical, [])

    def assign(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the stored tensors by slot name. A tensor that fills no slot keeps its own name."""
        found: dict[str, Tensor] = {}
        for name, tensor in stored.items():
            if (canonical := self.canonical(name)) is None:
                continue
            # If a tensor is stored under two names, the fuller name wins.
            canonical = name if canonical != name and canonical in stored else canonical
            parts = self.split(canonical, tensor)
            parts = {slot: part for slot, part in parts.items() if slot == name or slot not in stored}
            found |= parts or {canonical: tensor}
        return found

    def split(self, canonical: str, tensor: Tensor) -> dict[str, Tensor]:
        """Splits a tensor into its slots. Returns nothing if it has no slot, or the wrong shape for its slots."""
        parts = {}
        for slot in self.slots_of(canonical):
            if slot.name == canonical or not slot.origin or slot.origin.shape == slot.shape:
                parts[slot.name] = tensor
            elif slot.origin.shape == tensor.shape and tensor.strides is None:
                offset = tensor.offset + slot.origin.offset * DTYPE_BYTES[tensor.dtype]
                parts[slot.name] = replace(tensor, shape=slot.shape, offset=offset).with_strides(slot.origin.strides)
        return parts
