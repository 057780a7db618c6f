"""Finds where an adapter's full tensors go: modules_to_save, saved embeddings, biases and trainable tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field

from quantize.adapters.changes import TokenRows
from quantize.adapters.config import AdapterConfig
from quantize.adapters.contents import AdapterTensors, FullCopy, duplicate_error, require_weights
from quantize.adapters.planning.base_modules import BaseModules
from quantize.adapters.planning.targets import Targets, suffixes
from quantize.formats.tensors import Tensor, brief


@dataclass
class FullCopies:
    """An adapter's full tensors, by their names in the artifact. `applied` and `left_out` list keys of its file."""

    # The trained copies of modules_to_save, which are tied to nothing.
    saved: dict[str, Tensor] = field(default_factory=dict)
    # PEFT loads these into the base's own parameters, so a tied pair shares them.
    loaded: dict[str, Tensor] = field(default_factory=dict)
    # The frozen originals of modules_to_save, which matter only to a tensor that is tied to one of them.
    originals: dict[str, Tensor] = field(default_factory=dict)
    applied: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def tied_initials(self, pair: tuple[str, str], ties_saved: bool) -> dict[str, Tensor]:
        """Returns the initial tensors of the embeddings and the head, for a base that stores one tensor for both."""
        initials = {}
        for name, other in (pair, pair[::-1]):
            shared = self.loaded.get(name) or self.loaded.get(other) or self.originals.get(other)
            if tensor := self.saved.get(name) or (self.saved.get(other) if ties_saved else shared):
                initials[name] = tensor
        return initials


def classify_copies(
    settings: AdapterConfig,
    base: BaseModules,
    contents: AdapterTensors,
    is_saved: Callable[[str], bool],
    is_wrapped: Callable[[str], bool],
) -> FullCopies:
    """Classifies the full tensors. PEFT loads one only under the name that the config implies for it.

    `is_saved` tells whether a tensor is in modules_to_save, and `is_wrapped` whether PEFT wraps a module in a layer.
    """
    copies, keys = FullCopies(), dict[tuple[str, str], str]()
    # Some trainers store a saved module under both names, and PEFT reads the plain one.
    for copy in sorted(contents.copies, key=lambda copy: copy.holder == "module"):
        canonical = base.find(copy.name)
        saved = bool(canonical) and is_saved(copy.name)
        if canonical and copy.holder == "original_module":
            copies.originals |= _split_into_slots(settings, base, canonical, copy) if saved else {}
            continue
        wrapper = "base_layer" if is_wrapped(copy.name.rpartition(".")[0]) else "module"
        if not canonical or copy.holder not in (("module", "modules_to_save") if saved else (wrapper,)):
            copies.left_out.append(copy.key)
            continue
        if (first := keys.setdefault((canonical, copy.holder), copy.key)) != copy.key:
            raise duplicate_error(settings, first, copy.key)
        (copies.saved if saved else copies.loaded).update(_split_into_slots(settings, base, canonical, copy))
        copies.applied.append(copy.key)
    return copies


def trainable_tokens(
    settings: AdapterConfig, base: BaseModules, targets: Targets, contents: AdapterTensors
) -> tuple[dict[str, TokenRows], list[str]]:
    """Returns the replacement rows for each tensor, and the keys of stored rows that the config does not call for."""
    wanted = _wanted_tokens(settings, base)
    stored = {base.slot_name(f"{module}.weight"): entry for module, entry in contents.tokens.items()}
    is_tied = base.ties_head and base.embedding in wanted
    if is_tied and wanted.get(base.head or "", wanted[base.embedding]) == wanted[base.embedding]:
        wanted.pop(base.head or "", None)
        stored.pop(base.head, None)
    rows = {}
    for name, indices in wanted.items():
        shape = (len(indices), base.tensors[name].shape[-1])
        if name not in stored or require_weights(settings, stored[name]).shape != shape:
            raise settings.weights_error(
                f"has no trainable_tokens_delta of the shape {list(shape)} for {name}, which trainable_token_indices "
                "calls for. Upload the config and the weights of one and the same save"
            )
        rows[name] = TokenRows(indices, stored.pop(name).tensor)
    if is_tied and base.head and not targets.saves(base.head):
        rows.setdefault(base.head, rows[base.embedding])
    return rows, [entry.key for entry in stored.values()]


def _wanted_tokens(settings: AdapterConfig, base: BaseModules) -> dict[str, tuple[int, ...]]:
    key = "trainable_token_indices"
    if not (given := settings.document.get(key)):
        return {}
    if isinstance(given, dict):
        slots = [slot for slot in base.architecture.slots if len(slot.shape) == 2 and slot.name in base.tensors]
        found: dict[str, str] = {}
        for slot in slots:
            names = (slot.name, base.loaded_name(slot), base.multimodal_name(slot.name), f"language_model.{slot.name}")
            found |= {each: slot.name for name in names for each in suffixes(name.removesuffix(".weight"))}
        if unknown := [module for module in given if module not in found]:
            raise settings.refusal(f"has {brief(unknown[0])} in {key}, which is no layer of the base. Correct it")
        wanted = {found[module]: settings.integers(key, indices) for module, indices in given.items()}
    else:
        wanted = {base.embedding: settings.integers(key, given)}
    if any(index < 0 for indices in wanted.values() for index in indices):
        raise settings.value_error(key, "token ids")
    return {name: indices for name, indices in wanted.items() if indices}


def _split_into_slots(settings: AdapterConfig, base: BaseModules, canonical: str, copy: FullCopy) -> dict[str, Tensor]:
    if not (parts := base.names.split(canonical, require_weights(settings, copy))):
        raise settings.weights_error(
            f"holds {brief(copy.key)} with the shape {list(copy.tensor.shape)}, but the base's is "
            f"{list(base.shape(canonical))}. {base.wrong_base_advice}"
        )
    return parts
