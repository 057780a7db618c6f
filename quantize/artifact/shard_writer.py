"""Writes one shard. Each block is read, quantized, checksummed and written while it is still in the CPU cache."""

import math
import struct
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from pydantic import BaseModel
from xxhash import xxh3_128

from quantize.artifact.layout import Shard, ShardItem
from quantize.artifact.schemes import Scheme
from quantize.formats.tensor_reader import TensorReader
from quantize.formats.tensors import DTYPE_BYTES
from quantize.kernels import CODES, DTYPES, load_kernels
from storage.manifest import FileRecord, TensorError
from storage.store import Write

if TYPE_CHECKING:
    from quantize.adapters.merger import Merger

Advance = Callable[[int], None]


class WrittenFile(BaseModel):
    record: FileRecord
    worst_error: TensorError | None = None


def worst_of(errors: list[TensorError | None]) -> TensorError | None:
    return max(filter(None, errors), key=lambda error: (error.relative_error, error.tensor), default=None)


def _is_finite(block: memoryview, dtype: str) -> bool:
    if dtype == "F8_E4M3":
        data = bytes(block)
        return b"\x7f" not in data and b"\xff" not in data  # its two NaNs; it has no infinity
    return dtype not in DTYPES or load_kernels().all_finite(block, DTYPES[dtype])


class ShardWriter:
    """Writes a single shard. `advance` gets the size of each finished source block, and may raise to stop the work."""

    def __init__(self, reader: TensorReader, adapter_reader: TensorReader, write: Write, advance: Advance) -> None:
        self._reader, self._adapter_reader = reader, adapter_reader
        self._write, self._advance = write, advance
        self._checksum = xxh3_128()
        self._size = 0

    def write(self, shard: Shard) -> WrittenFile:
        self._reader.expect([item.change.initial if item.change else item.tensor for item in shard.items])
        self._emit(shard.header)
        errors: list[TensorError | None] = []
        for item in shard.items:
            if item.scheme:
                errors.append(self._quantize(item, item.scheme))
            else:
                self._copy(item)
        record = FileRecord(size=self._size, xxh128=self._checksum.hexdigest())
        return WrittenFile(record=record, worst_error=worst_of(errors))

    def _emit(self, data: bytes | memoryview) -> None:
        self._checksum.update(data)
        self._write(data)
        self._size += len(data)

    @cached_property
    def _merger(self) -> "Merger":
        from quantize.adapters.merger import Merger  # numpy takes a tenth of a second to import

        return Merger(self._reader, self._adapter_reader)

    def _blocks(self, item: ShardItem, unit: int = 4) -> Iterator[memoryview]:
        if item.change:
            return self._merger.blocks(item.name, item.tensor, item.change)
        return self._reader.blocks(item.tensor, unit)

    def _copy(self, item: ShardItem) -> None:
        for block in self._blocks(item):
            if not _is_finite(block, item.tensor.dtype):
                raise self._reader.non_finite_error(item.name, item.tensor)
            self._emit(block)
            self._advance(len(block))

    def _quantize(self, item: ShardItem, scheme: Scheme) -> TensorError:
        tensor, width = item.tensor, DTYPE_BYTES[item.tensor.dtype]
        group, kinds = scheme.group or tensor.shape[1], (DTYPES[tensor.dtype], CODES[scheme.code])
        if scheme.packed:
            self._emit(struct.pack("<2q", *tensor.shape))
        scales, buffer = memoryview(bytearray(tensor.size // group)), memoryview(b"")
        quantize, filled, error, norm = load_kernels().quantize, 0, 0.0, 0.0
        for block in self._blocks(item, group * width):
            size, end = len(block) // width * scheme.bits // 8, filled + len(block) // group
            buffer = buffer[:size] if buffer else memoryview(bytearray(size))
            if not (sums := quantize(block, *kinds, group, buffer, scales[filled:end])):
                raise self._reader.non_finite_error(item.name, item.tensor)
            filled, error, norm = end, error + sums[0], norm + sums[1]
            self._emit(buffer)
            self._advance(len(block))
        self._emit(scales)
        return TensorError(tensor=item.name, relative_error=round(math.sqrt(error / norm), 6) if norm else 0)
