"""The native CPU kernels, built from `kernels/`. Arrays are contiguous float32 unless said; an empty one means none.

Another type is a `TypeError`, and shapes that do not fit each other are a `ValueError`.
"""

from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

def supported() -> bool:
    """Whether this processor can run the others."""

def use_threads(count: int, /) -> None:
    """Grows the pool. The caller counts as one."""

def use_wide(wanted: bool, /) -> bool:
    """Whether products now use AVX-512, as they do from the start wherever they can. No result depends on it."""

def pack(source: _Array, rows: int, unit_bytes: int, panels: _Array, /) -> None:
    """A `source` of uint8 has 128 added, and becomes int8."""

def linear(
    matrix: tuple[_Array, _Array, _Array, int, int, int, int], tokens: _Array, output: _Array, accumulate: bool, /
) -> None:
    """`matrix` is its panels, scales, bias, format, rows, columns and block."""

def rms_norm(tokens: _Array, weight: _Array, epsilon: float, output: _Array, /) -> None: ...
def swiglu(tokens: _Array, width: int, output: _Array, /) -> None: ...
def log_sum_exp(values: _Array, /) -> float: ...
def attention(
    layer: tuple[int, int, int, _Array, _Array, _Array, float],
    place: tuple[int, int, _Array, int],
    tokens: _Array,
    prompt_cache: _Array,
    own_cache: _Array,
    output: _Array,
    /,
) -> None:
    """Rotates and stores all tokens' keys and values, then attends for as many of the last as `output` has rows.

    `layer` is the heads, key-value heads, their width, the rotary table, the query and key norms, and their epsilon.
    `place` is the position, and for candidates also the step, their numbers (int32) and how many `own_cache` holds.
    """
