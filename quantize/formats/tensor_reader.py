"""Reads stored tensors one block at a time, from safetensors and .bin files alike."""

from collections.abc import Iterator, Sequence
from typing import Self

from quantize.formats.tensors import DTYPE_BYTES, MalformedFileError, Tensor, brief
from quantize.formats.torch_pickle import ZIP_HEADER, zip_data_start
from storage.source import Reader, Source
from submission.errors import RefusedError

# The bytes per block. A block and its quantized form fit in one core's cache.
BLOCK = 2**18

# An upper bound on the size of a zip entry's header in a .bin file.
_ZIP_SLACK = 1024
# Tensors that are at most this many bytes apart are fetched in one request.
_MAX_GAP = 2**20


class TensorReader:
    """A reader for one thread. Each block is valid until the next is requested."""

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
        """Announces the tensors that will be read, in order, so that one request can fetch neighbouring ones."""
        self._run_ends = {}
        following: Tensor | None = None
        for tensor in reversed(tensors):
            end = tensor.position[1] + tensor.span
            if following and following.file == tensor.file and 0 <= following.position[1] - end <= _MAX_GAP:
                self._run_ends[tensor] = self._run_ends[following]
            else:
                self._run_ends[tensor] = end + (0 if tensor.zip_entry is None else _ZIP_SLACK)
            following = tensor

    def blocks(self, tensor: Tensor, unit: int = 4) -> Iterator[memoryview]:
        """Yields the elements in row-major order. Each block but the last is a multiple of `unit` bytes."""
        step = max(1, BLOCK // unit) * unit
        if tensor.strides is not None:
            whole = self._read_strided(tensor)
            yield from (whole[start : start + step] for start in range(0, tensor.size, step))
            return
        if step > len(self._buffer):
            self._buffer = memoryview(bytearray(step))
        reader, offset = self._locate(tensor)
        for start in range(0, tensor.size, step):
            block = self._buffer[: min(step, tensor.size - start)]
            reader.read_into(offset + start, block)
            yield block

    def non_finite_error(self, name: str, tensor: Tensor) -> RefusedError:
        return RefusedError(
            f"{self._source.label}: {brief(name)} in {brief(tensor.file)} holds NaN or infinity, so the model's "
            "replies would be noise. Redo the merge or training that made it (bf16 overflows less than fp16)."
        )

    def _locate(self, tensor: Tensor) -> tuple[Reader, int]:
        if self._open is None or self._open[0] != tensor.file:
            self.__exit__()
            self._open = tensor.file, self._source.open(tensor.file)
        reader = self._open[1]
        reader.expect(self._run_ends.get(tensor, 0))
        if tensor.zip_entry is None:
            return reader, tensor.offset
        reader.read_into(tensor.zip_entry, header := memoryview(bytearray(ZIP_HEADER)))
        try:
            offset = zip_data_start(tensor.zip_entry, bytes(header)) + tensor.offset
            if offset + tensor.span > self._source.files[tensor.file]:
                raise MalformedFileError("is truncated")
        except MalformedFileError as error:
            raise RefusedError(f"{self._source.label}: {tensor.file} {error}. Upload it again.") from None
        return reader, offset

    def _read_strided(self, tensor: Tensor) -> memoryview:
        """Returns a contiguous copy of a transposed or sliced tensor, the only kind that is held in memory whole."""
        import numpy as np

        reader, offset = self._locate(tensor)
        reader.read_into(offset, stored := memoryview(bytearray(tensor.span)))
        width = DTYPE_BYTES[tensor.dtype]
        strides = [stride * width for stride in tensor.strides or ()]
        view = np.ndarray(tensor.shape, f"u{width}", stored, strides=strides)
        return np.ascontiguousarray(view).data.cast("B")


def same_values(source: Source, first: Tensor, second: Tensor, compare_in_full: bool) -> bool:
    """Returns whether two tensors hold the same bytes. Without `compare_in_full`, only the first block is compared."""
    if first == second or (first.dtype, first.shape) != (second.dtype, second.shape):
        return first == second
    with TensorReader(source) as one, TensorReader(source) as other:
        if compare_in_full:
            one.expect([first])
            other.expect([second])
        for left, right in zip(one.blocks(first), other.blocks(second), strict=True):
            if left.tobytes() != right.tobytes():
                return False
            if not compare_in_full:
                break
    return True
