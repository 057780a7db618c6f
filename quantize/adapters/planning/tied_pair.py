"""PEFT's rules for a base model whose head is tied to its embeddings."""

from dataclasses import replace

from quantize.adapters.changes import TensorChanges
from quantize.adapters.config import AdapterConfig
from quantize.adapters.contents import AdapterTensors
from quantize.adapters.planning.base_modules import BaseModules
from quantize.adapters.planning.targets import Targets
from quantize.formats.tensor_reader import same_values
from quantize.formats.tensors import Tensor


class TiedPair:
    """The embeddings and the head. The constructor adds the head to `base.tensors` if the base stores none."""

    def __init__(self, settings: AdapterConfig, contents: AdapterTensors, base: BaseModules, targets: Targets) -> None:
        self._settings, self._base = settings, base
        self.names = base.embedding, base.head or ""
        self.is_stored_once = base.head is not None and base.head not in base.tensors
        if base.head:
            base.tensors.setdefault(base.head, base.tensors[base.embedding])
        # Only the first block is compared, as in preflight, so that the build finds the same merge version.
        self.looks_shared = base.ties_head and self._are_equal(base.tensors, compare_in_full=False)
        # ensure_weight_tying gives the two either one trained copy or one LoRA.
        is_ensured = base.ties_head and settings.flag("ensure_weight_tying")
        saved = {name.rpartition(".")[2] for name in targets.saved}
        self.shares_copy = is_ensured and bool(saved & {"embed_tokens", "lm_head"})
        self.shares_lora = is_ensured and not self.shares_copy and self._is_targeted(contents, targets)

    def require_equal(self, copies: dict[str, Tensor], compare_in_full: bool) -> None:
        if all(name in copies for name in self.names) and not self._are_equal(copies, compare_in_full):
            raise self._settings.weights_error(
                f"holds different values for {' and '.join(self.names)}, but its base ties them, so PEFT would load "
                "one over the other. List both in modules_to_save, without ensure_weight_tying"
            )

    def share_changes(self, changes: TensorChanges, saved: dict[str, Tensor]) -> None:
        """Applies to both tensors what PEFT does to one. A LoRA is shared only under ensure_weight_tying."""
        if not self._base.ties_head:
            return
        embedding, head = self.names
        if self.is_stored_once and embedding not in saved and (reduction := changes[head].reduction):
            changes[embedding] = replace(changes[embedding], reduction=reduction)
        if not self.shares_lora or self._settings.flag("use_dora"):
            return
        on_embedding, on_head = changes[embedding].delta, changes[head].delta
        # In 16 bits, PEFT's two copies of the matrices drift apart in training, and each then keeps its own.
        if on_embedding and on_head and not (on_head.a and self._are_transposes(on_embedding.b, on_head.a)):
            return
        if shared := on_head or on_embedding:
            for name in self.names:
                scale = (changes[name].delta or shared).scale
                changes[name] = replace(changes[name], delta=replace(shared, scale=scale))

    def _is_targeted(self, contents: AdapterTensors, targets: Targets) -> bool:
        # PEFT saves such a config with the embeddings alone as the target, under whatever name they have.
        modules = {self._base.slot_name(f"{layer.module}.weight"): layer.module for layer in contents.layers}
        has_both = all(name in modules for name in self.names)
        return targets.names_an_embedding or (has_both and targets.has_module(modules[self.names[0]]))

    def _are_equal(self, tensors: dict[str, Tensor], compare_in_full: bool) -> bool:
        return same_values(self._base.source, tensors[self.names[0]], tensors[self.names[1]], compare_in_full)

    def _are_transposes(self, first: Tensor, second: Tensor) -> bool:
        rows, columns = second.shape
        flipped = replace(second, shape=(columns, rows), strides=(second.strides or (columns, 1))[::-1])
        return same_values(self._base.source, first, flipped, compare_in_full=True)
