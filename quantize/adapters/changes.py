"""The steps that an adapter applies to one tensor of its base model."""

from dataclasses import dataclass
from typing import Literal

from quantize.formats.tensors import Tensor


@dataclass(frozen=True)
class DeltaWindow:
    """The slice of a LoRA delta that goes to one stored tensor, if a parameter is stored as several tensors."""

    rows: range
    columns: range
    # None for a 3-D tensor, which takes this slice of each expert's delta.
    expert: int | None = 0


@dataclass(frozen=True)
class LoraDelta:
    """The matrix `scale * b @ a`, or its transpose. `b` is lora_B [rows, rank] and `a` is lora_A [rank, columns]."""

    # None if the delta is a bias, which is then `b` alone.
    a: Tensor | None
    b: Tensor
    scale: float
    transposed: bool = False
    window: DeltaWindow | None = None
    # `a` holds the matrices of this many experts one after another, and `b` holds them with their columns interleaved.
    experts: int = 1
    # Older releases of Unsloth put each expert's columns of `b` side by side instead.
    grouped: bool = False
    # KaSA's factor for each rank.
    diagonal: Tensor | None = None
    # BD-LoRA stores only the diagonal blocks of `a` or of `b`. These are the numbers of blocks in each.
    blocks: tuple[int, int] = (1, 1)

    @property
    def rank(self) -> int:
        return self.a.shape[0] // self.experts if self.a else 1


@dataclass(frozen=True)
class Reduction:
    """The low-rank part of a base weight that PEFT subtracts whenever it loads the adapter."""

    method: Literal["pissa", "olora", "kasa"]
    rank: int
    scale: float
    transposed: bool


@dataclass(frozen=True)
class TokenRows:
    """The rows of PEFT's trainable tokens, which replace the rows at `indices`."""

    indices: tuple[int, ...]
    values: Tensor


@dataclass(frozen=True)
class TensorChange:
    """The recipe for one merged tensor. The steps are applied in the order of the fields."""

    # The values before any step: the base's tensor, or the adapter's copy in any dtype. Missing rows are zeros.
    initial: Tensor
    reduction: Reduction | None = None
    tokens: TokenRows | None = None
    delta: LoraDelta | None = None
    # DoRA's magnitude for each row, or for each column if the delta is transposed.
    magnitude: Tensor | None = None


class TensorChanges(dict[str, TensorChange]):
    """The changes by tensor name. Looking up an unchanged tensor gives a change with no steps."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    def __missing__(self, name: str) -> TensorChange:
        return TensorChange(self._tensors[name])
