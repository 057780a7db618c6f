"""The blocks of a changed tensor: read, merged while they are in cache, and handed on as if they had been stored so."""

import threading
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Protocol

import numpy as np

from quantize.adapters.changes import Change, Product
from quantize.adapters.decomposition import removed_part
from quantize.codes import DTYPES, F32, TILE
from quantize.portable import Floats, as_floats, as_stored
from quantize.reading import BLOCK, TensorReader
from quantize.tensors import DTYPE_BYTES, Tensor

# Enough for the matrices that all of a layer's experts share.
_KEPT_MATRICES = 4
# A decomposition holds a whole weight, so the build's threads take turns.
_DECOMPOSING = threading.Lock()

# Two matrices, laid out for `add_product`.
Factors = tuple[Floats, Floats]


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
        """Yield whole rows, in the type of `tensor`."""
        self._name = name
        dtype, columns = DTYPES[tensor.dtype], _columns(tensor)
        if change.start.dtype == tensor.dtype and not (change.reduction or change.tokens or change.magnitude):
            add = self._adder(tensor, change.product)
            for rows, block in self._start(tensor, change.start):
                add(block, dtype, rows)
                yield block
            return
        merged = partial(self._merged, tensor, change, self._removed(change))
        lengths = self._read(change.magnitude).reshape(-1, 1) if change.magnitude else None
        column_factors: Floats | None = None
        if lengths is not None and change.product and change.product.transposed:
            # A column's norm needs every row, so the tensor is read twice.
            squares = np.zeros(columns)
            for _, values in merged():
                squares += np.square(values, dtype=np.float64).sum(axis=0)
            with np.errstate(all="ignore"):
                column_factors = (lengths.T / np.sqrt(squares)).astype(np.float32)
        for rows, values in merged():
            with np.errstate(all="ignore"):
                if column_factors is not None:
                    values *= column_factors
                elif lengths is not None:
                    norms = np.sqrt(np.square(values, dtype=np.float64).sum(axis=1, keepdims=True))
                    values *= lengths[rows] / norms.astype(np.float32)
            yield as_stored(values, dtype)

    def _start(self, tensor: Tensor, start: Tensor) -> Iterator[tuple[slice, memoryview]]:
        """Yield the blocks of `start` with their rows, then zeros for the rows of `tensor` that it lacks."""
        row_bytes, row, total = _columns(tensor) * DTYPE_BYTES[start.dtype], 0, tensor.elements // _columns(tensor)
        for block in self._reader.blocks(start, row_bytes):
            if not self._arithmetic.all_finite(block, DTYPES[start.dtype]):
                raise self._not_finite(self._name, start)
            yield slice(row, row := row + len(block) // row_bytes), block
        while count := min(total - row, max(1, BLOCK // row_bytes)):
            yield slice(row, row := row + count), memoryview(bytearray(count * row_bytes))

    def _merged(self, tensor: Tensor, change: Change, removed: Factors | None) -> Iterator[tuple[slice, Floats]]:
        """Yield the rows in float32, with every step applied but DoRA's."""
        columns, add = _columns(tensor), self._adder(tensor, change.product)
        # Of an index that is listed twice, the last row counts.
        places = {index: place for place, index in enumerate(change.tokens.indices)} if change.tokens else {}
        token_rows = self._read(change.tokens.values) if change.tokens else None
        for rows, block in self._start(tensor, change.start):
            values = as_floats(block, DTYPES[change.start.dtype]).reshape(-1, columns)
            if removed:
                self._arithmetic.add_product(values.data.cast("B"), F32, columns, removed[0][rows], removed[1])
            if token_rows is not None:
                for index in places.keys() & range(rows.start, rows.stop):
                    values[index - rows.start] = token_rows[places[index]]
            add(values.data.cast("B"), F32, rows)
            yield rows, values

    def _removed(self, change: Change) -> Factors | None:
        if not change.reduction:
            return None
        with _DECOMPOSING:
            weight = np.empty(change.start.shape, np.float32)
            for rows, block in self._start(change.start, change.start):
                weight[rows] = as_floats(block, DTYPES[change.start.dtype]).reshape(-1, weight.shape[1])
            return _laid_out(*removed_part(weight, change.reduction))

    def _adder(self, tensor: Tensor, product: Product | None) -> Callable[[memoryview, int, slice], None]:
        """Return a function that adds the product to a block. In a 3-D tensor, a block may span several experts."""
        columns = _columns(tensor)
        height = tensor.shape[1] if product and len(tensor.shape) == 3 else tensor.elements // columns

        @lru_cache(1)
        def factors(expert: int) -> Factors:
            if product is None:
                return _laid_out(np.empty((height, 0), np.float32), np.empty((0, columns), np.float32))
            return _laid_out(*self._pair(product, expert))

        def add(block: memoryview, dtype: int, rows: slice) -> None:
            row_bytes = len(block) // (rows.stop - rows.start)
            for expert in range(rows.start // height, (rows.stop - 1) // height + 1):
                first, last = max(rows.start, expert * height), min(rows.stop, (expert + 1) * height)
                part = block[(first - rows.start) * row_bytes : (last - rows.start) * row_bytes]
                left, right = factors(expert)
                self._arithmetic.add_product(part, dtype, columns, left[first % height :][: last - first], right)

        return add

    def _pair(self, product: Product, expert: int) -> tuple[Floats, Floats]:
        if product.a is None:
            return self._read(product.b).reshape(-1, 1) * np.float32(product.scale), np.ones((1, 1), np.float32)
        window, rank = product.window, product.rank
        expert = window.expert if window and window.expert is not None else expert
        a = _block_diagonal(self._matrix(product.a), product.blocks[0])[expert * rank :][:rank]
        b = _block_diagonal(self._matrix(product.b), product.blocks[1])
        b = b[:, expert * rank :][:, :rank] if product.grouped else b[:, expert :: product.experts]
        if product.diagonal:
            b = b * self._read(product.diagonal).ravel()
        left, right = (a.T, b.T) if product.transposed else (b, a)
        if window:
            left, right = left[_as_slice(window.rows)], right[:, _as_slice(window.columns)]
        return left * np.float32(product.scale), right

    def _read(self, tensor: Tensor) -> Floats:
        self._aside.expect([tensor])
        data = memoryview(b"".join(bytes(block) for block in self._aside.blocks(tensor)))
        if not self._arithmetic.all_finite(data, DTYPES[tensor.dtype]):
            raise self._not_finite(f"the adapter of {self._name}", tensor)
        return as_floats(data, DTYPES[tensor.dtype]).reshape(tensor.shape)


def _columns(tensor: Tensor) -> int:
    return tensor.shape[-1] if len(tensor.shape) > 1 else 1


def _as_slice(numbers: range) -> slice:
    return slice(numbers.start, numbers.stop, numbers.step)


def _laid_out(left: Floats, right: Floats) -> Factors:
    padded = np.pad(right, ((0, 0), (0, -right.shape[1] % TILE)))
    tiles = padded.reshape(len(right), padded.shape[1] // TILE, TILE).transpose(1, 0, 2)
    return np.ascontiguousarray(left), np.ascontiguousarray(tiles)


def _block_diagonal(stacked: Floats, count: int) -> Floats:
    """Return the matrix whose diagonal blocks are stacked in `stacked`."""
    if count == 1:
        return stacked
    whole = np.zeros((count, len(stacked) // count, count, stacked.shape[1]), np.float32)
    for number, block in enumerate(np.split(stacked, count)):
        whole[number, :, number] = block
    return whole.reshape(len(stacked), -1)
