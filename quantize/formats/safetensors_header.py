"""Reads and writes safetensors headers without the tensor data.

The safetensors library needs a whole local file, or every tensor in memory. A build has neither.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any

from quantize.formats.tensors import DTYPE_BYTES, MalformedFileError, Shape, Tensor, brief, parse_shape

# Takes an offset and a size.
ReadRange = Callable[[int, int], bytes]

# One request reads the header of nearly every real file.
FIRST_READ = 2**16

# A thousand tensors take about 120 kB.
_MAX_HEADER_BYTES = 2**25


def read_header(file: str, size: int, first_bytes: bytes, read: ReadRange) -> dict[str, Tensor]:
    """Returns the tensors of a file that has `size` bytes and begins with `first_bytes`."""
    length = int.from_bytes(first_bytes[:8], "little")
    if size < 10:
        raise MalformedFileError(f"is truncated: it has only {size} bytes")
    if length > _MAX_HEADER_BYTES or first_bytes[8:9] != b"{":
        raise MalformedFileError("is not a safetensors file")
    if 8 + length > size:
        raise MalformedFileError(f"is truncated: it has {size:,} bytes, and its header alone needs {8 + length:,}")
    text = first_bytes[8 : 8 + length] if 8 + length <= len(first_bytes) else read(8, length)
    try:
        entries = json.loads(text.decode(), object_pairs_hook=_reject_duplicates)
    except (ValueError, RecursionError):
        raise MalformedFileError("has a header that is not JSON") from None
    entries.pop("__metadata__", None)
    tensors = {name: _parse_entry(file, name, entry, 8 + length) for name, entry in entries.items()}
    _check_layout(tensors, 8 + length, size)
    return tensors


def write_header(tensors: Iterable[tuple[str, str, Shape]]) -> bytes:
    """Returns the header of a file that holds these (name, dtype, shape) entries in this order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, dtype, shape in tensors:
        end = offset + Tensor("", dtype, shape, 0).size
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise MalformedFileError(f"has a header that lists {brief(name)} twice")
        found[name] = value
    return found


def _parse_entry(file: str, name: str, entry: Any, data_start: int) -> Tensor:
    fields = entry if isinstance(entry, dict) else {}
    dtype = fields.get("dtype")
    shape, offsets = parse_shape(fields.get("shape")), parse_shape(fields.get("data_offsets"))
    if shape is None or offsets is None or len(offsets) != 2:
        raise MalformedFileError(f"gives no valid shape and offsets for {brief(name)}")
    if not isinstance(dtype, str) or dtype not in DTYPE_BYTES:
        raise MalformedFileError(f"stores {brief(name)} as {brief(dtype)}, which is no known type")
    tensor = Tensor(file, dtype, shape, data_start + offsets[0])
    if offsets[1] - offsets[0] != tensor.size:
        raise MalformedFileError(
            f"gives {brief(name)} {offsets[1] - offsets[0]:,} bytes, but {dtype} {list(shape)} takes {tensor.size:,}"
        )
    return tensor


def _check_layout(tensors: dict[str, Tensor], end: int, size: int) -> None:
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].size)):
        if tensor.offset != end:
            raise MalformedFileError(f"has {'a gap' if tensor.offset > end else 'an overlap'} before {brief(name)}")
        end += tensor.size
    if end > size:
        raise MalformedFileError(f"is truncated: it has {size:,} bytes, and its header describes {end:,}")
    if end < size:
        raise MalformedFileError(f"has {size - end:,} bytes after its last tensor")
