"""The names that transformers accepts for a tensor: as saved or as in the running model, with or without a head."""

import re
from collections import defaultdict
from dataclasses import replace

from quantize.architectures.description import Architecture, Slot
from quantize.tensors import DTYPE_BYTES, Tensor

_LANGUAGE_MODEL = re.compile(r"^(model\.)?(language_model|text_model)\.")


class Names:
    def __init__(self, architecture: Architecture, multimodal: bool) -> None:
        self._prefix, self._multimodal = architecture.prefix, multimodal
        self._saved = {slot.name: slot for slot in architecture.slots}
        self._parts: dict[str, list[Slot]] = defaultdict(list)
        for slot in architecture.slots:
            if slot.origin and slot.origin.name not in self._saved:
                self._parts[slot.origin.name].append(slot)

    def whole(self, name: str) -> str | None:
        """As the whole language model has it. None for a tensor of another part of a multimodal model."""
        short = _LANGUAGE_MODEL.sub("", name)
        for option in (name, short, self._prefix + short):
            if option in self._saved or option in self._parts:
                return option
        if short.startswith(("layers.", "h.")):
            return self._prefix + short
        is_ours = short != name or name.startswith((f"{self._prefix}layers.", "lm_head."))
        return short if is_ours or not self._multimodal else None

    def slots_of(self, whole: str) -> list[Slot]:
        """One, or for a tensor that holds several, as fused experts do, all of those."""
        return [self._saved[whole]] if whole in self._saved else self._parts.get(whole, [])

    def place(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors by their slots' names, and those that have none by their own."""
        found: dict[str, Tensor] = {}
        for name, tensor in stored.items():
            if (whole := self.whole(name)) is None:
                continue
            # Where one is stored under two names, the fuller one counts.
            whole = name if whole != name and whole in stored else whole
            parts = self.cut(whole, tensor)
            found |= {slot: part for slot, part in parts.items() if slot == name or slot not in stored} or {
                whole: tensor
            }
        return found

    def cut(self, whole: str, tensor: Tensor) -> dict[str, Tensor]:
        """Empty if `tensor` is of no slot, or cannot hold those that its name promises."""
        parts = {}
        for slot in self.slots_of(whole):
            if slot.name == whole or not slot.origin or slot.origin.shape == slot.shape == tensor.shape:
                parts[slot.name] = tensor
            elif slot.origin.shape == tensor.shape and tensor.strides is None:
                offset = tensor.offset + slot.origin.offset * DTYPE_BYTES[tensor.dtype]
                part = replace(tensor, shape=slot.shape, offset=offset, strides=slot.origin.strides)
                parts[slot.name] = replace(part, strides=None) if _in_row_order(part) else part
        return parts


def _in_row_order(tensor: Tensor) -> bool:
    step = 1
    for length, stride in zip(reversed(tensor.shape), reversed(tensor.strides or ()), strict=True):
        if length > 1 and stride != step:
            return False
        step *= length
    return True
