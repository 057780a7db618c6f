"""Plans what an adapter does to each tensor of its base model, as PEFT would load it.

Every tensor of the adapter is applied, left out with a note, or refused by name.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from quantize.adapters.changes import TensorChange, TensorChanges
from quantize.adapters.config import MERGE_IT, AdapterConfig
from quantize.adapters.contents import AdapterTensors, LoraLayer
from quantize.adapters.planning import merge_v1
from quantize.adapters.planning.base_modules import BaseModules, parent_of
from quantize.adapters.planning.full_copies import classify_copies, trainable_tokens
from quantize.adapters.planning.layers import LayerPlanner
from quantize.adapters.planning.shapes import check_and_resize_tensors
from quantize.adapters.planning.targets import Targets
from quantize.adapters.planning.tied_pair import TiedPair
from quantize.formats.tensors import Tensor, brief_list

_PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class MergePlan:
    changes: dict[str, TensorChange]
    notes: list[str]
    # 1 if the first merge algorithm gives the same bytes, so that its artifacts stay valid. Otherwise 2.
    merge_version: int


class MergePlanner:
    """Plans one merge, and resizes `base.tensors` in place to their shapes after it.

    `new_biases` are placeholders for the biases that lora_bias gives to layers that had none.
    """

    def __init__(
        self, settings: AdapterConfig, contents: AdapterTensors, base: BaseModules, new_biases: dict[str, Tensor]
    ) -> None:
        self._settings, self._contents, self._base = settings, contents, base
        self._linear_modules = _linear_modules(base, contents)
        modules = [layer.module for layer in contents.layers] + [parent_of(copy.name) for copy in contents.copies]
        self._targets = Targets(settings, base, [*modules, *self._linear_modules.values()])
        self._pair = TiedPair(settings, contents, base, self._targets)
        self._changes = TensorChanges(base.tensors)
        self._changes.update({name: TensorChange(bias) for name, bias in new_biases.items()})
        self._layers = LayerPlanner(settings, base, self._targets, self._pair, self._changes)

    def plan(self, compare_in_full: bool) -> MergePlan:
        settings, contents, base = self._settings, self._contents, self._base
        pair, changes, layers = self._pair, self._changes, self._layers
        tokens, unused_tokens = trainable_tokens(settings, base, self._targets, contents)
        changes.update({name: replace(changes[name], tokens=rows) for name, rows in tokens.items()})

        copies = classify_copies(settings, base, contents, self._is_in_modules_to_save, layers.is_wrapped)
        layers.copied = copies.loaded | copies.saved
        if pair.is_stored_once:
            pair.require_equal(copies.saved if pair.shares_copy else copies.loaded, compare_in_full)
            layers.copied |= copies.tied_initials(pair.names, pair.shares_copy)
        self._require_modules_to_save(copies.saved)
        changes.update({name: replace(changes[name], initial=tensor) for name, tensor in layers.copied.items()})
        check_and_resize_tensors(settings, base, changes)

        by_module: dict[str, dict[int, LoraLayer]] = defaultdict(dict)
        for layer in contents.layers:
            by_module[layer.module][layer.depth] = layer
        for module, by_depth in by_module.items():
            layers.add(module, by_depth)
        pair.share_changes(changes, copies.saved)

        applied = copies.applied + layers.applied
        left_out = contents.others + unused_tokens + copies.left_out + layers.left_out
        # Beside a LoRA, PEFT also saves embeddings that training left as they were.
        has_lora = contents.layers or contents.others or any(".base_layer." in key for key in applied)
        changes_anything = layers.by_slot or tokens or copies.saved or (copies.loaded and not has_lora)
        self._check_applied(bool(changes_anything), applied, left_out)

        differs_from_v1 = layers.differs_from_v1 or merge_v1.used_other_tensors(base, applied, left_out)
        if pair.looks_shared:
            adapted_count = len(layers.by_slot.keys() & pair.names)
            same_delta = len({changes[name].delta for name in pair.names}) == 1
            differs_from_v1 |= merge_v1.tied_differently(settings, pair, copies, adapted_count, same_delta)
        changed = {name: change for name, change in changes.items() if change != TensorChange(base.tensors[name])}
        return MergePlan(changed, self._notes(left_out), 2 if differs_from_v1 else 1)

    def _is_in_modules_to_save(self, name: str) -> bool:
        return self._targets.saves(name) or (self._pair.shares_copy and self._base.slot_name(name) in self._pair.names)

    def _require_modules_to_save(self, saved: dict[str, Tensor]) -> None:
        pair = self._pair.names
        present = saved.keys() | (pair if self._pair.shares_copy and saved.keys() & pair else ())
        names = self._base.tensors if self._targets.saved else ()
        if missing := [name for name in names if name not in present and self._targets.must_save(name)]:
            raise self._settings.weights_error(
                f"lacks {brief_list(missing)}, which it trained as part of modules_to_save. Save it again"
            )
        if self._pair.shares_copy and (bias := f"{parent_of(pair[1])}.bias") in self._base.tensors:
            raise self._settings.refusal(f"sets ensure_weight_tying, under which PEFT drops {bias}. {MERGE_IT}")

    def _check_applied(self, changes_anything: bool, applied: list[str], left_out: list[str]) -> None:
        if not changes_anything:
            if not left_out:
                reason = "it holds no trained weights. Save it again with save_pretrained"
            elif all(map(self._base.is_unserved, left_out)):
                reason = f"it changes only parts that are not served ({brief_list(left_out)}). Submit its base instead"
            else:
                reason = (
                    f"PEFT would load none of its tensors ({brief_list(left_out)}), since its config does not target "
                    "them under these names. Upload the config and the weights of one and the same save"
                )
            raise self._settings.weights_error(f"would change nothing: {reason}")
        unprefixed = [key for key in applied if _PEFT_PREFIX not in key]
        if 0 < len(unprefixed) < len(applied):
            raise self._settings.weights_error(
                f"holds {brief_list(unprefixed)} without the prefix {_PEFT_PREFIX[:-1]} that its other tensors have, "
                "so PEFT would load only a part of it. Save it again with save_pretrained"
            )

    def _notes(self, left_out: list[str]) -> list[str]:
        notes = []
        if unserved := [key for key in left_out if self._base.is_unserved(key)]:
            notes.append(f"The adapter's tensors for parts that are not served are left out: {brief_list(unserved)}.")
        if others := [key for key in left_out if not self._base.is_unserved(key)]:
            notes.append(
                f"The adapter holds tensors that its config does not call for, which PEFT ignores, so they are left "
                f"out: {brief_list(others)}."
            )
        unchanged = (module for slot, module in self._linear_modules.items() if slot not in self._layers.by_slot)
        empty = list(filter(self._layers.is_targeted, unchanged))
        if empty and self._settings.is_kasa:
            raise self._settings.weights_error(f"targets {brief_list(empty)}, but has no matrices there. Save it again")
        if empty:
            notes.append(f"The adapter's config targets {brief_list(empty)}, but it has no matrices there to merge.")
        return notes


def _linear_modules(base: BaseModules, contents: AdapterTensors) -> dict[str, str]:
    """Maps each linear weight of the base to its module, named in the style of the adapter's own modules."""
    is_multimodal = any("language_model." in layer.module for layer in contents.layers)
    slots = [slot for slot in base.architecture.slots if slot.linear or slot.transposed]
    names = {slot.name: base.loaded_name(slot) for slot in slots if ".experts." not in slot.name}
    return {slot: parent_of(base.multimodal_name(name) if is_multimodal else name) for slot, name in names.items()}
