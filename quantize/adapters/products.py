"""The product that one LoRA layer adds to each tensor of the base that it belongs to."""

import math
from dataclasses import replace

from quantize.adapters.changes import Product, Window
from quantize.adapters.contents import Layer, usable
from quantize.adapters.modules import BaseModules
from quantize.adapters.settings import MERGE_IT, Settings
from quantize.adapters.targets import Targets
from quantize.architectures.description import Slot
from quantize.tensors import Shape, Tensor, shown
from submission.errors import RefusedError

# Their experts have `is_transposed` set, for which PEFT reads a fused parameter as [experts, inputs, outputs].
TRANSPOSED_EXPERTS = ("aria_text", "ergo", "gpt_oss")
# Before this release, PEFT read every fused parameter so.
_SWAPS_SINCE = (0, 19)
_MOST_BLOCK_TARGETS = 1024


class Products:
    def __init__(self, settings: Settings, base: BaseModules, targets: Targets) -> None:
        self._settings, self._base, self._targets = settings, base, targets

    def of_module(self, layer: Layer, whole: str, shape: Shape) -> dict[str, Product]:
        """Return the products of a Linear, Conv1D or Embedding module, whose weight has this shape."""
        if len(shape) != 2:
            raise self._settings.adapter_refusal(
                f"has a LoRA on {shown(layer.module)}, which is no linear or embedding layer. {MERGE_IT}"
            )
        a, b = self._pair(layer)
        blocks = self._blocks(layer.module)
        transposed = layer.is_embedding or self._base.slots(whole)[0].transposed
        made = (b.shape[0], a.shape[1] * blocks[0])
        if a.shape[0] != b.shape[1] * blocks[1] or a.shape[0] % blocks[0] or b.shape[0] % blocks[1]:
            raise self._no_pair(layer)
        if (made := made[::-1] if transposed else made) != shape:
            raise self._misfit(layer, whole, made, shape)
        product = Product(a, b, self._scale(layer.module, a.shape[0]), transposed, blocks=blocks)
        if self._settings.is_kasa:
            product = replace(product, diagonal=self.vector(layer, "diag", a.shape[0]))
        return self._by_slot(whole, shape, product)

    def of_parameters(self, layers: dict[str, Layer]) -> dict[str, dict[str, Product]]:
        """Return the products of each of one module's target_parameters."""
        wholes = {name: self._base.find(name) or "" for name in layers}
        shapes = {name: self._base.shape(whole) for name, whole in wholes.items()}
        pairs = {name: self._pair(layer) for name, layer in layers.items()}
        made = {name: (b.shape[0], a.shape[1]) for name, (a, b) in pairs.items()}
        transposes = self._transposes_experts([(made[name], shape) for name, shape in shapes.items()])
        products = {}
        for name, (a, b) in pairs.items():
            shape = shapes[name]
            experts, transposed = (shape[0], transposes) if len(shape) == 3 else (1, False)
            if a.shape[0] != b.shape[1]:
                raise self._no_pair(layers[name])
            if (made[name][::-1] if transposed else made[name]) != shape[-2:] or a.shape[0] % experts:
                raise self._misfit(layers[name], wholes[name], made[name], shape)
            grouped = experts > 1 and self._settings.groups_experts(name.rpartition(".")[2])
            scale = self._scale(name, a.shape[0] // experts)
            product = Product(a, b, scale, transposed, experts=experts, grouped=grouped)
            products[name] = self._by_slot(wholes[name], shape, product)
        return products

    def vector(self, layer: Layer, part: str, length: int) -> Tensor:
        """Return a tensor that the config calls for beside a layer's two matrices."""
        if (entry := layer.parts.get(part)) is None or usable(self._settings, entry).elements != length:
            raise self._settings.adapter_refusal(
                f"has no lora_{part} of {length:,} values for {shown(layer.module)}, which its config calls for. "
                "Upload the config and the weights of one and the same save"
            )
        return entry.tensor

    def scaled(self, alpha: float, rank: float) -> float:
        return alpha / (math.sqrt(rank) if self._settings.flag("use_rslora") else rank)

    def _pair(self, layer: Layer) -> tuple[Tensor, Tensor]:
        entries = [layer.parts.get(f"embedding_{letter}" if layer.is_embedding else letter) for letter in "AB"]
        tensors = [usable(self._settings, entry) for entry in entries if entry]
        if [len(tensor.shape) for tensor in tensors] != [2, 2]:
            raise self._no_pair(layer)
        return tensors[0], tensors[1]

    def _scale(self, name: str, rank: int) -> float:
        expected, alpha = self._targets.rank_and_alpha(name, rank)
        if expected != rank:
            raise self._settings.refusal(
                f"gives {shown(name)} the rank {expected:g}, but its matrices have {rank}. Save both again"
            )
        return self.scaled(alpha, rank)

    def _blocks(self, module: str) -> tuple[int, int]:
        if (options := self._settings.document.get("use_bdlora")) in (None, False):
            return 1, 1
        count = options.get("nblocks", 1) if isinstance(options, dict) else None
        lists = [options.get(f"target_modules_bd_{letter}") or [] for letter in "ab"] if count else []
        is_valid = all(isinstance(names, list) and len(names) <= _MOST_BLOCK_TARGETS for names in lists)
        if type(count) is not int or count < 1 or not is_valid:
            raise self._settings.wrong_type("use_bdlora", "PEFT writes a BdLoraConfig")
        in_a, in_b = (any(str(name) in module for name in names) for names in lists)
        return (count, 1) if in_a else (1, count) if in_b else (1, 1)

    def _transposes_experts(self, sizes: list[tuple[Shape, Shape]]) -> bool:
        """Any parameter that is not square shows how the adapter reads them all. Otherwise PEFT's rule decides."""
        for made, shape in sizes:
            if len(shape) == 3 and shape[1] != shape[2]:
                return made != shape[1:]
        is_old = (self._settings.peft_version or _SWAPS_SINCE) < _SWAPS_SINCE
        return is_old or self._base.config.model_type in TRANSPOSED_EXPERTS

    def _by_slot(self, whole: str, shape: Shape, product: Product) -> dict[str, Product]:
        return {slot.name: self._part(slot, whole, shape, product) for slot in self._base.slots(whole)}

    def _part(self, slot: Slot, whole: str, shape: Shape, product: Product) -> Product:
        """Return what one stored tensor gets of a parameter's product, by where it lies in that parameter."""
        rows, columns = shape[-2:]
        if slot.name == whole or not slot.origin:
            return replace(product, window=Window(range(rows), range(columns), None) if len(shape) == 3 else None)
        strides, lengths = slot.origin.strides[-2:], slot.shape[-2:]
        if len(shape) == 2 and lengths == shape and strides == (columns, 1):
            return product
        is_flipped = len(strides) == 2 and strides[0] < strides[1]
        strides, lengths = (strides[::-1], lengths[::-1]) if is_flipped else (strides, lengths)
        expert, place = divmod(slot.origin.offset, rows * columns)
        row, column = divmod(place, columns)
        has_all = len(slot.shape) == len(shape) == 3 and slot.shape[0] == shape[0]
        if (len(slot.shape) == 2 or has_all) and strides[0] % columns == 0 and min(strides) > 0:
            down = range(row, rows, strides[0] // columns)[: lengths[0]]
            across = range(column, columns, strides[1])[: lengths[1]]
            if (len(down), len(across)) == lengths:
                down, across = (across, down) if is_flipped else (down, across)
                window = Window(down, across, None if has_all else expert)
                return replace(product, window=window, transposed=product.transposed != is_flipped)
        raise self._settings.adapter_refusal(
            f"has a LoRA on {shown(whole)}, which is stored in a layout that cannot be merged here. {MERGE_IT}"
        )

    def _no_pair(self, layer: Layer) -> RefusedError:
        return self._settings.adapter_refusal(
            f"has no pair of matrices lora_A and lora_B for {shown(layer.module)}. Save it again"
        )

    def _misfit(self, layer: Layer, whole: str, made: Shape, shape: Shape) -> RefusedError:
        found = f"has matrices for {shown(layer.module)} that make {list(made)}, but the base's weight is {list(shape)}"
        if self._base.slot_name(whole) in (self._base.embedding, self._base.head) and made[1] == shape[1]:
            remedy = (
                "It was trained with resized embeddings and does not hold them. Save it with save_embedding_layers=True"
            )
        elif self._settings.flag("use_qalora"):
            remedy = "It is a QA-LoRA (use_qalora), which needs its GPTQ base. Train a plain LoRA"
        else:
            remedy = f"Name the model that it was trained on with {self._base.field}"
        return self._settings.adapter_refusal(f"{found}. {remedy}")
