"""Makes one shard: each block is read, quantized, added to the checksum and written while it is still in cache."""

import importlib
import math
import struct
from collections.abc import Callable
from functools import cache
from typing import Protocol, cast

from pydantic import BaseModel
from xxhash import xxh3_128

from quantize.codes import CODES, DTYPES
from quantize.layout import Item, Shard
from quantize.profiles import Scheme
from quantize.reading import TensorReader
from quantize.tensors import DTYPE_BYTES, shown
from storage.manifest import FileRecord, TensorError
from storage.store import Write
from submission.errors import RefusedError


class Arithmetic(Protocol):
    """As `quantize.portable` documents it."""

    def all_finite(self, source: memoryview, dtype: int, /) -> bool: ...

    def quantize(
        self, source: memoryview, dtype: int, code: int, group: int, values: memoryview, scales: memoryview, /
    ) -> tuple[float, float] | None: ...


class Written(BaseModel):
    record: FileRecord
    worst_error: TensorError | None = None


@cache
def arithmetic() -> Arithmetic:
    try:
        return cast(Arithmetic, importlib.import_module("quantize._kernels"))
    except ImportError:
        return cast(Arithmetic, importlib.import_module("quantize.portable"))


def worst(errors: list[TensorError | None]) -> TensorError | None:
    return max(filter(None, errors), key=lambda error: (error.relative_error, error.tensor), default=None)


class ShardWriter:
    """`advance` is told of each block of the source that is done, and may raise to stop the work."""

    def __init__(self, label: str, reader: TensorReader, write: Write, advance: Callable[[int], None]) -> None:
        self._label, self._reader, self._write, self._advance = label, reader, write, advance
        self._checksum = xxh3_128()
        self._size = 0

    def write(self, shard: Shard) -> Written:
        self._reader.expect([item.tensor for item in shard.items])
        self._emit(shard.header)
        errors: list[TensorError | None] = []
        for item in shard.items:
            if item.scheme:
                errors.append(self._quantize(item, item.scheme))
            else:
                self._copy(item)
        return Written(record=FileRecord(size=self._size, xxh128=self._checksum.hexdigest()), worst_error=worst(errors))

    def _emit(self, data: bytes | memoryview) -> None:
        self._checksum.update(data)
        self._write(data)
        self._size += len(data)

    def _copy(self, item: Item) -> None:
        for block in self._reader.blocks(item.tensor):
            if not arithmetic().all_finite(block, DTYPES[item.tensor.dtype]):
                raise self._not_finite(item)
            self._emit(block)
            self._advance(len(block))

    def _quantize(self, item: Item, scheme: Scheme) -> TensorError:
        tensor, width = item.tensor, DTYPE_BYTES[item.tensor.dtype]
        group, kinds = scheme.group or tensor.shape[1], (DTYPES[tensor.dtype], CODES[scheme.code])
        if scheme.packed:
            self._emit(struct.pack("<2q", *tensor.shape))
        scales, buffer = memoryview(bytearray(tensor.size // group)), memoryview(b"")
        quantize, filled, error, norm = arithmetic().quantize, 0, 0.0, 0.0
        for block in self._reader.blocks(tensor, group * width):
            size, end = len(block) // width * scheme.bits // 8, filled + len(block) // group
            buffer = buffer[:size] if buffer else memoryview(bytearray(size))
            if not (sums := quantize(block, *kinds, group, buffer, scales[filled:end])):
                raise self._not_finite(item)
            filled, error, norm = end, error + sums[0], norm + sums[1]
            self._emit(buffer)
            self._advance(len(block))
        self._emit(scales)
        return TensorError(tensor=item.name, relative_error=round(math.sqrt(error / norm), 6) if norm else 0)

    def _not_finite(self, item: Item) -> RefusedError:
        return RefusedError(
            f"{self._label}: {shown(item.name)} in {shown(item.tensor.file)} holds NaN or infinity, so the model's "
            "replies would be noise. Redo the merge or training that made it (bf16 overflows less than fp16)."
        )
