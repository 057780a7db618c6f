"""What an adapter does to each tensor of its base, from the headers alone."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from quantize.adapters.settings import MERGE_IT, Settings
from quantize.adapters.source import WEIGHTS, Merged
from quantize.architectures.config import Config
from quantize.architectures.description import Architecture, Slot
from quantize.matching import Matched
from quantize.naming import Names
from quantize.tensors import FLOATS, Tensor, shown, some
from quantize.weights import tensors_in
from submission.errors import RefusedError

_PART = re.compile(
    r"(?P<module>.+?)(\.base_layer)*\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)(\.default)?(\.weight)?"
)


@dataclass(frozen=True)
class Product:
    """`scale` times `b` [rows, rank] times `a` [rank, columns], or the transpose of that."""

    a: Tensor
    b: Tensor
    scale: float
    transposed: bool = False
    # Where they hold all of a layer's experts: this one's number, how many there are, and the first row that is meant.
    expert: tuple[int, int, int] | None = None


@dataclass(frozen=True)
class Change:
    # What the products are added to. An adapter's own copy of a tensor may have another type than the model.
    start: Tensor
    products: tuple[Product, ...] = ()
    # DoRA's length for each row.
    magnitude: Tensor | None = None


def apply_adapter(source: Merged, config: Config, matched: Matched) -> dict[str, Change]:
    """Puts the adapter's own copies into `matched`, which then always has a head. Gives what must be computed."""
    if config.quantization or matched.architecture is None:
        raise RefusedError(f"{source.base.label} is already quantized. Name the original of it with base_repo.")
    file = next((name for name in WEIGHTS if name in source.files), None)
    if file is None:
        raise RefusedError(f"{source.adapter.label} has no {WEIGHTS[0]}. Upload it.")
    merger = _Merger(source, config, matched, matched.architecture)
    return merger.changes(tensors_in(source, file))


class _Merger:
    def __init__(self, source: Merged, config: Config, matched: Matched, architecture: Architecture) -> None:
        self._source, self._config, self._matched = source, config, matched
        self._settings, self._names = Settings.read(source.adapter), Names(architecture, config.multimodal)
        self._ends = architecture.embedding, architecture.head
        # While they are one tensor, what is done to either is done to both.
        self._tied = set(self._ends) if architecture.head not in matched.tensors else set()
        matched.tensors.setdefault(architecture.head, matched.tensors[architecture.embedding])
        self._changes: dict[str, Change] = {}

    def changes(self, stored: dict[str, Tensor]) -> dict[str, Change]:
        if odd := [name for name, tensor in stored.items() if tensor.dtype not in FLOATS]:
            raise self._refusal(f"stores {some(odd)} as {stored[odd[0]].dtype}. Save it in bf16, fp16 or fp32")
        # One for each layer of PEFT's, of which fused experts have two around one module.
        layers: dict[tuple[str, int], dict[str, Tensor]] = defaultdict(dict)
        copies = {}
        for name, tensor in stored.items():
            name = name.removeprefix("base_model.model.")
            if match := _PART.fullmatch(name):
                layers[match["module"], name.count(".base_layer")][match["part"]] = tensor
            elif ".original_module." not in name:
                copies[re.sub(r"\.(base_layer|modules_to_save(\.default)?)\.", ".", name)] = tensor
        if not stored:
            raise self._refusal("holds no tensors, so it would change nothing. Save the adapter again")
        self._take_copies(copies)
        for (module, _), parts in layers.items():
            self._add(module, parts)
        tensors = self._matched.tensors
        return {name: change for name, change in self._changes.items() if change != Change(tensors[name])}

    def _take_copies(self, copies: dict[str, Tensor]) -> None:
        placed: dict[str, Tensor] = {}
        for name, tensor in copies.items():
            if (whole := self._names.whole(name)) is None:
                continue
            if not (parts := self._names.cut(whole, tensor)):
                raise self._stranger(name)
            placed |= parts
            if self._settings.saves_whole(name.rpartition(".")[0]) and self._tied & parts.keys():
                self._tied = self._tied if self._settings.document.get("ensure_weight_tying") else set()
        for name in self._tied & placed.keys():
            placed = dict.fromkeys(self._tied, placed[name]) | placed
        tensors, embedding = self._matched.tensors, self._ends[0]
        rows = tensors[embedding].shape[0]
        grown = placed[embedding].shape[0] if embedding in placed and placed[embedding].shape else rows
        for name, base in tensors.items():
            is_by_token = name in self._ends or name == self._ends[1].removesuffix("weight") + "bias"
            shape = (grown, *base.shape[1:]) if is_by_token else base.shape
            if placed.get(name, base).shape != shape:
                raise self._refusal(
                    f"would leave {name} with the shape {list(placed.get(name, base).shape)}, where {list(shape)} is "
                    "needed. Check that this is its base, and that it saves both the embeddings and the head"
                )
            if name in placed:
                self._changes[name], tensors[name] = Change(placed[name]), replace(placed[name], dtype=base.dtype)
        if grown != rows:
            self._config.document["vocab_size"] = grown

    def _add(self, module: str, parts: dict[str, Tensor]) -> None:
        is_embedding = "embedding_A" in parts
        a, b = (parts.get(f"embedding_{letter}" if is_embedding else letter) for letter in "AB")
        if not (a and b and len(a.shape) == len(b.shape) == 2 and 0 < a.shape[0] == b.shape[1]):
            raise self._refusal(f"has no pair of matrices lora_A and lora_B for {shown(module)}. Save it again")
        if (whole := self._names.whole(f"{module}.weight")) is None:
            return
        magnitude = parts.get("magnitude_vector")
        if bool(magnitude) != bool(self._settings.document.get("use_dora")):
            raise self._refusal(f"and use_dora disagree on whether {shown(module)} is a DoRA. Save the adapter again")
        for slot, product in self._products(module, whole, a, b, is_embedding):
            if magnitude and (product.transposed or product.expert or magnitude.elements != slot.shape[0]):
                raise self._refusal(f"has a DoRA on {shown(module)}, which is no Linear layer. {MERGE_IT[:-1]}")
            for name in self._tied if slot.name in self._tied else [slot.name]:
                change = self._changes.get(name) or Change(self._matched.tensors[name])
                self._changes[name] = Change(change.start, (*change.products, product), magnitude)

    def _products(
        self, module: str, whole: str, a: Tensor, b: Tensor, is_embedding: bool
    ) -> list[tuple[Slot, Product]]:
        slots = self._names.slots_of(whole)
        if len(slots) != 1 or slots[0].name not in self._matched.tensors:
            return self._of_experts(module, a, b)
        transposed, shape = is_embedding or slots[0].transposed, self._matched.tensors[slots[0].name].shape
        if (b.shape[0], a.shape[1]) != (shape[::-1] if transposed else shape):
            raise self._refusal(
                f"has matrices for {shown(module)} that make {[b.shape[0], a.shape[1]]}, but the base's weight is "
                f"{list(shape)}. Name the model that it was trained on with base_repo"
            )
        return [(slots[0], Product(a, b, self._settings.scale(module, a.shape[0]), transposed))]

    def _of_experts(self, module: str, a: Tensor, b: Tensor) -> list[tuple[Slot, Product]]:
        """PEFT's `target_parameters`. Its names do not say which of the two tensors is meant, but the shapes do."""
        for parameter in (f"{module}.gate_up_proj", f"{module}.down_proj"):
            slots = self._names.slots_of(self._names.whole(parameter) or "")
            places = [(slot, slot.origin) for slot in slots if slot.origin and slot.origin.strides == (a.shape[1], 1)]
            if not places or places[0][1].shape[1:] != (b.shape[0], a.shape[1]):
                continue
            experts, rows, columns = places[0][1].shape
            scale = self._settings.scale(parameter, a.shape[0] // experts)
            starts = [(slot, *divmod(origin.offset // columns, rows)) for slot, origin in places]
            if a.shape[0] % experts == 0:
                return [(slot, Product(a, b, scale, expert=(number, experts, row))) for slot, number, row in starts]
        raise self._stranger(module)

    def _stranger(self, name: str) -> RefusedError:
        return self._refusal(
            f"changes {shown(name)}, which cannot be matched to a weight of {self._source.base.label}. "
            "Name the model that it was trained on with base_repo, or merge it with merge_and_unload()"
        )

    def _refusal(self, text: str) -> RefusedError:
        return RefusedError(f"{self._source.adapter.label}: the adapter {text}.")
