"""The whole tensors that an adapter brings: modules_to_save, saved embeddings, biases and trainable tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field

from quantize.adapters.changes import TokenRows
from quantize.adapters.contents import Contents, Copy, stored_twice, usable
from quantize.adapters.modules import BaseModules
from quantize.adapters.settings import Settings
from quantize.adapters.targets import Targets, endings
from quantize.tensors import Tensor, shown


@dataclass
class Copies:
    """The tensors are kept by their names in the artifact."""

    # The trained copies of modules_to_save, which are tied to nothing.
    saved: dict[str, Tensor] = field(default_factory=dict)
    # PEFT loads these into the base's own parameters, so a tied pair shares them.
    loaded: dict[str, Tensor] = field(default_factory=dict)
    # The frozen originals of modules_to_save. Only a tensor that is tied to one sees it.
    originals: dict[str, Tensor] = field(default_factory=dict)
    applied: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def of_tied_pair(self, pair: tuple[str, str], ties_saved: bool) -> dict[str, Tensor]:
        """Return what the embeddings and the head start from, where the base has one tensor for both."""
        starts = {}
        for name, other in (pair, pair[::-1]):
            shared = self.loaded.get(name) or self.loaded.get(other) or self.originals.get(other)
            if start := self.saved.get(name) or (self.saved.get(other) if ties_saved else shared):
                starts[name] = start
        return starts


def sort_copies(
    settings: Settings,
    base: BaseModules,
    contents: Contents,
    is_saved: Callable[[str], bool],
    is_wrapped: Callable[[str], bool],
) -> Copies:
    """PEFT loads a tensor only under the name that its config gives it. `is_wrapped` takes a module's name."""
    copies, keys = Copies(), dict[tuple[str, str], str]()
    # Some trainers store a saved module under both names, and PEFT reads the plain one.
    for copy in sorted(contents.copies, key=lambda copy: copy.holder == "module"):
        whole = base.find(copy.name)
        saved = bool(whole) and is_saved(copy.name)
        if whole and copy.holder == "original_module":
            copies.originals |= _parts(settings, base, whole, copy) if saved else {}
            continue
        wrapper = "base_layer" if is_wrapped(copy.name.rpartition(".")[0]) else "module"
        if not whole or copy.holder not in (("module", "modules_to_save") if saved else (wrapper,)):
            copies.left_out.append(copy.key)
            continue
        if (first := keys.setdefault((whole, copy.holder), copy.key)) != copy.key:
            raise stored_twice(settings, first, copy.key)
        (copies.saved if saved else copies.loaded).update(_parts(settings, base, whole, copy))
        copies.applied.append(copy.key)
    return copies


def trainable_tokens(
    settings: Settings, base: BaseModules, targets: Targets, contents: Contents
) -> tuple[dict[str, TokenRows], list[str]]:
    """Return the rows for each tensor, and the keys of those that the config does not call for."""
    wanted = _wanted_tokens(settings, base)
    stored = {base.slot_name(f"{module}.weight"): entry for module, entry in contents.tokens.items()}
    is_tied = base.ties_head and base.embedding in wanted
    if is_tied and wanted.get(base.head or "", wanted[base.embedding]) == wanted[base.embedding]:
        wanted.pop(base.head or "", None)
        stored.pop(base.head, None)
    rows = {}
    for name, indices in wanted.items():
        shape = (len(indices), base.tensors[name].shape[-1])
        if name not in stored or usable(settings, stored[name]).shape != shape:
            raise settings.adapter_refusal(
                f"has no trainable_tokens_delta of the shape {list(shape)} for {name}, which trainable_token_indices "
                "calls for. Upload the config and the weights of one and the same save"
            )
        rows[name] = TokenRows(indices, stored.pop(name).tensor)
    if is_tied and base.head and not targets.saves(base.head):
        rows.setdefault(base.head, rows[base.embedding])
    return rows, [entry.key for entry in stored.values()]


def _wanted_tokens(settings: Settings, base: BaseModules) -> dict[str, tuple[int, ...]]:
    key = "trainable_token_indices"
    if not (given := settings.document.get(key)):
        return {}
    if isinstance(given, dict):
        slots = [slot for slot in base.architecture.slots if len(slot.shape) == 2 and slot.name in base.tensors]
        found: dict[str, str] = {}
        for slot in slots:
            names = (slot.name, base.running_name(slot), base.in_wrapper(slot.name), f"language_model.{slot.name}")
            found |= {each: slot.name for name in names for each in endings(name.removesuffix(".weight"))}
        if unknown := [module for module in given if module not in found]:
            raise settings.refusal(f"has {shown(unknown[0])} in {key}, which is no layer of the base. Correct it")
        wanted = {found[module]: settings.integers(key, indices) for module, indices in given.items()}
    else:
        wanted = {base.embedding: settings.integers(key, given)}
    if any(index < 0 for indices in wanted.values() for index in indices):
        raise settings.wrong_type(key, "token ids")
    return {name: indices for name, indices in wanted.items() if indices}


def _parts(settings: Settings, base: BaseModules, whole: str, copy: Copy) -> dict[str, Tensor]:
    if not (parts := base.names.cut(whole, usable(settings, copy))):
        raise settings.adapter_refusal(
            f"holds {shown(copy.key)} with the shape {list(copy.tensor.shape)}, but the base's is "
            f"{list(base.shape(whole))}. Name the model that it was trained on with {base.field}"
        )
    return parts
