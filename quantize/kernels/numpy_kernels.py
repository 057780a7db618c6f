"""The kernels in numpy, for machines without a C compiler. A test checks that the C kernels give the same bits."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantize.kernels import BF16, F16, F32, FP8, INT8, PACKED4, PACKED8, TILE

Floats = NDArray[np.float32]

_LANES = 32
_LIMITS = {INT8: (-128, 127), PACKED8: (-128, 127), PACKED4: (-8, 7), FP8: (-448, 448)}
_INFINITY = {BF16: 0x7F80, F16: 0x7C00, F32: 0x7F800000}
_THREAD = threading.local()


def all_finite(source: memoryview, dtype: int) -> bool:
    return _extremes(_bits(source, dtype)[None], dtype) is not None


def quantize(
    source: memoryview, dtype: int, code: int, group: int, values: memoryview, scales: memoryview
) -> tuple[float, float] | None:
    """Fills `values` and `scales`. Returns the sums of squared errors and squared weights, or None if not finite."""
    bits = _bits(source, dtype).reshape(-1, group)
    if (extremes := _extremes(bits, dtype)) is None:
        return None
    low, high = _LIMITS[code]
    # Rounding to -8…7 covers -8.5 to 7.5. With so few levels, using the extra negative one cuts the error by 5%.
    limits = np.array([(high - low) / 2, 8.5 if code == PACKED4 else (high - low) / 2], np.float32)
    stored = _scale_bits((_to_float32(extremes, dtype) / limits[:, None]).max(axis=0), dtype)
    scale = _to_float32(stored, dtype)
    exact, rounded, spare = _scratch(bits.shape)
    np.divide(_to_float32(bits, dtype, exact), scale[:, None], out=exact)
    np.clip(_round_to_dtype(exact, dtype, rounded) if code in (INT8, FP8) else exact, low, high, out=rounded)
    out = np.frombuffer(values, np.uint8).reshape(len(bits), -1)
    if code == FP8:
        _round_to_fp8(rounded, spare, out)
    else:
        _round_to_integers(rounded, code, out)
    scales[:] = stored.data.cast("B")
    squares, errors = scale.astype(np.float64) ** 2, np.subtract(exact, rounded, out=rounded)
    error, norm = (np.cumsum(_row_sums(np.square(part, out=part)) * squares)[-1] for part in (errors, exact))
    return float(error), float(norm)


def add_product(block: memoryview, dtype: int, columns: int, left: Floats, right: Floats) -> None:
    """Adds `left` [rows, rank] times `right` to the finite rows in `block`. `right` is [tile, rank, TILE], padded.

    The terms are added one by one, not by a matrix product, whose rounding would depend on the machine.
    """
    total = np.zeros((len(left), len(right) * TILE), np.float32)
    with np.errstate(all="ignore"):
        for term in range(left.shape[1]):
            total += left[:, term, None] * right[:, term].ravel()
        block[:] = to_bytes(to_floats(block, dtype).reshape(-1, columns) + total[:, :columns], dtype)


def to_floats(source: memoryview, dtype: int) -> Floats:
    bits = _bits(source, dtype)
    return _to_float32(bits.copy() if dtype == F32 else bits, dtype)


def to_bytes(values: Floats, dtype: int) -> memoryview:
    """Returns the values rounded to `dtype`, as bytes."""
    bits = values.view(np.uint32)
    if dtype == BF16:
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16).data.cast("B")
    with np.errstate(over="ignore"):
        return (values.astype(np.float16).view(np.uint16) if dtype == F16 else bits).data.cast("B")


def _scratch(shape: tuple[int, ...]) -> Floats:
    """Returns three arrays that this thread reuses for each block. Allocating costs more than the arithmetic."""
    size = 3 * shape[0] * shape[1]
    if len(getattr(_THREAD, "memory", ())) < size:
        _THREAD.memory = np.empty(size, np.float32)
    memory: Floats = _THREAD.memory
    return memory[:size].reshape(3, *shape)


def _bits(source: memoryview, dtype: int) -> NDArray[Any]:
    return np.frombuffer(source, np.uint32 if dtype == F32 else np.uint16)


def _extremes(bits: NDArray[Any], dtype: int) -> NDArray[Any] | None:
    """Returns the bits of each row's largest positive and negative magnitudes, or None if a value is not finite."""
    sign = 1 << (8 * bits.itemsize - 1)
    above = bits.view(f"i{bits.itemsize}").max(axis=1, initial=0).view(bits.dtype)
    extremes = np.stack([above, bits.max(axis=1, initial=sign) - sign])
    return extremes if extremes.max() < _INFINITY[dtype] else None


def _to_float32(bits: NDArray[Any], dtype: int, out: Floats | None = None) -> Floats:
    if dtype == F32:
        return bits.view(np.float32)
    out = np.empty(bits.shape, np.float32) if out is None else out
    if dtype == F16:
        np.copyto(out, bits.view(np.float16))
    else:
        np.copyto(wide := out.view(np.uint32), bits)
        wide <<= 16
    return out


def _scale_bits(scales: Floats, dtype: int) -> NDArray[Any]:
    """Returns each scale's bits in the weights' dtype. No scale is zero, or so imprecise that its row is clipped."""
    if dtype == F16:
        nearest = scales.astype(np.float16).view(np.uint16)
        return np.where(nearest < 0x400, nearest + np.uint16(1), nearest)  # subnormals are rounded up
    bits = np.maximum(scales, np.finfo(np.float32).tiny).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16) if dtype == BF16 else bits


def _round_to_dtype(exact: Floats, dtype: int, out: Floats) -> Floats:
    """Rounds quotients as a division in the weights' dtype would, which is what compressed-tensors does.

    With quantized activations, their noise outweighs the gain from an exact quotient, and producing exactly
    llmcompressor's weights is worth more.
    """
    if dtype == F32:
        return exact
    half = 1 << (15 if dtype == BF16 else 12)
    bits = np.add(exact.view(np.uint32), half, out=out.view(np.uint32))
    bits &= 2**32 - 2 * half
    return out


def _round_to_integers(numbers: Floats, code: int, out: NDArray[np.uint8]) -> None:
    whole = np.rint(numbers, out=numbers).astype(np.int8).view(np.uint8)
    if code == PACKED4:
        pairs = (whole + np.uint8(8)).view(np.uint16)
        np.copyto(out, pairs | pairs >> 4, casting="unsafe")
    else:
        np.bitwise_xor(whole, np.uint8(0x80 if code == PACKED8 else 0), out=out)


def _round_to_fp8(numbers: Floats, spare: Floats, out: NDArray[np.uint8]) -> None:
    """Rounds in place. Adding 2^20 times a number's power of two leaves its top three bits, rounded to even."""
    bits, magic = numbers.view(np.uint32), spare.view(np.uint32)
    negative = np.signbit(numbers)
    np.bitwise_and(bits, 0x7F800000, out=magic)
    np.maximum(magic, 121 << 23, out=magic)  # 2^-6, the smallest normal number of FP8
    magic += 20 << 23
    np.abs(numbers, out=numbers)
    numbers += spare
    np.copyto(out, bits, casting="unsafe")
    numbers -= spare
    magic >>= 20
    magic -= 141 << 3  # 121 + 20, the lowest exponent that `magic` can have
    out += magic.astype(np.uint8)
    out |= negative.view(np.uint8) * np.uint8(0x80)
    np.copyto(magic, negative)
    magic <<= 31
    bits |= magic


def _row_sums(terms: Floats) -> Floats:
    """Returns each row's sum, added in the C kernel's order: along 32 lanes, which are then folded in halves."""
    if ragged := -terms.shape[1] % _LANES:
        terms = np.pad(terms, ((0, 0), (0, ragged)))
    lanes = terms.reshape(len(terms), -1, _LANES).sum(axis=1)
    while (half := lanes.shape[1] // 2) > 0:
        lanes = lanes[:, :half] + lanes[:, half:]
    return lanes.ravel()  # type: ignore[no-any-return]
