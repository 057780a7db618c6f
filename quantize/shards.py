"""Makes one shard: each block is read, quantized, added to the checksum and written while it is still in cache."""

import importlib
import math
import struct
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Protocol, cast

from pydantic import BaseModel
from xxhash import xxh3_128

from quantize.codes import CODES, DTYPES
from quantize.layout import Item, Shard
from quantize.profiles import Scheme
from quantize.reading import TensorReader
from quantize.tensors import DTYPE_BYTES, Tensor, shown
from storage.manifest import FileRecord, TensorError
from storage.store import Write
from submission.errors import RefusedError

if TYPE_CHECKING:
    from quantize.adapters.merging import Merger


class Arithmetic(Protocol):
    """As `quantize.portable` documents it."""

    def all_finite(self, source: memoryview, dtype: int, /) -> bool: ...

    def quantize(
        self, source: memoryview, dtype: int, code: int, group: int, values: memoryview, scales: memoryview, /
    ) -> tuple[float, float] | None: ...

    def add_product(self, block: memoryview, dtype: int, columns: int, left: Any, right: Any, /) -> None: ...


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


def _is_finite(block: memoryview, dtype: str) -> bool:
    if dtype == "F8_E4M3":
        data = bytes(block)
        return b"\x7f" not in data and b"\xff" not in data
    return dtype not in DTYPES or arithmetic().all_finite(block, DTYPES[dtype])


class ShardWriter:
    """`advance` is told of each block of the source that is done, and may raise to stop the work."""

    def __init__(
        self,
        label: str,
        reader: TensorReader,
        write: Write,
        advance: Callable[[int], None],
        aside: TensorReader | None = None,
    ) -> None:
        """`aside` reads an adapter's matrices."""
        self._aside = aside
        self._label, self._reader, self._write, self._advance = label, reader, write, advance
        self._checksum = xxh3_128()
        self._size = 0

    def write(self, shard: Shard) -> Written:
        self._reader.expect([item.change.start if item.change else item.tensor for item in shard.items])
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

    @cached_property
    def _merger(self) -> "Merger":
        from quantize.adapters.merging import Merger  # numpy takes a tenth of a second to import

        assert self._aside
        return Merger(self._reader, self._aside, arithmetic(), self._not_finite)

    def _blocks(self, item: Item, unit: int = 4) -> Iterator[memoryview]:
        if item.change:
            return self._merger.blocks(item.name, item.tensor, item.change)
        return self._reader.blocks(item.tensor, unit)

    def _copy(self, item: Item) -> None:
        for block in self._blocks(item):
            if not _is_finite(block, item.tensor.dtype):
                raise self._not_finite(item.name, item.tensor)
            self._emit(block)
            self._advance(len(block))

    def _quantize(self, item: Item, scheme: Scheme) -> TensorError:
        tensor, width = item.tensor, DTYPE_BYTES[item.tensor.dtype]
        group, kinds = scheme.group or tensor.shape[1], (DTYPES[tensor.dtype], CODES[scheme.code])
        if scheme.packed:
            self._emit(struct.pack("<2q", *tensor.shape))
        scales, buffer = memoryview(bytearray(tensor.size // group)), memoryview(b"")
        quantize, filled, error, norm = arithmetic().quantize, 0, 0.0, 0.0
        for block in self._blocks(item, group * width):
            size, end = len(block) // width * scheme.bits // 8, filled + len(block) // group
            buffer = buffer[:size] if buffer else memoryview(bytearray(size))
            if not (sums := quantize(block, *kinds, group, buffer, scales[filled:end])):
                raise self._not_finite(item.name, item.tensor)
            filled, error, norm = end, error + sums[0], norm + sums[1]
            self._emit(buffer)
            self._advance(len(block))
        self._emit(scales)
        return TensorError(tensor=item.name, relative_error=round(math.sqrt(error / norm), 6) if norm else 0)

    def _not_finite(self, name: str, tensor: Tensor) -> RefusedError:
        return RefusedError(
            f"{self._label}: {shown(name)} in {shown(tensor.file)} holds NaN or infinity, so the model's "
            "replies would be noise. Redo the merge or training that made it (bf16 overflows less than fp16)."
        )
