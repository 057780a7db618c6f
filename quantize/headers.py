"""The safetensors header, read and written apart from the data.

The safetensors library wants a whole local file, or every tensor in memory; a build has neither.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any

from quantize.tensors import DTYPE_BYTES, MalformedError, Shape, Tensor, counts, shown

ReadRange = Callable[[int, int], bytes]

# One request reads the header of nearly every real file.
FIRST_READ = 2**16

# A thousand tensors take about 120 kB.
_LONGEST_HEADER = 2**25


def read_header(file: str, size: int, start: bytes, read: ReadRange) -> dict[str, Tensor]:
    """The tensors of a file of `size` bytes that begins with `start`."""
    length = int.from_bytes(start[:8], "little")
    if size < 10:
        raise MalformedError(f"is truncated: it has only {size} bytes")
    if length > _LONGEST_HEADER or start[8:9] != b"{":
        raise MalformedError("is not a safetensors file")
    if 8 + length > size:
        raise MalformedError(f"is truncated: it has {size:,} bytes, and its header alone needs {8 + length:,}")
    text = start[8 : 8 + length] if 8 + length <= len(start) else read(8, length)
    try:
        entries = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        raise MalformedError("has a header that is not JSON") from None
    entries.pop("__metadata__", None)
    tensors = {name: _tensor(file, name, entry, 8 + length) for name, entry in entries.items()}
    _check_layout(tensors, 8 + length, size)
    return tensors


def write_header(tensors: Iterable[tuple[str, str, Shape]]) -> bytes:
    """The header of a file with these names, dtypes and shapes, in this order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, dtype, shape in tensors:
        end = offset + Tensor("", dtype, shape, 0).size
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise MalformedError(f"has a header that lists {shown(name)} twice")
        found[name] = value
    return found


def _tensor(file: str, name: str, entry: Any, data_start: int) -> Tensor:
    fields = entry if isinstance(entry, dict) else {}
    dtype, shape, offsets = fields.get("dtype"), counts(fields.get("shape")), counts(fields.get("data_offsets"))
    if shape is None or offsets is None or len(offsets) != 2:
        raise MalformedError(f"gives no valid shape and offsets for {shown(name)}")
    if not isinstance(dtype, str) or dtype not in DTYPE_BYTES:
        raise MalformedError(f"stores {shown(name)} as {shown(dtype)}, which is no known type")
    tensor = Tensor(file, dtype, shape, data_start + offsets[0])
    if offsets[1] - offsets[0] != tensor.size:
        raise MalformedError(
            f"gives {shown(name)} {offsets[1] - offsets[0]:,} bytes, but {dtype} {list(shape)} takes {tensor.size:,}"
        )
    return tensor


def _check_layout(tensors: dict[str, Tensor], position: int, size: int) -> None:
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].size)):
        if tensor.offset != position:
            raise MalformedError(f"has {'a gap' if tensor.offset > position else 'an overlap'} before {shown(name)}")
        position += tensor.size
    if position > size:
        raise MalformedError(f"is truncated: it has {size:,} bytes, and its header describes {position:,}")
    if position < size:
        raise MalformedError(f"has {size - position:,} bytes after its last tensor")
