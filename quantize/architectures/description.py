"""The tensors that a config calls for, as derived from the table or from transformers."""

import re
from dataclasses import dataclass, field
from typing import Any

from quantize.formats.tensors import Shape
from submission.facts import CacheLayers

HEAD = "lm_head.weight"
# Captures the layer index in a tensor's name.
LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks)\.([0-9]{1,9})\.")
MAX_LAYERS, MAX_EXPERTS = 1024, 40_000


@dataclass(frozen=True)
class FusedView:
    """A slot's place in a tensor of the loaded model, such as fused experts. Checkpoints may store either form."""

    name: str
    shape: Shape
    # The offset and the strides count elements, not bytes.
    offset: int
    strides: Shape


@dataclass(frozen=True)
class Slot:
    """A tensor that the checkpoint must supply, under the name that `save_pretrained` gives it."""

    name: str
    shape: Shape
    # True for the weight of a Linear layer that profiles quantize.
    linear: bool = False
    # Its place in the loaded model. None if it has the same name and shape there, or is built from several tensors.
    origin: FusedView | None = None
    # The required safetensors dtype. None allows bf16, fp16 or fp32.
    dtype: str | None = None
    optional: bool = False
    # True for a Conv1D's weight, whose rows are the inputs.
    transposed: bool = False
    # In an already quantized weight, the number of parameters that this tensor holds: 0 for scales and the like.
    holds: int | None = None


@dataclass(frozen=True)
class Architecture:
    slots: tuple[Slot, ...]
    # The prefix of the base model's tensor names, such as "model.".
    prefix: str
    embedding: str
    head: str
    # True if the head shares the embedding matrix.
    tied: bool
    # The modules that stay unquantized, as compressed-tensors' `ignore` lists them.
    ignored: tuple[str, ...]
    # Patterns of stored tensors that transformers ignores, such as a layer for speculative decoding.
    droppable: tuple[str, ...] = ()
    # Only transformers fills in the remaining fields. `cache` is the layout of the KV cache.
    cache: tuple[CacheLayers, ...] = ()
    # Sizes under transformers' standard keys, with its defaults filled in.
    sizes: dict[str, int] = field(default_factory=dict)
    # The config of the served model, and whether it was nested in a multimodal model's config.
    document: dict[str, Any] = field(default_factory=dict)
    wrapped: bool = False
