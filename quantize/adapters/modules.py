"""The base model under the names that an adapter may use for its modules."""

import re
from functools import cached_property

from quantize.adapters.source import Merged
from quantize.architectures.config import Config
from quantize.architectures.description import Architecture, Slot
from quantize.matching import Matched
from quantize.naming import Names
from quantize.tensors import Shape

_LANGUAGE_MODEL = "model.language_model."
# The parts of a multimodal model that are not served, and layers for speculative decoding.
_OTHER_PART = re.compile(r"vis(ion|ual)|audio|image|video|speech|projector|connector|perceiver|(^|\.)mtp")
# The order in which the modules of experts define their parameters, and so the order in which PEFT wraps them.
_PARAMETER_ORDER = (
    *("gate_up_proj", "gate_up_proj_bias", "gate_proj", "up_proj", "up_proj_bias", "w1", "v1"),
    *("down_proj", "down_proj_bias", "w2"),
)


class BaseModules:
    def __init__(self, source: Merged, config: Config, matched: Matched, architecture: Architecture) -> None:
        self.label, self.field = source.base.label, source.base_field
        self.config, self.tensors, self.architecture = config, matched.tensors, architecture
        self.names = Names(architecture, config.multimodal)
        self.embedding = architecture.embedding
        # A reward model's head is a module like any other.
        self.head = architecture.head if config.role == "model" else None
        # Whether the config calls for tying, though a stored head may differ.
        self.ties_head = bool(self.head and architecture.tied)

    def find(self, name: str) -> str | None:
        """Return the name under which the base knows a tensor, or None if it has no such tensor."""
        whole = self.names.whole(name)
        return whole if whole and self.slots(whole) else None

    def slots(self, whole: str) -> list[Slot]:
        return [slot for slot in self.names.slots_of(whole) if slot.name in self.tensors or slot.name == self.head]

    def slot_name(self, name: str) -> str | None:
        """Return the name in the artifact of a tensor that is stored in one piece."""
        slots = self.slots(self.find(name) or "")
        return slots[0].name if len(slots) == 1 else None

    def shape(self, whole: str) -> Shape:
        slot = self.slots(whole)[0]
        return slot.origin.shape if slot.origin and slot.name != whole else slot.shape

    def is_unserved(self, name: str) -> bool:
        """Whether a name belongs to a part of the model that the artifact leaves out."""
        return bool(_OTHER_PART.search(name)) or any(re.search(each, name) for each in self.architecture.droppable)

    def parameters(self, module: str) -> list[str]:
        """Return the names of a module's own matrices, in the order in which PEFT wraps them."""
        return [name for leaf in self._leaves if self.find(name := f"{module}.{leaf}")]

    def spellings(self, name: str) -> tuple[str, ...]:
        """Return the adapter's name for a module or a parameter, then the running model's if that is another.

        A trainer may save tensors under the checkpoint's names while its config uses those of the running model.
        """
        for ending in (".weight", ""):
            if whole := self.find(name + ending):
                running = self.running_name(slot) if (slot := self.slots(whole)[0]).name == whole else whole
                if "language_model." in name:
                    running = self.in_wrapper(running)
                return tuple(dict.fromkeys([name, running.removesuffix(ending)]))
        return (name,)

    def running_name(self, slot: Slot) -> str:
        """Return its name in the running language model, or its own if it is only a part of a tensor there."""
        return slot.origin.name if slot.origin and slot.origin.shape == slot.shape else slot.name

    def in_wrapper(self, name: str) -> str:
        """Return a name of the language model as a multimodal model around it has it."""
        is_inner = (
            name.startswith("model.") and "language_model." not in name and self.config.model_type != "llama4_text"
        )
        return _LANGUAGE_MODEL + name.removeprefix("model.") if is_inner else name

    @cached_property
    def modules(self) -> set[str]:
        names = ((slot.origin or slot).name.split(".") for slot in self.architecture.slots)
        return {".".join(words[:end]) for words in names for end in range(1, len(words))}

    @cached_property
    def _leaves(self) -> list[str]:
        wholes = (slot.origin or slot for slot in self.architecture.slots)
        leaves = {whole.name.rpartition(".")[2] for whole in wholes if len(whole.shape) in (2, 3)}
        return [leaf for leaf in _PARAMETER_ORDER if leaf in leaves] + sorted(leaves - set(_PARAMETER_ORDER))
