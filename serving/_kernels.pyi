"""The native CPU kernels, built from `kernels/`.

Arrays are contiguous float32 unless stated, and an empty array stands for None. A wrong dtype raises `TypeError`, and
mismatched shapes raise `ValueError`.
"""

from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

def supported() -> bool:
    """Checks that this processor can run the kernels."""

def use_threads(count: int, /) -> None:
    """Grows the thread pool to `count` threads, including the calling thread."""

def use_avx512(enabled: bool, /) -> bool:
    """Turns AVX-512 (the default where supported) on or off, and returns whether it is on. Results are identical."""

def pack(source: _Array, rows: int, unit_bytes: int, panels: _Array, /) -> None:
    """Copies a matrix into the panel layout. A uint8 `source` is taken to be offset by 128, and becomes int8."""

def linear(
    matrix: tuple[_Array, _Array, _Array, int, int, int, int],
    tokens: _Array,
    output: _Array,
    accumulate: bool,
    lora: tuple[_Array, _Array, _Array] = ...,
    /,
) -> None:
    """Multiplies `tokens` by `matrix`, a tuple of panels, scales, bias, format, rows, columns and block size.

    `lora` is the panels of A, the panels of B, and each B panel's int32 offset into the product with A.
    """

def rms_norm(tokens: _Array, weight: _Array, epsilon: float, output: _Array, /) -> None: ...
def swiglu(tokens: _Array, width: int, output: _Array, /) -> None: ...
def log_sum_exp(values: _Array, /) -> float: ...
def attention(
    layer: tuple[int, int, int, _Array, _Array, _Array, float],
    positions: tuple[int, int, _Array, int],
    tokens: _Array,
    prompt_cache: _Array,
    candidate_cache: _Array,
    output: _Array,
    /,
) -> None:
    """Applies RoPE and caches every token's keys and values, then attends for the last `len(output)` tokens.

    `layer` is (heads, key-value heads, head width, rotary table, query norm, key norm, epsilon).
    `positions` is (position, decode step, int32 candidate indices, sequences in `candidate_cache`); prefill needs only
    the first.
    """
