"""Turns each LoRA layer of an adapter into changes to the base model's tensors."""

import math
from dataclasses import replace

from quantize.adapters.changes import LoraDelta, Reduction, TensorChanges
from quantize.adapters.config import MERGE_IT, AdapterConfig
from quantize.adapters.contents import LoraLayer, duplicate_error
from quantize.adapters.planning import merge_v1
from quantize.adapters.planning.base_modules import BaseModules, parent_of
from quantize.adapters.planning.deltas import DeltaBuilder
from quantize.adapters.planning.targets import Targets
from quantize.adapters.planning.tied_pair import TiedPair
from quantize.formats.tensors import Tensor, brief

# PiSSA, OLoRA and KaSA hold a whole weight in memory while they decompose it.
_DECOMPOSITION_BYTES = 2**32


class LayerPlanner:
    """Adds LoRA layers to `changes`. `copied` holds the tensors of which the adapter has a full copy."""

    def __init__(
        self, settings: AdapterConfig, base: BaseModules, targets: Targets, pair: TiedPair, changes: TensorChanges
    ) -> None:
        self._settings, self._base, self._targets, self._pair, self._changes = settings, base, targets, pair, changes
        self._deltas = DeltaBuilder(settings, base, targets)
        self.copied: dict[str, Tensor] = {}
        # The layer that changes each tensor.
        self.by_slot: dict[str, LoraLayer] = {}
        # The keys of the adapter's file that were used, and those that were not.
        self.applied: list[str] = []
        self.left_out: list[str] = []
        self.differs_from_v1 = False

    def is_targeted(self, module: str) -> bool:
        slot = self._base.slot_name(f"{module}.weight")
        if slot in self._pair.names and (self._pair.shares_lora or self._pair.shares_copy):
            return self._pair.shares_lora
        is_matrix = slot is None or len(self._base.tensors[slot].shape) == 2
        return self._targets.has_module(module, is_linear=is_matrix and slot != self._base.embedding)

    def is_wrapped(self, module: str) -> bool:
        """Returns whether PEFT wraps the module, which moves its own tensors under `base_layer`."""
        slot = self._base.slot_name(f"{module}.weight")
        if slot and (self._changes[slot].tokens or self.is_targeted(module)):
            return True
        return any(map(self._targets.has_parameter, self._base.parameters(module)))

    def add(self, module: str, layers: dict[int, LoraLayer]) -> None:
        """Plans the LoRA layers around one module, which are given by their depth."""
        canonical, parameters = self._base.find(f"{module}.weight"), self._base.parameters(module)
        if not canonical and not parameters:
            self._check_unknown_module(module)
        listed = [name for name in parameters if self._targets.has_parameter(name)]
        if canonical and self.is_targeted(module) and not any(map(self._targets.lists_parameter, listed)):
            if layer := layers.pop(0, None):
                self._add_module(layer, canonical)
        else:
            outermost_first = enumerate(reversed(listed))
            self._add_parameters({name: layers.pop(depth) for depth, name in outermost_first if depth in layers})
        self.left_out += [key for layer in layers.values() for key in layer.keys]

    def _check_unknown_module(self, module: str) -> None:
        """Refuses a targeted module that the base lacks, unless it belongs to a part that is not served."""
        name, is_experts = f"{module}.weight", module.endswith(".experts") and self._settings.flag("target_parameters")
        if self._base.is_unserved(name) or not (is_experts or self._targets.has_module(module)):
            return
        if inner := self._base.find(name[max(0, name.rfind("layers.")) :]):
            raise self._settings.weights_error(
                f"changes {brief(module)}, which the base calls {parent_of(inner)}. It was saved from a model that was "
                "wrapped in another. Save it from the PeftModel of the base itself"
            )
        if self._base.names.canonical(name) is not None:
            raise self._settings.weights_error(
                f"changes {brief(module)}, which cannot be matched to a weight of {self._base.label}. "
                f"{self._base.wrong_base_advice}, or merge it with the library that trained it"
            )

    def _add_module(self, layer: LoraLayer, canonical: str) -> None:
        slot = self._base.slot_name(canonical)
        shape = self._base.tensors[slot].shape if slot else self._base.shape(canonical)
        used = {"embedding_A", "embedding_B"} if layer.is_embedding else {"A", "B"}
        is_empty = not any(entry.tensor.elements for part, entry in layer.parts.items() if part in used)
        if is_empty and self._targets.rank_and_alpha(layer.module, 0)[0] == 0:
            return  # mergekit writes the rank 0 for a weight that did not change.
        deltas = self._deltas.for_module(layer, canonical, shape)
        self._add_deltas(layer, layer.module, deltas)
        if ("magnitude_vector" in layer.parts) != self._settings.flag("use_dora"):
            raise self._settings.weights_error(
                f"and use_dora disagree on whether {brief(layer.module)} is a DoRA. Save the adapter again"
            )
        if self._settings.flag("use_dora") or self._settings.base_weight_transform:
            self._add_variant(layer, slot, next(iter(deltas.values())))
        if self._settings.flag("lora_bias"):
            self._add_bias(layer, next(iter(deltas.values())))
        used |= {"magnitude_vector", *(["diag"] if self._settings.is_kasa else [])}
        self._record_keys(layer, used | ({"B.bias"} if self._settings.flag("lora_bias") else set()))

    def _add_parameters(self, layers: dict[str, LoraLayer]) -> None:
        option = next(filter(self._settings.flag, ("use_dora", "lora_bias")), self._settings.base_weight_transform)
        if layers and option:
            raise self._settings.refusal(f"combines target_parameters with {option}, which PEFT cannot load. Fix it")
        for name, deltas in self._deltas.for_parameters(layers).items():
            self._add_deltas(layers[name], layers[name].module if name.endswith(".weight") else name, deltas)
            self._record_keys(layers[name], {"A", "B"})

    def _add_deltas(self, layer: LoraLayer, name: str, deltas: dict[str, LoraDelta]) -> None:
        for slot, delta in deltas.items():
            if earlier := self.by_slot.get(slot):
                raise duplicate_error(self._settings, earlier.keys[0], layer.keys[0])
            self.by_slot[slot], self._changes[slot] = layer, replace(self._changes[slot], delta=delta)
        delta = next(iter(deltas.values()))
        v1_scale = self._deltas.scale_for(self._targets.configured("lora_alpha", (name,)), delta.rank)
        self.differs_from_v1 |= merge_v1.computed_another_delta(delta, v1_scale)

    def _add_variant(self, layer: LoraLayer, slot: str | None, delta: LoraDelta) -> None:
        """Adds what DoRA, PiSSA, OLoRA and KaSA do besides adding their delta."""
        method = None if layer.is_embedding else self._settings.base_weight_transform
        if slot is None or delta.window:
            raise self._settings.weights_error(
                f"uses {method or 'DoRA'} on {brief(layer.module)}, which is no plain linear layer. {MERGE_IT}"
            )
        change, shape = self._changes[slot], self._base.tensors[slot].shape
        if self._settings.flag("use_dora"):
            length = shape[1 if delta.transposed else 0]
            change = replace(change, magnitude=self._deltas.vector(layer, "magnitude_vector", length))
        # A full copy was saved after the reduction, and PEFT loads the copy over the weight that it reduced.
        if method and slot not in self.copied:
            # The weight is held in float32, beside about five float64 copies of its Gram matrix.
            gram = 0 if method == "olora" else 5 * 8 * min(shape) ** 2
            if 4 * math.prod(shape) + gram > _DECOMPOSITION_BYTES or delta.rank > min(shape):
                raise self._settings.weights_error(
                    f"uses {method} of rank {delta.rank} on {brief(layer.module)}, whose weight of {list(shape)} "
                    f"cannot be decomposed at that rank within {_DECOMPOSITION_BYTES >> 30} GiB. {MERGE_IT}"
                )
            change = replace(change, reduction=Reduction(method, delta.rank, delta.scale, delta.transposed))
        self._changes[slot] = change

    def _add_bias(self, layer: LoraLayer, delta: LoraDelta) -> None:
        if (slot := self._base.slot_name(f"{layer.module}.bias")) is None:
            raise self._settings.weights_error(
                f"adds a bias to {brief(layer.module)} (lora_bias), but a {self._base.config.model_type} has none "
                "there, so it has no merged form. Train it without lora_bias"
            )
        bias = self._deltas.vector(layer, "B.bias", self._base.tensors[slot].elements)
        self._changes[slot] = replace(self._changes[slot], delta=LoraDelta(None, bias, delta.scale))

    def _record_keys(self, layer: LoraLayer, used: set[str]) -> None:
        for part, entry in layer.parts.items():
            (self.applied if part in used else self.left_out).append(entry.key)
