"""The arithmetic in numpy, for machines without a C compiler. `kernels.c` gives the same bits, and is tested to."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantize.codes import BF16, F16, FP8, INT8, PACKED4, PACKED8

Floats = NDArray[np.float32]

_LANES = 32
_LIMITS = {INT8: (-128, 127), PACKED8: (-128, 127), PACKED4: (-8, 7), FP8: (-448, 448)}


def all_finite(source: memoryview, dtype: int) -> bool:
    return bool(np.isfinite(_widened(source, dtype)).all())


def quantize(
    source: memoryview, dtype: int, code: int, group: int, values: memoryview, scales: memoryview
) -> tuple[float, float] | None:
    """Fills `values` and `scales`. Gives the squared error and the squared weights; None for NaN or infinity."""
    weights = _widened(source, dtype).reshape(-1, group)
    largest = np.abs(weights).max(axis=1, keepdims=True)
    if not np.isfinite(largest).all():
        return None
    low, high = _LIMITS[code]
    stored = _narrowed(largest / np.float32((high - low) / 2), dtype)
    scale = _widened(stored.data, dtype).reshape(-1, 1)
    exact = weights / scale
    clipped = np.clip(exact, low, high)
    rounded = _to_e4m3_grid(clipped) if code == FP8 else np.rint(clipped)
    values[:] = _encoded(rounded, code).data.cast("B")
    scales[:] = stored.data.cast("B")
    squares = scale.ravel().astype(np.float64) ** 2
    error, norm = (np.cumsum(_sums(part * part) * squares)[-1] for part in (exact - rounded, exact))
    return float(error), float(norm)


def _widened(source: memoryview, dtype: int) -> Floats:
    if dtype == BF16:
        return (np.frombuffer(source, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(source, np.float16 if dtype == F16 else np.float32).astype(np.float32, copy=False)


def _narrowed(scales: Floats, dtype: int) -> NDArray[Any]:
    """The bits of each scale in the weights' own type. None is zero, and none so coarse that its row is clipped."""
    if dtype == F16:
        nearest = scales.astype(np.float16).view(np.uint16)
        return np.where(nearest < 0x400, nearest + np.uint16(1), nearest)
    bits = np.maximum(scales, np.finfo(np.float32).tiny).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16) if dtype == BF16 else bits


def _to_e4m3_grid(exact: Floats) -> Floats:
    """Adding 2^20 times a number's own power of two leaves it three bits, rounded to even."""
    power = np.maximum(exact.view(np.uint32) & 0x7F800000, np.uint32(121 << 23))
    magic = (power + np.uint32(20 << 23)).view(np.float32)
    return np.copysign((np.abs(exact) + magic) - magic, exact)  # type: ignore[no-any-return]


def _encoded(rounded: Floats, code: int) -> NDArray[Any]:
    if code == FP8:
        size = np.abs(rounded)
        normal = (size.view(np.uint32) >> 20) - np.uint32(120 << 3)
        magnitude = np.where(size < 2**-6, (size * np.float32(512)).astype(np.uint32), normal)
        return (magnitude | (rounded.view(np.uint32) >> 24) & 0x80).astype(np.uint8)  # type: ignore[no-any-return]
    whole = rounded.astype(np.int8).view(np.uint8)
    if code == PACKED4:
        nibbles = whole + np.uint8(8)
        return nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return whole ^ np.uint8(0x80) if code == PACKED8 else whole


def _sums(terms: Floats) -> Floats:
    """Each row's sum, added in the order of the native kernel: down 32 lanes, which are then folded in halves."""
    if ragged := -terms.shape[1] % _LANES:
        terms = np.pad(terms, ((0, 0), (0, ragged)))
    lanes = terms.reshape(len(terms), -1, _LANES).sum(axis=1)
    while (half := lanes.shape[1] // 2) > 0:
        lanes = lanes[:, :half] + lanes[:, half:]
    return lanes.ravel()  # type: ignore[no-any-return]
