"""Computes merged tensors block by block, while each block is in the CPU cache."""

import threading
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np

from quantize.adapters.changes import LoraDelta, TensorChange
from quantize.adapters.decomposition import base_weight_delta
from quantize.formats.tensor_reader import BLOCK, TensorReader
from quantize.formats.tensors import DTYPE_BYTES, Tensor
from quantize.kernels import DTYPES, F32, TILE, load_kernels
from quantize.kernels.numpy_kernels import Floats, to_bytes, to_floats

# The cache holds the matrices that all of a layer's experts share.
_CACHED_MATRICES = 4
# A decomposition holds a whole weight, so the build's threads take turns.
_DECOMPOSITION_LOCK = threading.Lock()

Factors = tuple[Floats, Floats]


class Merger:
    """A merger for one thread. `reader` reads the initial tensors, and `adapter_reader` the LoRA matrices."""

    def __init__(self, reader: TensorReader, adapter_reader: TensorReader) -> None:
        self._reader, self._adapter_reader = reader, adapter_reader
        self._kernels = load_kernels()
        self._name = ""
        self._read_cached = lru_cache(_CACHED_MATRICES)(self._read)

    def blocks(self, name: str, tensor: Tensor, change: TensorChange) -> Iterator[memoryview]:
        """Yields the merged tensor in blocks of whole rows, in the dtype of `tensor`."""
        self._name = name
        dtype, columns = DTYPES[tensor.dtype], _columns(tensor)
        if change.initial.dtype == tensor.dtype and not (change.reduction or change.tokens or change.magnitude):
            add = self._adder(tensor, change.delta)
            for rows, block in self._initial_blocks(tensor, change.initial):
                add(block, dtype, rows)
                yield block
            return
        read_rows = partial(self._rows, tensor, change, self._reduction_factors(change))
        magnitudes = self._read(change.magnitude).reshape(-1, 1) if change.magnitude else None
        column_factors: Floats | None = None
        if magnitudes is not None and change.delta and change.delta.transposed:
            # A column's norm needs every row, so the tensor is read twice.
            squares = np.zeros(columns)
            for _, values in read_rows():
                squares += np.square(values, dtype=np.float64).sum(axis=0)
            with np.errstate(all="ignore"):
                column_factors = (magnitudes.T / np.sqrt(squares)).astype(np.float32)
        for rows, values in read_rows():
            with np.errstate(all="ignore"):
                if column_factors is not None:
                    values *= column_factors
                elif magnitudes is not None:
                    norms = np.sqrt(np.square(values, dtype=np.float64).sum(axis=1, keepdims=True))
                    values *= magnitudes[rows] / norms.astype(np.float32)
            yield to_bytes(values, dtype)

    def factors(self, name: str, delta: LoraDelta) -> Factors:
        """Returns two matrices whose product is the scaled delta of the 2-D tensor `name`."""
        self._name = name
        return self._factors(delta, 0)

    def _initial_blocks(self, tensor: Tensor, initial: Tensor) -> Iterator[tuple[slice, memoryview]]:
        """Yields the blocks of `initial` with their rows, then zeros for the rows of `tensor` that it lacks."""
        row_bytes, row, total = _columns(tensor) * DTYPE_BYTES[initial.dtype], 0, tensor.elements // _columns(tensor)
        for block in self._reader.blocks(initial, row_bytes):
            if not self._kernels.all_finite(block, DTYPES[initial.dtype]):
                raise self._reader.non_finite_error(self._name, initial)
            yield slice(row, row := row + len(block) // row_bytes), block
        while count := min(total - row, max(1, BLOCK // row_bytes)):
            yield slice(row, row := row + count), memoryview(bytearray(count * row_bytes))

    def _rows(self, tensor: Tensor, change: TensorChange, removed: Factors | None) -> Iterator[tuple[slice, Floats]]:
        """Yields the rows in float32, with every step applied but DoRA's."""
        columns, add = _columns(tensor), self._adder(tensor, change.delta)
        # If an index is listed twice, the last row wins.
        positions = {index: position for position, index in enumerate(change.tokens.indices)} if change.tokens else {}
        token_rows = self._read(change.tokens.values) if change.tokens else None
        for rows, block in self._initial_blocks(tensor, change.initial):
            values = to_floats(block, DTYPES[change.initial.dtype]).reshape(-1, columns)
            if removed:
                self._kernels.add_product(values.data.cast("B"), F32, columns, removed[0][rows], removed[1])
            if token_rows is not None:
                for index in positions.keys() & range(rows.start, rows.stop):
                    values[index - rows.start] = token_rows[positions[index]]
            add(values.data.cast("B"), F32, rows)
            yield rows, values

    def _reduction_factors(self, change: TensorChange) -> Factors | None:
        if not change.reduction:
            return None
        with _DECOMPOSITION_LOCK:
            weight = np.empty(change.initial.shape, np.float32)
            for rows, block in self._initial_blocks(change.initial, change.initial):
                weight[rows] = to_floats(block, DTYPES[change.initial.dtype]).reshape(-1, weight.shape[1])
            return _tile(*base_weight_delta(weight, change.reduction))

    def _adder(self, tensor: Tensor, delta: LoraDelta | None) -> Callable[[memoryview, int, slice], None]:
        """Returns a function that adds the delta to a block. In a 3-D tensor, a block may span several experts."""
        columns = _columns(tensor)
        height = tensor.shape[1] if delta and len(tensor.shape) == 3 else tensor.elements // columns

        @lru_cache(1)
        def factors(expert: int) -> Factors:
            if delta is None:
                return _tile(np.empty((height, 0), np.float32), np.empty((0, columns), np.float32))
            return _tile(*self._factors(delta, expert))

        def add(block: memoryview, dtype: int, rows: slice) -> None:
            row_bytes = len(block) // (rows.stop - rows.start)
            for expert in range(rows.start // height, (rows.stop - 1) // height + 1):
                first, last = max(rows.start, expert * height), min(rows.stop, (expert + 1) * height)
                part = block[(first - rows.start) * row_bytes : (last - rows.start) * row_bytes]
                left, right = factors(expert)
                self._kernels.add_product(part, dtype, columns, left[first % height :][: last - first], right)

        return add

    def _factors(self, delta: LoraDelta, expert: int) -> tuple[Floats, Floats]:
        """Returns two matrices whose product is one expert's scaled delta, cut to the stored tensor's window."""
        if delta.a is None:
            return self._read(delta.b).reshape(-1, 1) * np.float32(delta.scale), np.ones((1, 1), np.float32)
        window, rank = delta.window, delta.rank
        expert = window.expert if window and window.expert is not None else expert
        a = _block_diagonal(self._read_cached(delta.a), delta.blocks[0])[expert * rank :][:rank]
        b = _block_diagonal(self._read_cached(delta.b), delta.blocks[1])
        b = b[:, expert * rank :][:, :rank] if delta.grouped else b[:, expert :: delta.experts]
        if delta.diagonal:
            b = b * self._read(delta.diagonal).ravel()
        left, right = (a.T, b.T) if delta.transposed else (b, a)
        if window:
            left, right = left[_as_slice(window.rows)], right[:, _as_slice(window.columns)]
        return left * np.float32(delta.scale), right

    def _read(self, tensor: Tensor) -> Floats:
        self._adapter_reader.expect([tensor])
        data = memoryview(b"".join(bytes(block) for block in self._adapter_reader.blocks(tensor)))
        if not self._kernels.all_finite(data, DTYPES[tensor.dtype]):
            raise self._reader.non_finite_error(f"the adapter of {self._name}", tensor)
        return to_floats(data, DTYPES[tensor.dtype]).reshape(tensor.shape)


def _columns(tensor: Tensor) -> int:
    return tensor.shape[-1] if len(tensor.shape) > 1 else 1


def _as_slice(numbers: range) -> slice:
    return slice(numbers.start, numbers.stop, numbers.step)


def _tile(left: Floats, right: Floats) -> Factors:
    """Lays two matrices out for `add_product`."""
    padded = np.pad(right, ((0, 0), (0, -right.shape[1] % TILE)))
    tiles = padded.reshape(len(right), padded.shape[1] // TILE, TILE).transpose(1, 0, 2)
    return np.ascontiguousarray(left), np.ascontiguousarray(tiles)


def _block_diagonal(stacked: Floats, count: int) -> Floats:
    """Returns the matrix whose diagonal blocks are stacked in `stacked`."""
    if count == 1:
        return stacked
    whole = np.zeros((count, len(stacked) // count, count, stacked.shape[1]), np.float32)
    for number, block in enumerate(np.split(stacked, count)):
        whole[number, :, number] = block
    return whole.reshape(len(stacked), -1)
