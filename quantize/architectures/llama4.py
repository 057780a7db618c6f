"""Llama 4's experts. Unquantized, a layer fuses them in two tensors; quantized, engines need a Linear for each."""

from collections.abc import Iterable, Iterator

from quantize.architectures.description import FusedView, Slot

MODEL_TYPES = ("llama4", "llama4_text")

FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def unfuse_experts(slots: Iterable[Slot]) -> Iterator[Slot]:
    """Yields a slot for each projection of each expert. A fused tensor is [experts, inputs, outputs]."""
    for slot in slots:
        block, _, suffix = slot.name.rpartition(".")
        if not (block.endswith(".experts") and suffix in FUSED):
            yield slot
            continue
        experts, inputs, width = slot.shape
        outputs = width // len(FUSED[suffix])
        for expert in range(experts):
            for number, part in enumerate(FUSED[suffix]):
                origin = FusedView(slot.name, slot.shape, expert * inputs * width + number * outputs, (1, width))
                yield Slot(f"{block}.{expert}.{part}.weight", (outputs, inputs), linear=True, origin=origin)
