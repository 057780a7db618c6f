"""The arithmetic in numpy, for machines without a C compiler. `kernels.c` gives the same bits, and is tested to."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantize.codes import BF16, F16, F32, FP8, INT8, PACKED4, PACKED8, TILE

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
    """Fills `values` and `scales`. Gives the squared error and the squared weights; None for NaN or infinity."""
    bits = _bits(source, dtype).reshape(-1, group)
    if (ends := _extremes(bits, dtype)) is None:
        return None
    low, high = _LIMITS[code]
    # Rounding to -8…7 reaches from -8.5 to 7.5. With so few values, using that extra one is a twentieth less error.
    reach = np.array([(high - low) / 2, 8.5 if code == PACKED4 else (high - low) / 2], np.float32)
    stored = _narrowed((_widened(ends, dtype) / reach[:, None]).max(axis=0), dtype)
    scale = _widened(stored, dtype)
    exact, rounded, spare = _scratch(bits.shape)
    np.divide(_widened(bits, dtype, exact), scale[:, None], out=exact)
    np.clip(_coarse(exact, dtype, rounded) if code in (INT8, FP8) else exact, low, high, out=rounded)
    out = np.frombuffer(values, np.uint8).reshape(len(bits), -1)
    if code == FP8:
        _round_to_fp8(rounded, spare, out)
    else:
        _round_to_integers(rounded, code, out)
    scales[:] = stored.data.cast("B")
    squares, misses = scale.astype(np.float64) ** 2, np.subtract(exact, rounded, out=rounded)
    error, norm = (np.cumsum(_sums(np.square(part, out=part)) * squares)[-1] for part in (misses, exact))
    return float(error), float(norm)


def add_product(block: memoryview, dtype: int, columns: int, left: Floats, right: Floats) -> None:
    """Adds `left` [rows, rank] times `right` to the finite rows in `block`. `right` is [tile, rank, TILE], padded.

    The terms are added one by one, not by a matrix product, whose rounding would depend on the machine.
    """
    total = np.zeros((len(left), len(right) * TILE), np.float32)
    with np.errstate(all="ignore"):
        for term in range(left.shape[1]):
            total += left[:, term, None] * right[:, term].ravel()
        block[:] = as_stored(as_floats(block, dtype).reshape(-1, columns) + total[:, :columns], dtype)


def as_floats(source: memoryview, dtype: int) -> Floats:
    bits = _bits(source, dtype)
    return _widened(bits.copy() if dtype == F32 else bits, dtype)


def as_stored(values: Floats, dtype: int) -> memoryview:
    """The nearest numbers of that type."""
    bits = values.view(np.uint32)
    if dtype == BF16:
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16).data.cast("B")
    with np.errstate(over="ignore"):
        return (values.astype(np.float16).view(np.uint16) if dtype == F16 else bits).data.cast("B")


def _scratch(shape: tuple[int, ...]) -> Floats:
    """Three arrays that this thread uses again for each block. Fresh ones would cost more than the arithmetic."""
    size = 3 * shape[0] * shape[1]
    if len(getattr(_THREAD, "memory", ())) < size:
        _THREAD.memory = np.empty(size, np.float32)
    memory: Floats = _THREAD.memory
    return memory[:size].reshape(3, *shape)


def _bits(source: memoryview, dtype: int) -> NDArray[Any]:
    return np.frombuffer(source, np.uint32 if dtype == F32 else np.uint16)


def _extremes(bits: NDArray[Any], dtype: int) -> NDArray[Any] | None:
    """The bits of each row's largest positive, and largest negative, magnitude; None if one is not finite."""
    sign = 1 << (8 * bits.itemsize - 1)
    above = bits.view(f"i{bits.itemsize}").max(axis=1, initial=0).view(bits.dtype)
    ends = np.stack([above, bits.max(axis=1, initial=sign) - sign])
    return ends if ends.max() < _INFINITY[dtype] else None


def _widened(bits: NDArray[Any], dtype: int, out: Floats | None = None) -> Floats:
    if dtype == F32:
        return bits.view(np.float32)
    out = np.empty(bits.shape, np.float32) if out is None else out
    if dtype == F16:
        np.copyto(out, bits.view(np.float16))
    else:
        np.copyto(wide := out.view(np.uint32), bits)
        wide <<= 16
    return out


def _narrowed(scales: Floats, dtype: int) -> NDArray[Any]:
    """The bits of each scale in the weights' own type. None is zero, and none so coarse that its row is clipped."""
    if dtype == F16:
        nearest = scales.astype(np.float16).view(np.uint16)
        return np.where(nearest < 0x400, nearest + np.uint16(1), nearest)
    bits = np.maximum(scales, np.finfo(np.float32).tiny).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16) if dtype == BF16 else bits


def _coarse(exact: Floats, dtype: int, out: Floats) -> Floats:
    """Quotients as dividing in the weights' own type gives them, which is what compressed-tensors does.

    Where activations are quantized too, their noise drowns what an exact quotient would gain, and it is worth more
    to give the very weights that llmcompressor gives.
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
    """Adding 2^20 times a number's own power of two leaves it three bits, rounded to even, at the low end."""
    bits, magic = numbers.view(np.uint32), spare.view(np.uint32)
    negative = np.signbit(numbers)
    np.bitwise_and(bits, 0x7F800000, out=magic)
    np.maximum(magic, 121 << 23, out=magic)
    magic += 20 << 23
    np.abs(numbers, out=numbers)
    numbers += spare
    np.copyto(out, bits, casting="unsafe")
    numbers -= spare
    magic >>= 20
    magic -= 141 << 3
    out += magic.astype(np.uint8)
    out |= negative.view(np.uint8) * np.uint8(0x80)
    np.copyto(magic, negative)
    magic <<= 31
    bits |= magic


def _sums(terms: Floats) -> Floats:
    """Each row's sum, added in the order of the native kernel: down 32 lanes, which are then folded in halves."""
    if ragged := -terms.shape[1] % _LANES:
        terms = np.pad(terms, ((0, 0), (0, ragged)))
    lanes = terms.reshape(len(terms), -1, _LANES).sum(axis=1)
    while (half := lanes.shape[1] // 2) > 0:
        lanes = lanes[:, :half] + lanes[:, half:]
    return lanes.ravel()  # type: ignore[no-any-return]
