"""Looks up the base model's tensors by the names that an adapter may use for its modules."""

import re
from functools import cached_property

from quantize.adapters.source import AdapterSource
from quantize.architectures.config import ModelConfig
from quantize.architectures.description import LAYER, Architecture, Slot
from quantize.architectures.matching import MatchedTensors
from quantize.architectures.tensor_names import NameResolver
from quantize.formats.tensors import Shape

_LANGUAGE_MODEL = "model.language_model."
# The parts of a multimodal model that are not served, and layers for speculative decoding.
_UNSERVED = re.compile(r"vis(ion|ual)|audio|image|video|speech|projector|connector|perceiver|(^|\.)mtp")
# The order in which the modules of experts define their parameters, and so the order in which PEFT wraps them.
_PARAMETER_ORDER = (
    *("gate_up_proj", "gate_up_proj_bias", "gate_proj", "up_proj", "up_proj_bias", "w1", "v1"),
    *("down_proj", "down_proj_bias", "w2"),
)


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


class BaseModules:
    def __init__(self, source: AdapterSource, config: ModelConfig, matched: MatchedTensors) -> None:
        architecture = matched.architecture or _encoder_architecture(matched)
        self.source, self.label = source, source.base.label
        self.wrong_base_advice = f"Name the model that it was trained on with {source.base_field}"
        self.config, self.tensors, self.architecture = config, matched.tensors, architecture
        self.names = NameResolver(architecture, config.multimodal)
        self.embedding = architecture.embedding
        # None for a reward model, whose head is a module like any other.
        self.head = architecture.head if config.role == "model" else None
        # True if the config ties the head to the embeddings, though a stored head may differ.
        self.ties_head = bool(self.head and architecture.tied)

    def find(self, name: str) -> str | None:
        """Returns the base's canonical name for a tensor, or None if it has no such tensor."""
        canonical = self.names.canonical(name)
        return canonical if canonical and self.slots(canonical) else None

    def slots(self, canonical: str) -> list[Slot]:
        return [slot for slot in self.names.slots_of(canonical) if slot.name in self.tensors or slot.name == self.head]

    def slot_name(self, name: str) -> str | None:
        """Returns the name in the artifact of a tensor that is stored in one piece."""
        slots = self.slots(self.find(name) or "")
        return slots[0].name if len(slots) == 1 else None

    def shape(self, canonical: str) -> Shape:
        slot = self.slots(canonical)[0]
        return slot.origin.shape if slot.origin and slot.name != canonical else slot.shape

    def is_unserved(self, name: str) -> bool:
        """Returns whether a name belongs to a part of the model that the artifact leaves out."""
        return bool(_UNSERVED.search(name)) or any(re.search(each, name) for each in self.architecture.droppable)

    def parameters(self, module: str) -> list[str]:
        """Returns the names of a module's own matrices, in the order in which PEFT wraps them."""
        return [name for leaf in self._leaves if self.find(name := f"{module}.{leaf}")]

    def aliases(self, name: str) -> tuple[str, ...]:
        """Returns the adapter's name for a module or a parameter, then the loaded model's if that differs.

        A trainer may save tensors under the checkpoint's names while its config uses those of the loaded model.
        """
        for suffix in (".weight", ""):
            if canonical := self.find(name + suffix):
                loaded = self.loaded_name(slot) if (slot := self.slots(canonical)[0]).name == canonical else canonical
                if "language_model." in name:
                    loaded = self.multimodal_name(loaded)
                return tuple(dict.fromkeys([name, loaded.removesuffix(suffix)]))
        return (name,)

    def loaded_name(self, slot: Slot) -> str:
        """Returns a slot's name in the loaded language model, or its own name if it is part of a fused tensor there."""
        return slot.origin.name if slot.origin and slot.origin.shape == slot.shape else slot.name

    def multimodal_name(self, name: str) -> str:
        """Returns the name that a multimodal model gives to a tensor of its language model."""
        if not name.startswith("model.") or "language_model." in name or self.config.model_type == "llama4_text":
            return name
        return _LANGUAGE_MODEL + name.removeprefix("model.")

    @cached_property
    def modules(self) -> set[str]:
        names = ((slot.origin or slot).name.split(".") for slot in self.architecture.slots)
        return {".".join(words[:end]) for words in names for end in range(1, len(words))}

    @cached_property
    def _leaves(self) -> list[str]:
        tensors = (slot.origin or slot for slot in self.architecture.slots)
        leaves = {canonical.name.rpartition(".")[2] for canonical in tensors if len(canonical.shape) in (2, 3)}
        return [leaf for leaf in _PARAMETER_ORDER if leaf in leaves] + sorted(leaves - set(_PARAMETER_ORDER))


def _encoder_architecture(matched: MatchedTensors) -> Architecture:
    """Derives an encoder's architecture from its stored tensors, since nothing else describes its layers."""
    slots = tuple(
        Slot(name, tensor.shape, linear=len(tensor.shape) == 2 and bool(LAYER.search(name)))
        for name, tensor in matched.tensors.items()
    )
    return Architecture(slots, matched.embedding.partition(".")[0] + ".", matched.embedding, "", False, ())
