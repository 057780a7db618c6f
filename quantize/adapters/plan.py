"""What an adapter does to each tensor of its base, as PEFT would load it.

Every tensor of the adapter is applied, left out with a note, or refused by name.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from quantize.adapters import first_merge
from quantize.adapters.changes import Change, Product, Reduction
from quantize.adapters.contents import Contents, Layer, stored_twice
from quantize.adapters.copies import sort_copies, trainable_tokens
from quantize.adapters.modules import BaseModules
from quantize.adapters.products import Products
from quantize.adapters.settings import MERGE_IT, Settings
from quantize.adapters.source import Merged
from quantize.adapters.targets import Targets
from quantize.adapters.tying import are_transposes
from quantize.adapters.vocabulary import fit_shapes
from quantize.reading import same_values
from quantize.tensors import Tensor, shown, some

# PiSSA, OLoRA and KaSA hold a whole weight while they decompose it.
_DECOMPOSITION_BYTES = 2**32
_PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Plan:
    changes: dict[str, Change]
    notes: list[str]
    merge_version: int


def plan_merge(
    source: Merged, settings: Settings, contents: Contents, base: BaseModules, starts: dict[str, Tensor], thorough: bool
) -> Plan:
    """Put the adapter's own copies into `base.tensors`, which then has a head of its own even if that is tied.

    `starts` are for tensors that the base does not store.
    """
    return _Planner(source, settings, contents, base, starts).plan(thorough)


class _Planner:
    def __init__(
        self, source: Merged, settings: Settings, contents: Contents, base: BaseModules, starts: dict[str, Tensor]
    ) -> None:
        self._source, self._settings, self._contents, self._base = source, settings, contents, base
        self._pair = base.embedding, base.head or ""
        self._is_shared = base.head is not None and base.head not in base.tensors
        if base.head:
            base.tensors.setdefault(base.head, base.tensors[base.embedding])
        # Preflight compares only the start of a stored head, and the merge version must not depend on who asks.
        self._looks_shared = base.ties_head and same_values(source, *self._ends(base.tensors), thorough=False)
        modules = [layer.module for layer in contents.layers] + [_module(copy.name) for copy in contents.copies]
        self._targets = Targets(settings, base, [*modules, *self._linear_modules.values()])
        self._products = Products(settings, base, self._targets)
        self._changes = {name: Change(start) for name, start in starts.items()}
        # The layer that changes each tensor.
        self._layers: dict[str, Layer] = {}
        # The tensors of which the adapter has a copy.
        self._own: dict[str, Tensor] = {}
        # Keys of the adapter's file.
        self._applied: list[str] = []
        self._left_out = list(contents.others)
        self._was_wrong = False

    def plan(self, thorough: bool) -> Plan:
        tokens, unwanted = trainable_tokens(self._settings, self._base, self._targets, self._contents)
        self._changes |= {name: replace(self._change(name), tokens=rows) for name, rows in tokens.items()}
        copies = sort_copies(self._settings, self._base, self._contents, self._is_saved, self._is_wrapped)
        self._applied, self._left_out = copies.applied, self._left_out + unwanted + copies.left_out
        self._own = copies.loaded | copies.saved
        tied_starts = copies.of_tied_pair(self._pair, self._ties_saved)
        if self._is_shared:
            self._check_tied_copies(copies.saved if self._ties_saved else copies.loaded, thorough)
            self._own |= tied_starts
        self._check_saved(copies.saved)
        self._changes |= {name: replace(self._change(name), start=tensor) for name, tensor in self._own.items()}
        fit_shapes(self._settings, self._base, self._changes)
        by_module: dict[str, dict[int, Layer]] = defaultdict(dict)
        for layer in self._contents.layers:
            by_module[layer.module][layer.depth] = layer
        for module, layers in by_module.items():
            self._add_layers(module, layers)
        self._tie_changes(copies.saved)
        # Beside a LoRA, PEFT also saves embeddings that training left as they were.
        has_lora = self._contents.layers or self._contents.others or any(".base_layer." in k for k in copies.applied)
        self._check_applied(bool(self._layers or tokens or copies.saved or (copies.loaded and not has_lora)))
        self._was_wrong |= first_merge.used_other_tensors(self._base, self._applied, self._left_out)
        if self._looks_shared:
            count, alike = (
                len(self._layers.keys() & self._pair),
                len({self._change(n).product for n in self._pair}) == 1,
            )
            self._was_wrong |= first_merge.tied_otherwise(self._settings, self._pair, copies, tied_starts, count, alike)
        changes = {name: change for name, change in self._changes.items() if change != Change(self._base.tensors[name])}
        return Plan(changes, self._notes(), 2 if self._was_wrong else 1)

    def _change(self, name: str) -> Change:
        return self._changes.get(name) or Change(self._base.tensors[name])

    def _ends(self, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return tensors[self._pair[0]], tensors[self._pair[1]]

    @cached_property
    def _linear_modules(self) -> dict[str, str]:
        """The module of each linear weight of the base, spelt as the adapter spells its own."""
        is_wrapped = any("language_model." in layer.module for layer in self._contents.layers)
        slots = [slot for slot in self._base.architecture.slots if slot.linear or slot.transposed]
        names = {slot.name: self._base.running_name(slot) for slot in slots if ".experts." not in slot.name}
        return {slot: _module(self._base.in_wrapper(name) if is_wrapped else name) for slot, name in names.items()}

    @cached_property
    def _ties_saved(self) -> bool:
        """Whether ensure_weight_tying gives the embeddings and the head one trained copy."""
        names = {name.rpartition(".")[2] for name in self._targets.saved}
        is_asked = self._base.ties_head and self._settings.flag("ensure_weight_tying")
        return is_asked and bool(names & {"embed_tokens", "lm_head"})

    @cached_property
    def _ties_lora(self) -> bool:
        """Whether ensure_weight_tying gives the embeddings and the head one LoRA."""
        if not (self._base.ties_head and self._settings.flag("ensure_weight_tying")) or self._ties_saved:
            return False
        # PEFT saves such a config with the embeddings alone as the target, under whatever name they have.
        layers = {self._base.slot_name(f"{layer.module}.weight"): layer for layer in self._contents.layers}
        has_both = all(name in layers for name in self._pair)
        return self._targets.names_an_embedding or (has_both and self._targets.has_module(layers[self._pair[0]].module))

    def _is_saved(self, name: str) -> bool:
        return self._targets.saves(name) or (self._ties_saved and self._base.slot_name(name) in self._pair)

    def _is_targeted(self, module: str) -> bool:
        slot = self._base.slot_name(f"{module}.weight")
        if slot in self._pair and (self._ties_lora or self._ties_saved):
            return self._ties_lora
        is_matrix = slot is None or len(self._base.tensors[slot].shape) == 2
        return self._targets.has_module(module, is_linear=is_matrix and slot != self._base.embedding)

    def _is_wrapped(self, module: str) -> bool:
        slot = self._base.slot_name(f"{module}.weight")
        if slot and (self._change(slot).tokens or self._is_targeted(module)):
            return True
        return any(map(self._targets.has_parameter, self._base.parameters(module)))

    def _check_tied_copies(self, copies: dict[str, Tensor], thorough: bool) -> None:
        if all(name in copies for name in self._pair) and not same_values(self._source, *self._ends(copies), thorough):
            raise self._settings.adapter_refusal(
                f"holds different values for {' and '.join(self._pair)}, but its base ties them, so PEFT would load "
                "one over the other. List both in modules_to_save, without ensure_weight_tying"
            )

    def _check_saved(self, saved: dict[str, Tensor]) -> None:
        present = saved.keys() | (self._pair if self._ties_saved and saved.keys() & self._pair else ())
        names = self._base.tensors if self._targets.saved else ()
        if missing := [name for name in names if name not in present and self._targets.must_save(name)]:
            raise self._settings.adapter_refusal(
                f"lacks {some(missing)}, which it trained as part of modules_to_save. Save it again"
            )
        if self._ties_saved and (bias := f"{_module(self._pair[1])}.bias") in self._base.tensors:
            raise self._settings.refusal(f"sets ensure_weight_tying, under which PEFT drops {bias}. {MERGE_IT}")

    def _add_layers(self, module: str, layers: dict[int, Layer]) -> None:
        whole, parameters = self._base.find(f"{module}.weight"), self._base.parameters(module)
        if not whole and not parameters:
            self._check_stranger(module)
        listed = [name for name in parameters if self._targets.has_parameter(name)]
        if whole and self._is_targeted(module) and not any(map(self._targets.lists_parameter, listed)):
            if layer := layers.pop(0, None):
                self._add_module(layer, whole)
        else:
            self._add_parameters(
                {name: layers.pop(depth) for depth, name in enumerate(listed[::-1]) if depth in layers}
            )
        self._left_out += [key for layer in layers.values() for key in layer.keys]

    def _check_stranger(self, module: str) -> None:
        """Refuse a targeted module that the base lacks, unless it belongs to a part that is not served."""
        name, is_experts = f"{module}.weight", module.endswith(".experts") and self._settings.flag("target_parameters")
        if self._base.is_unserved(name) or not (is_experts or self._targets.has_module(module)):
            return
        inner = self._base.find(name[max(0, name.rfind("layers.")) :])
        if inner:
            raise self._settings.adapter_refusal(
                f"changes {shown(module)}, which the base calls {_module(inner)}. It was saved from a model that was "
                "wrapped in another. Save it from the PeftModel of the base itself"
            )
        if self._base.names.whole(name) is not None:
            raise self._settings.adapter_refusal(
                f"changes {shown(module)}, which cannot be matched to a weight of {self._base.label}. Name the model "
                f"that it was trained on with {self._base.field}, or merge it with the library that trained it"
            )

    def _add_module(self, layer: Layer, whole: str) -> None:
        slot = self._base.slot_name(whole)
        shape = self._base.tensors[slot].shape if slot else self._base.shape(whole)
        used = {"embedding_A", "embedding_B"} if layer.is_embedding else {"A", "B"}
        is_empty = not any(entry.tensor.elements for part, entry in layer.parts.items() if part in used)
        if is_empty and self._targets.rank_and_alpha(layer.module, 0)[0] == 0:
            return  # mergekit writes the rank 0 for a weight that did not change.
        products = self._products.of_module(layer, whole, shape)
        self._add_products(layer, layer.module, products)
        if ("magnitude_vector" in layer.parts) != self._settings.flag("use_dora"):
            raise self._settings.adapter_refusal(
                f"and use_dora disagree on whether {shown(layer.module)} is a DoRA. Save the adapter again"
            )
        if self._settings.flag("use_dora") or self._settings.reduction:
            self._add_variant(layer, slot, next(iter(products.values())))
        if self._settings.flag("lora_bias"):
            self._add_bias(layer, next(iter(products.values())))
        used |= {"magnitude_vector", *(["diag"] if self._settings.is_kasa else [])}
        self._count(layer, used | ({"B.bias"} if self._settings.flag("lora_bias") else set()))

    def _add_parameters(self, layers: dict[str, Layer]) -> None:
        option = next(filter(self._settings.flag, ("use_dora", "lora_bias")), self._settings.reduction)
        if layers and option:
            raise self._settings.refusal(
                f"combines target_parameters with {option}, which PEFT cannot load. Correct it"
            )
        for name, products in self._products.of_parameters(layers).items():
            self._add_products(layers[name], layers[name].module if name.endswith(".weight") else name, products)
            self._count(layers[name], {"A", "B"})

    def _add_products(self, layer: Layer, name: str, products: dict[str, Product]) -> None:
        for slot, product in products.items():
            if earlier := self._layers.get(slot):
                raise stored_twice(self._settings, earlier.keys[0], layer.keys[0])
            self._layers[slot], self._changes[slot] = layer, replace(self._change(slot), product=product)
        product = next(iter(products.values()))
        first_scale = self._products.scaled(self._targets.number("lora_alpha", (name,)), product.rank)
        self._was_wrong |= first_merge.computed_another_product(product, first_scale)

    def _add_variant(self, layer: Layer, slot: str | None, product: Product) -> None:
        """Add what DoRA, PiSSA, OLoRA and KaSA do beside their product."""
        method = None if layer.is_embedding else self._settings.reduction
        if slot is None or product.window:
            raise self._settings.adapter_refusal(
                f"uses {method or 'DoRA'} on {shown(layer.module)}, which is no plain linear layer. {MERGE_IT}"
            )
        change, shape = self._changes[slot], self._base.tensors[slot].shape
        if self._settings.flag("use_dora"):
            length = shape[1 if product.transposed else 0]
            change = replace(change, magnitude=self._products.vector(layer, "magnitude_vector", length))
        # A copy was saved after the reduction, and PEFT loads it over its own result.
        if method and slot not in self._own:
            gram = 0 if method == "olora" else 5 * 8 * min(shape) ** 2
            if 4 * math.prod(shape) + gram > _DECOMPOSITION_BYTES or product.rank > min(shape):
                raise self._settings.adapter_refusal(
                    f"uses {method} of rank {product.rank} on {shown(layer.module)}, whose weight of {list(shape)} "
                    f"cannot be decomposed so within {_DECOMPOSITION_BYTES >> 30} GiB. {MERGE_IT}"
                )
            change = replace(change, reduction=Reduction(method, product.rank, product.scale, product.transposed))
        self._changes[slot] = change

    def _add_bias(self, layer: Layer, product: Product) -> None:
        if (slot := self._base.slot_name(f"{layer.module}.bias")) is None:
            raise self._settings.adapter_refusal(
                f"adds a bias to {shown(layer.module)} (lora_bias), but a {self._base.config.model_type} has none "
                "there, so it has no merged form. Train it without lora_bias"
            )
        bias = self._products.vector(layer, "B.bias", self._base.tensors[slot].elements)
        self._changes[slot] = replace(self._change(slot), product=Product(None, bias, product.scale))

    def _count(self, layer: Layer, used: set[str]) -> None:
        for part, entry in layer.parts.items():
            (self._applied if part in used else self._left_out).append(entry.key)

    def _tie_changes(self, saved: dict[str, Tensor]) -> None:
        """A LoRA on one of a tied pair leaves the other alone, unless ensure_weight_tying shares it."""
        if not self._base.ties_head:
            return
        embedding, head = self._pair
        if self._is_shared and embedding not in saved and (reduction := self._change(head).reduction):
            self._changes[embedding] = replace(self._change(embedding), reduction=reduction)
        if not self._ties_lora or self._settings.flag("use_dora"):
            return
        of_embedding, of_head = (self._change(name).product for name in self._pair)
        # In 16 bits PEFT's two copies come apart in training, and each then keeps its own.
        if of_embedding and of_head and not are_transposes(self._source, of_embedding.b, of_head.a):
            return
        if shared := of_head or of_embedding:
            for name in self._pair:
                own = self._change(name).product or shared
                self._changes[name] = replace(self._change(name), product=replace(shared, scale=own.scale))

    def _check_applied(self, changes_anything: bool) -> None:
        if not changes_anything:
            if not self._left_out:
                reason = "it holds no trained weights. Save it again with save_pretrained"
            elif all(map(self._base.is_unserved, self._left_out)):
                reason = f"it changes only parts that are not served ({some(self._left_out)}). Submit its base instead"
            else:
                reason = (
                    f"PEFT would load none of its tensors ({some(self._left_out)}), since its config does not target "
                    "them under these names. Upload the config and the weights of one and the same save"
                )
            raise self._settings.adapter_refusal(f"would change nothing: {reason}")
        odd = [key for key in self._applied if _PEFT_PREFIX not in key]
        if 0 < len(odd) < len(self._applied):
            raise self._settings.adapter_refusal(
                f"holds {some(odd)} without the prefix {_PEFT_PREFIX[:-1]} that its other tensors have, so PEFT would "
                "load only a part of it. Save it again with save_pretrained"
            )

    def _notes(self) -> list[str]:
        notes = []
        if unserved := [key for key in self._left_out if self._base.is_unserved(key)]:
            notes.append(f"The adapter's tensors for parts that are not served are left out: {some(unserved)}.")
        if others := [key for key in self._left_out if not self._base.is_unserved(key)]:
            notes.append(
                f"The adapter holds tensors that its config does not call for, which PEFT ignores, so they are left "
                f"out: {some(others)}."
            )
        bare = [m for slot, m in self._linear_modules.items() if slot not in self._layers and self._is_targeted(m)]
        if bare and self._settings.is_kasa:
            raise self._settings.adapter_refusal(f"targets {some(bare)}, but has no matrices there. Save it again")
        if bare:
            notes.append(f"The adapter's config targets {some(bare)}, but it has no matrices there to merge.")
        return notes


def _module(name: str) -> str:
    return name.rpartition(".")[0]
