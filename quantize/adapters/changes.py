"""What an adapter does to one tensor of its base."""

from dataclasses import dataclass
from typing import Literal

from quantize.tensors import Tensor


@dataclass(frozen=True)
class Window:
    """The part of a product that goes to one tensor, where a parameter of the running model is stored as several."""

    rows: range
    columns: range
    # None for a 3-D tensor, which takes this part of each expert's product.
    expert: int | None = 0


@dataclass(frozen=True)
class Product:
    """`scale` times `b` [rows, rank] times `a` [rank, columns], or the transpose of that."""

    # None where `b` is a bias.
    a: Tensor | None
    b: Tensor
    scale: float
    transposed: bool = False
    window: Window | None = None
    # `a` holds the matrices of this many experts one after another, and `b` holds them with their columns interleaved.
    experts: int = 1
    # Older releases of Unsloth put each expert's columns of `b` side by side instead.
    grouped: bool = False
    # KaSA's factor for each rank.
    diagonal: Tensor | None = None
    # BD-LoRA stores only the diagonal blocks of `a` or of `b`. These are their numbers.
    blocks: tuple[int, int] = (1, 1)

    @property
    def rank(self) -> int:
        return self.a.shape[0] // self.experts if self.a else 1


@dataclass(frozen=True)
class Reduction:
    """The part of a base weight that PEFT removes whenever it loads the adapter."""

    method: Literal["pissa", "olora", "kasa"]
    rank: int
    scale: float
    transposed: bool


@dataclass(frozen=True)
class TokenRows:
    """Trainable tokens: rows that take the place of those at `indices`."""

    indices: tuple[int, ...]
    values: Tensor


@dataclass(frozen=True)
class Change:
    """The steps are applied in the order of the fields."""

    # The adapter's own copy may have another type than the model. Any rows that it lacks start as zeros.
    start: Tensor
    reduction: Reduction | None = None
    tokens: TokenRows | None = None
    product: Product | None = None
    # DoRA's length for each row, or for each column if the product is transposed.
    magnitude: Tensor | None = None
