"""A stored tensor: what it is, and where its bytes lie."""

import math
import reprlib
from dataclasses import dataclass

from submission.text import visible

# Bytes an element, by safetensors' names.
DTYPE_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}
# What weights may be stored as, and what config.json calls it.
FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}

Shape = tuple[int, ...]

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 80


class MalformedError(Exception):
    """What is wrong with a file, as the rest of a sentence that starts with its name."""


@dataclass(frozen=True)
class Tensor:
    file: str
    dtype: str
    shape: Shape
    offset: int
    # Only in .bin files. `offset` then counts from the data of the zip entry whose header lies here.
    zip_entry: int | None = None
    # Only where the elements are not in row order: in a .bin file, or cut from a larger tensor.
    strides: Shape | None = None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.elements * DTYPE_BYTES[self.dtype]

    @property
    def span(self) -> int:
        """The bytes from its first element to its last."""
        if self.strides is None or not self.elements:
            return self.size
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * DTYPE_BYTES[self.dtype]

    @property
    def position(self) -> tuple[str, int]:
        """Orders tensors as they lie in their files."""
        return self.file, (self.zip_entry or 0) + self.offset


def counts(value: object) -> Shape | None:
    """`value` as a shape, strides or offsets, if it can be one."""
    if isinstance(value, list | tuple) and len(value) <= 8 and all(type(n) is int and 0 <= n < 2**53 for n in value):
        return tuple(value)
    return None


def shown(value: object) -> str:
    """An outsider's name or value, short and free of control characters, for a message."""
    if isinstance(value, str) and 0 < len(value) <= 160 and visible(value) == value:
        return value
    return _BRIEF.repr(value)


def some(names: list[str]) -> str:
    listed = ", ".join(shown(name) for name in names[:3])
    return f"{listed} and {len(names) - 3:,} more" if len(names) > 3 else listed
