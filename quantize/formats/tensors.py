"""A stored tensor's dtype, shape and location, and helpers for naming tensors in messages."""

import math
import reprlib
from dataclasses import dataclass, replace

from submission.escaping import escaped

# Bytes per element, by safetensors dtype.
DTYPE_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}
# The dtypes that weights may have, and their names in config.json.
FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}

Shape = tuple[int, ...]

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 80


class MalformedFileError(Exception):
    """A file cannot be parsed. The message continues a sentence that starts with the file's name."""


@dataclass(frozen=True)
class Tensor:
    file: str
    dtype: str
    shape: Shape
    offset: int
    # In a zipped .bin file, the offset of the zip entry's header. `offset` then counts from that entry's data.
    zip_entry: int | None = None
    # Set only if the elements are not contiguous: in a .bin file, or in a slice of a fused tensor.
    strides: Shape | None = None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        """The size in bytes."""
        return self.elements * DTYPE_BYTES[self.dtype]

    @property
    def span(self) -> int:
        """The number of bytes from the first element through the last."""
        if self.strides is None or not self.elements:
            return self.size
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * DTYPE_BYTES[self.dtype]

    @property
    def position(self) -> tuple[str, int]:
        """A key that sorts tensors in the order in which they are stored."""
        return self.file, (self.zip_entry or 0) + self.offset

    def with_strides(self, strides: Shape) -> "Tensor":
        """Returns this tensor with the given strides, or with None if they describe a contiguous tensor."""
        step = 1
        for length, stride in zip(reversed(self.shape), reversed(strides), strict=True):
            if length > 1 and stride != step:
                return replace(self, strides=strides)
            step *= length
        return replace(self, strides=None)


def parse_shape(value: object) -> Shape | None:
    """Returns `value` as a shape, strides or offsets, or None if it is not a short list of non-negative integers."""
    if isinstance(value, list | tuple) and len(value) <= 8 and all(type(n) is int and 0 <= n < 2**53 for n in value):
        return tuple(value)
    return None


def brief(value: object) -> str:
    """Formats an untrusted name or value for a message: short, and free of control characters."""
    if isinstance(value, str) and 0 < len(value) <= 160 and escaped(value) == value:
        return value
    return _BRIEF.repr(value)


def brief_list(names: list[str]) -> str:
    listed = ", ".join(brief(name) for name in names[:3])
    return f"{listed} and {len(names) - 3:,} more" if len(names) > 3 else listed
