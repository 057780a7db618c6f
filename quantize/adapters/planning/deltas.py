"""Validates each LoRA layer's matrices, and derives the delta that they add to each stored tensor of the base."""

import math
from dataclasses import replace

from quantize.adapters.changes import DeltaWindow, LoraDelta
from quantize.adapters.config import MERGE_IT, AdapterConfig
from quantize.adapters.contents import LoraLayer, require_weights
from quantize.adapters.planning.base_modules import BaseModules
from quantize.adapters.planning.targets import Targets
from quantize.architectures.description import Slot
from quantize.formats.tensors import Shape, Tensor, brief
from submission.errors import RefusedError

# These families' experts set `is_transposed`, so PEFT reads a fused parameter as [experts, inputs, outputs].
TRANSPOSED_EXPERTS = ("aria_text", "ergo", "gpt_oss")
# Before this release, PEFT read every family's fused parameters as [experts, inputs, outputs].
_PEFT_LAYOUT_CHANGE = (0, 19)
_MAX_BLOCK_TARGETS = 1024


class DeltaBuilder:
    def __init__(self, settings: AdapterConfig, base: BaseModules, targets: Targets) -> None:
        self._settings, self._base, self._targets = settings, base, targets

    def for_module(self, layer: LoraLayer, canonical: str, shape: Shape) -> dict[str, LoraDelta]:
        """Returns the deltas, by slot, of a Linear, Conv1D or Embedding module whose weight has this shape."""
        if len(shape) != 2:
            raise self._settings.weights_error(
                f"has a LoRA on {brief(layer.module)}, which is no linear or embedding layer. {MERGE_IT}"
            )
        a, b = self._matrices(layer)
        blocks = self._blocks(layer.module)
        transposed = layer.is_embedding or self._base.slots(canonical)[0].transposed
        size = (b.shape[0], a.shape[1] * blocks[0])
        if a.shape[0] != b.shape[1] * blocks[1] or a.shape[0] % blocks[0] or b.shape[0] % blocks[1]:
            raise self._missing_pair_error(layer)
        if (size := size[::-1] if transposed else size) != shape:
            raise self._shape_error(layer, canonical, size, shape)
        delta = LoraDelta(a, b, self._scale(layer.module, a.shape[0]), transposed, blocks=blocks)
        if self._settings.is_kasa:
            delta = replace(delta, diagonal=self.vector(layer, "diag", a.shape[0]))
        return self._by_slot(canonical, shape, delta)

    def for_parameters(self, layers: dict[str, LoraLayer]) -> dict[str, dict[str, LoraDelta]]:
        """Returns the deltas, by slot, for each of one module's target_parameters."""
        canonicals = {name: self._base.find(name) or "" for name in layers}
        shapes = {name: self._base.shape(canonical) for name, canonical in canonicals.items()}
        pairs = {name: self._matrices(layer) for name, layer in layers.items()}
        size = {name: (b.shape[0], a.shape[1]) for name, (a, b) in pairs.items()}
        transposes = self._transposes_experts([(size[name], shape) for name, shape in shapes.items()])
        deltas = {}
        for name, (a, b) in pairs.items():
            shape = shapes[name]
            experts, transposed = (shape[0], transposes) if len(shape) == 3 else (1, False)
            if a.shape[0] != b.shape[1]:
                raise self._missing_pair_error(layers[name])
            if (size[name][::-1] if transposed else size[name]) != shape[-2:] or a.shape[0] % experts:
                raise self._shape_error(layers[name], canonicals[name], size[name], shape)
            grouped = experts > 1 and self._settings.groups_experts(name.rpartition(".")[2])
            scale = self._scale(name, a.shape[0] // experts)
            delta = LoraDelta(a, b, scale, transposed, experts=experts, grouped=grouped)
            deltas[name] = self._by_slot(canonicals[name], shape, delta)
        return deltas

    def vector(self, layer: LoraLayer, part: str, length: int) -> Tensor:
        """Returns a tensor that the config calls for beside a layer's two matrices."""
        if (entry := layer.parts.get(part)) is None or require_weights(self._settings, entry).elements != length:
            raise self._settings.weights_error(
                f"has no lora_{part} of {length:,} values for {brief(layer.module)}, which its config calls for. "
                "Upload the config and the weights of one and the same save"
            )
        return entry.tensor

    def scale_for(self, alpha: float, rank: float) -> float:
        return alpha / (math.sqrt(rank) if self._settings.flag("use_rslora") else rank)

    def _matrices(self, layer: LoraLayer) -> tuple[Tensor, Tensor]:
        entries = [layer.parts.get(f"embedding_{letter}" if layer.is_embedding else letter) for letter in "AB"]
        tensors = [require_weights(self._settings, entry) for entry in entries if entry]
        if [len(tensor.shape) for tensor in tensors] != [2, 2]:
            raise self._missing_pair_error(layer)
        return tensors[0], tensors[1]

    def _scale(self, name: str, rank: int) -> float:
        expected, alpha = self._targets.rank_and_alpha(name, rank)
        if expected != rank:
            raise self._settings.refusal(
                f"gives {brief(name)} the rank {expected:g}, but its matrices have {rank}. Save both again"
            )
        return self.scale_for(alpha, rank)

    def _blocks(self, module: str) -> tuple[int, int]:
        """Returns BD-LoRA's numbers of diagonal blocks in lora_A and in lora_B."""
        if (options := self._settings.document.get("use_bdlora")) in (None, False):
            return 1, 1
        count = options.get("nblocks", 1) if isinstance(options, dict) else None
        lists = [options.get(f"target_modules_bd_{letter}") or [] for letter in "ab"] if count else []
        is_valid = all(isinstance(names, list) and len(names) <= _MAX_BLOCK_TARGETS for names in lists)
        if type(count) is not int or count < 1 or not is_valid:
            raise self._settings.value_error("use_bdlora", "a BdLoraConfig")
        in_a, in_b = (any(str(name) in module for name in names) for names in lists)
        return (count, 1) if in_a else (1, count) if in_b else (1, 1)

    def _transposes_experts(self, sizes: list[tuple[Shape, Shape]]) -> bool:
        """Returns whether the deltas are transposed, going by a non-square parameter, or else by PEFT's rule."""
        for size, shape in sizes:
            if len(shape) == 3 and shape[1] != shape[2]:
                return size != shape[1:]
        is_old = (self._settings.peft_version or _PEFT_LAYOUT_CHANGE) < _PEFT_LAYOUT_CHANGE
        return is_old or self._base.config.model_type in TRANSPOSED_EXPERTS

    def _by_slot(self, canonical: str, shape: Shape, delta: LoraDelta) -> dict[str, LoraDelta]:
        return {slot.name: self._slice(slot, canonical, shape, delta) for slot in self._base.slots(canonical)}

    def _slice(self, slot: Slot, canonical: str, shape: Shape, delta: LoraDelta) -> LoraDelta:
        """Returns the slice of a parameter's delta that belongs to one stored tensor."""
        rows, columns = shape[-2:]
        if slot.name == canonical or not slot.origin:
            return replace(delta, window=DeltaWindow(range(rows), range(columns), None) if len(shape) == 3 else None)
        strides, lengths = slot.origin.strides[-2:], slot.shape[-2:]
        if len(shape) == 2 and lengths == shape and strides == (columns, 1):
            return delta
        is_flipped = len(strides) == 2 and strides[0] < strides[1]
        strides, lengths = (strides[::-1], lengths[::-1]) if is_flipped else (strides, lengths)
        expert, place = divmod(slot.origin.offset, rows * columns)
        row, column = divmod(place, columns)
        has_all_experts = len(slot.shape) == len(shape) == 3 and slot.shape[0] == shape[0]
        if (len(slot.shape) == 2 or has_all_experts) and strides[0] % columns == 0 and min(strides) > 0:
            down = range(row, rows, strides[0] // columns)[: lengths[0]]
            across = range(column, columns, strides[1])[: lengths[1]]
            if (len(down), len(across)) == lengths:
                down, across = (across, down) if is_flipped else (down, across)
                window = DeltaWindow(down, across, None if has_all_experts else expert)
                return replace(delta, window=window, transposed=delta.transposed != is_flipped)
        raise self._settings.weights_error(
            f"has a LoRA on {brief(canonical)}, which is stored in a layout that cannot be merged here. {MERGE_IT}"
        )

    def _missing_pair_error(self, layer: LoraLayer) -> RefusedError:
        return self._settings.weights_error(
            f"has no pair of matrices lora_A and lora_B for {brief(layer.module)}. Save it again"
        )

    def _shape_error(self, layer: LoraLayer, canonical: str, size: Shape, shape: Shape) -> RefusedError:
        found = f"has matrices for {brief(layer.module)} that make {list(size)}, but the base's weight is {list(shape)}"
        if self._base.slot_name(canonical) in (self._base.embedding, self._base.head) and size[1] == shape[1]:
            remedy = "It was trained with resized embeddings but lacks them. Save it with save_embedding_layers=True"
        elif self._settings.flag("use_qalora"):
            remedy = "It is a QA-LoRA (use_qalora), which needs its GPTQ base. Train a plain LoRA"
        else:
            remedy = self._base.wrong_base_advice
        return self._settings.weights_error(f"{found}. {remedy}")
