"""The kernels that quantize and merge blocks of weights, in C and in numpy."""

from functools import cache
from importlib import import_module
from typing import Any, Protocol, cast

# The ids of the weights' dtypes and of the quantized formats ("codes"). numbers.h repeats them.
BF16, F16, F32 = range(3)
INT8, PACKED8, PACKED4, FP8 = range(4)
DTYPES = {"BF16": BF16, "F16": F16, "F32": F32}
CODES = {"int8": INT8, "packed8": PACKED8, "packed4": PACKED4, "fp8": FP8}
# The number of columns that a merge works on at a time.
TILE = 32


class Kernels(Protocol):
    """The functions that both implementations have. `numpy_kernels` documents them."""

    def all_finite(self, source: memoryview, dtype: int, /) -> bool: ...

    def quantize(
        self, source: memoryview, dtype: int, code: int, group: int, values: memoryview, scales: memoryview, /
    ) -> tuple[float, float] | None: ...

    def add_product(self, block: memoryview, dtype: int, columns: int, left: Any, right: Any, /) -> None: ...


@cache
def load_kernels() -> Kernels:
    """Returns the C kernels, or the numpy ones if the extension was not compiled."""
    try:
        return cast(Kernels, import_module("quantize._kernels"))
    except ImportError:
        return cast(Kernels, import_module("quantize.kernels.numpy_kernels"))
