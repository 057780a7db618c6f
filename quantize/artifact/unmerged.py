"""An adapter in the form that an engine applies: a plain PEFT LoRA of one rank, with its scale folded in."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from quantize.adapters.changes import LoraDelta
from quantize.adapters.config import AdapterConfig
from quantize.adapters.merger import Merger
from quantize.adapters.source import AdapterSource
from quantize.architectures.families import DECODERS, UNMERGED_LORA
from quantize.checkpoint import Checkpoint
from quantize.formats.safetensors_header import write_header
from quantize.formats.small_files import dump_json
from quantize.formats.tensor_reader import TensorReader
from quantize.formats.tensors import DTYPE_BYTES, Shape, Tensor, brief
from quantize.kernels import DTYPES
from quantize.kernels.numpy_kernels import to_bytes, to_floats
from submission.errors import RefusedError
from submission.sources import is_adapter


@dataclass(frozen=True)
class UnmergedAdapter:
    # The base's weight and the delta that is added to it, by module.
    layers: dict[str, tuple[Tensor, LoraDelta]]
    dtype: str

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "UnmergedAdapter":
        """Takes a checkpoint that has no `merge_reason`."""
        changes = sorted(checkpoint.changes.items())
        return cls(
            {name.removesuffix(".weight"): (c.initial, c.delta) for name, c in changes if c.delta}, checkpoint.dtype
        )

    @property
    def rank(self) -> int:
        return max(delta.rank for _, delta in self.layers.values())

    @property
    def source_bytes(self) -> int:
        return sum(each.size for _, delta in self.layers.values() for each in (delta.a, delta.b) if each)

    @property
    def size(self) -> int:
        """The size of the safetensors file."""
        values = self.rank * sum(sum(weight.shape) for weight, _ in self.layers.values())
        return len(self._header()) + values * DTYPE_BYTES[self.dtype]

    def blocks(self, source: AdapterSource) -> Iterator[bytes | memoryview]:
        """Yields the safetensors file. It reads none of the base's weights."""
        yield self._header()
        rank, dtype = self.rank, DTYPES[self.dtype]
        with TensorReader(source) as reader:
            merger = Merger(reader, reader)
            for module, (_, delta) in self.layers.items():
                b, a = merger.factors(f"{module}.weight", delta)
                for matrix in (np.pad(a, ((0, rank - len(a)), (0, 0))), np.pad(b, ((0, 0), (0, rank - len(a))))):
                    block = to_bytes(np.ascontiguousarray(matrix), dtype)
                    if not np.isfinite(to_floats(block, dtype)).all():
                        raise RefusedError(f"{source.label}: the adapter of {module} overflows the base's dtype.")
                    yield block

    def _header(self) -> bytes:
        rank = self.rank
        tensors: list[tuple[str, str, Shape]] = []
        for module, (weight, _) in self.layers.items():
            rows, columns = weight.shape
            tensors.append((f"base_model.model.{module}.lora_A.weight", self.dtype, (rank, columns)))
            tensors.append((f"base_model.model.{module}.lora_B.weight", self.dtype, (rows, rank)))
        return write_header(tensors)


def peft_config(rank: int, modules: Iterable[str]) -> bytes:
    """Returns the adapter_config.json of an unmerged adapter."""
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank, "bias": "none"}
    return dump_json(settings | {"target_modules": sorted(modules)})


def merge_reason(source: AdapterSource, checkpoint: Checkpoint) -> str:
    """Returns why the adapter must be merged into its base, or "" if it need not."""
    model_type = checkpoint.config.model_type
    if model_type not in UNMERGED_LORA:
        families = ", ".join(DECODERS[family].stem for family in UNMERGED_LORA)
        return f"its base is a {brief(model_type)}, and engines apply adapters only to {families}"
    if is_adapter(source.base.files):
        return "its base's weights lie beside an adapter"
    if AdapterConfig.read(source.adapter).flag("layer_replication"):
        return "it adds layers to its base (layer_replication)"
    for name, tensor in checkpoint.tensors.items():
        if tensor.file in source.adapter_files:
            return f"it brings its own {brief(name)}"
    for name, change in checkpoint.changes.items():
        delta = change.delta
        if change.magnitude:
            return "it is a DoRA"
        if change.reduction:
            return f"it changes its base's weights too ({change.reduction.method})"
        if name not in checkpoint.linear or change.initial != checkpoint.tensors[name] or change.tokens or not delta:
            return f"it changes {brief(name)} by more than the LoRA of a linear layer"
        if delta.window or delta.transposed:
            return f"its matrices for {brief(name)} do not have the layout of that weight"
    return ""
