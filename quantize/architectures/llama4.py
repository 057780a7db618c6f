"""Llama 4's experts. Unquantized they are two tensors a layer; quantized, engines want a Linear for each part."""

from collections.abc import Iterable, Iterator

from quantize.architectures.description import Origin, Slot

MODEL_TYPES = ("llama4", "llama4_text")

FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def experts_apart(slots: Iterable[Slot]) -> Iterator[Slot]:
    """A fused tensor is [experts, inputs, outputs], so each part lies transposed in it."""
    for slot in slots:
        block, _, ending = slot.name.rpartition(".")
        if not (block.endswith(".experts") and ending in FUSED):
            yield slot
            continue
        experts, inputs, width = slot.shape
        outputs = width // len(FUSED[ending])
        for expert in range(experts):
            for number, part in enumerate(FUSED[ending]):
                origin = Origin(slot.name, slot.shape, expert * inputs * width + number * outputs, (1, width))
                yield Slot(f"{block}.{expert}.{part}.weight", (outputs, inputs), linear=True, origin=origin)
