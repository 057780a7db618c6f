"""The blocks of a changed tensor: read, merged while they are in cache, and handed on as if they had been stored so."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Protocol

import numpy as np

from quantize.adapters.changes import Change, Product
from quantize.codes import DTYPES, F32, TILE
from quantize.portable import Floats, as_floats, as_stored
from quantize.reading import TensorReader
from quantize.tensors import DTYPE_BYTES, Tensor

# Enough for the matrices that all of a layer's experts share.
_KEPT_MATRICES = 4


class Arithmetic(Protocol):
    """As `quantize.portable` documents it."""

    def all_finite(self, source: memoryview, dtype: int, /) -> bool: ...

    def add_product(self, block: memoryview, dtype: int, columns: int, left: Floats, right: Floats, /) -> None: ...


class Merger:
    """For one thread. `reader` reads what is changed, and `aside` the adapter's matrices."""

    def __init__(
        self,
        reader: TensorReader,
        aside: TensorReader,
        arithmetic: Arithmetic,
        not_finite: Callable[[str, Tensor], Exception],
    ) -> None:
        self._reader, self._aside, self._arithmetic, self._not_finite = reader, aside, arithmetic, not_finite
        self._name = ""
        self._matrix = lru_cache(_KEPT_MATRICES)(self._read)

    def blocks(self, name: str, tensor: Tensor, change: Change) -> Iterator[memoryview]:
        """Whole rows, in the type of `tensor`."""
        self._name = name
        columns = tensor.shape[-1] if len(tensor.shape) > 1 else 1
        stored, wanted = DTYPES[change.start.dtype], DTYPES[tensor.dtype]
        row_bytes, row = columns * DTYPE_BYTES[change.start.dtype], 0
        left, right = self._factors(change.products, tensor.elements // columns, columns)
        lengths = self._read(change.magnitude).reshape(-1, 1) if change.magnitude else None
        for block in self._reader.blocks(change.start, row_bytes):
            if not self._arithmetic.all_finite(block, stored):
                raise self._not_finite(name, change.start)
            rows = slice(row, row := row + len(block) // row_bytes)
            if stored == wanted and lengths is None:
                self._arithmetic.add_product(block, stored, columns, left[rows], right)
                yield block
                continue
            values = as_floats(block, stored).reshape(-1, columns)
            self._arithmetic.add_product(values.data.cast("B"), F32, columns, left[rows], right)
            if lengths is not None:
                norms = np.sqrt(np.square(values, dtype=np.float64).sum(axis=1, keepdims=True)).astype(np.float32)
                with np.errstate(all="ignore"):
                    values *= lengths[rows] / norms
            yield as_stored(values, wanted)

    def _factors(self, products: tuple[Product, ...], rows: int, columns: int) -> tuple[Floats, Floats]:
        """Two matrices whose product is the sum of all, laid out for `add_product`."""
        pairs = [self._pair(product, rows) for product in products]
        left = np.concatenate([np.empty((rows, 0), np.float32), *(pair[0] for pair in pairs)], axis=1)
        right = np.concatenate([np.empty((0, columns), np.float32), *(pair[1] for pair in pairs)])
        padded = np.pad(right, ((0, 0), (0, -columns % TILE)))
        tiles = padded.reshape(len(right), padded.shape[1] // TILE, TILE).transpose(1, 0, 2)
        return np.ascontiguousarray(left), np.ascontiguousarray(tiles)

    def _pair(self, product: Product, rows: int) -> tuple[Floats, Floats]:
        a, b = self._matrix(product.a), self._matrix(product.b)
        if product.expert:
            number, experts, first = product.expert
            a, b = a.reshape(experts, -1, a.shape[1])[number], b[first : first + rows, number::experts]
        left, right = (a.T, b.T) if product.transposed else (b, a)
        return left * np.float32(product.scale), right

    def _read(self, tensor: Tensor) -> Floats:
        self._aside.expect([tensor])
        data = memoryview(b"".join(bytes(block) for block in self._aside.blocks(tensor)))
        if not self._arithmetic.all_finite(data, DTYPES[tensor.dtype]):
            raise self._not_finite(f"the adapter of {self._name}", tensor)
        return as_floats(data, DTYPES[tensor.dtype]).reshape(tensor.shape)
