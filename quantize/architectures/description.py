"""What a config calls for, whether transformers or the table says it."""

import re
from dataclasses import dataclass, field
from typing import Any

from quantize.tensors import Shape
from submission.facts import CacheLayers

HEAD = "lm_head.weight"
# The number of the layer that a tensor is in.
LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks)\.([0-9]{1,9})\.")
MOST_EXPERTS = 40_000


@dataclass(frozen=True)
class Origin:
    """A slot as part of a tensor of the running model, which a checkpoint may also be saved as: fused experts, say."""

    name: str
    shape: Shape
    # Both count elements.
    offset: int
    strides: Shape


@dataclass(frozen=True)
class Slot:
    """A tensor, under the name that `save_pretrained` gives it."""

    name: str
    shape: Shape
    # The weight of a Linear layer that profiles quantize.
    linear: bool = False
    # None where it has the same name and shape in the running model, or is made of several tensors there.
    origin: Origin | None = None
    # As safetensors names it. None: bf16, fp16 or fp32.
    dtype: str | None = None
    optional: bool = False
    # A Conv1D's weight, whose rows are the inputs.
    transposed: bool = False
    # For a tensor of a weight that is already quantized: how many parameters it stands for.
    holds: int | None = None


@dataclass(frozen=True)
class Architecture:
    slots: tuple[Slot, ...]
    # What the names of the bare model's tensors start with.
    prefix: str
    embedding: str
    head: str
    # The head is the embedding.
    tied: bool
    # The modules that stay unquantized, as compressed-tensors' `ignore` lists them.
    ignored: tuple[str, ...]
    # Patterns of stored tensors that transformers passes over, such as a layer for speculative decoding.
    droppable: tuple[str, ...] = ()
    # The rest is known only from transformers.
    cache: tuple[CacheLayers, ...] = ()
    # Under transformers' usual keys, with its defaults filled in.
    sizes: dict[str, int] = field(default_factory=dict)
    # The config of the model that is served, and whether it lay inside another model's.
    document: dict[str, Any] = field(default_factory=dict)
    wrapped: bool = False
