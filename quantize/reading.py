"""The bytes of stored tensors, a block at a time, whatever kind of file holds them."""

from collections.abc import Iterator, Sequence
from typing import Self

from quantize.tensors import DTYPE_BYTES, MalformedError, Tensor
from storage.source import Reader, Source
from submission.errors import RefusedError

# A block and what is made from it stay in a core's own cache.
BLOCK = 2**18

# More than any zip entry's header, as torch writes them.
_ZIP_SLACK = 1024
_NEAR = 2**20


class TensorReader:
    """For one thread. Each block is valid until the next is asked for."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._open: tuple[str, Reader] | None = None
        self._buffer = memoryview(bytearray(BLOCK))
        self._run_ends: dict[Tensor, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._open:
            self._open[1].close()

    def expect(self, tensors: Sequence[Tensor]) -> None:
        """Says what will be read, in order, so that one request can serve each run of neighbours."""
        self._run_ends = {}
        following: Tensor | None = None
        for tensor in reversed(tensors):
            end = tensor.position[1] + tensor.span
            if following and following.file == tensor.file and 0 <= following.position[1] - end <= _NEAR:
                self._run_ends[tensor] = self._run_ends[following]
            else:
                self._run_ends[tensor] = end + (0 if tensor.zip_entry is None else _ZIP_SLACK)
            following = tensor

    def blocks(self, tensor: Tensor, unit: int = 4) -> Iterator[memoryview]:
        """The elements in row order. Each block but the last is a whole number of `unit` bytes."""
        step = max(1, BLOCK // unit) * unit
        if tensor.strides is not None:
            whole = self._in_row_order(tensor)
            yield from (whole[start : start + step] for start in range(0, tensor.size, step))
            return
        if step > len(self._buffer):
            self._buffer = memoryview(bytearray(step))
        reader, offset = self._locate(tensor)
        for start in range(0, tensor.size, step):
            block = self._buffer[: min(step, tensor.size - start)]
            reader.read_into(offset + start, block)
            yield block

    def _locate(self, tensor: Tensor) -> tuple[Reader, int]:
        if self._open is None or self._open[0] != tensor.file:
            self.__exit__()
            self._open = tensor.file, self._source.open(tensor.file)
        reader = self._open[1]
        reader.expect(self._run_ends.get(tensor, 0))
        if tensor.zip_entry is None:
            return reader, tensor.offset
        from quantize.pickles import ZIP_HEADER, zip_data_start

        reader.read_into(tensor.zip_entry, header := memoryview(bytearray(ZIP_HEADER)))
        try:
            offset = zip_data_start(tensor.zip_entry, bytes(header)) + tensor.offset
            if offset + tensor.span > self._source.files[tensor.file]:
                raise MalformedError("is truncated")
        except MalformedError as error:
            raise RefusedError(f"{self._source.label}: {tensor.file} {error}. Upload it again.") from None
        return reader, offset

    def _in_row_order(self, tensor: Tensor) -> memoryview:
        """A transposed or sliced tensor is the one kind that is held whole."""
        import numpy as np

        reader, offset = self._locate(tensor)
        reader.read_into(offset, stored := memoryview(bytearray(tensor.span)))
        width = DTYPE_BYTES[tensor.dtype]
        strides = [stride * width for stride in tensor.strides or ()]
        view = np.ndarray(tensor.shape, f"u{width}", stored, strides=strides)
        return np.ascontiguousarray(view).data.cast("B")


def same_values(source: Source, first: Tensor, second: Tensor, thorough: bool) -> bool:
    """Whether two tensors hold the same bytes. Unless `thorough`, the first block decides."""
    if first == second or (first.dtype, first.shape) != (second.dtype, second.shape):
        return first == second
    with TensorReader(source) as one, TensorReader(source) as other:
        if thorough:
            one.expect([first])
            other.expect([second])
        for ours, theirs in zip(one.blocks(first), other.blocks(second), strict=True):
            if ours.tobytes() != theirs.tobytes():
                return False
            if not thorough:
                break
    return True
