"""Weight matrices packed for the native kernels, in panels of 16 rows. `kernels/kernels.h` describes the layout."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serving import _kernels
from serving.artifacts.checkpoint import Floats, StoredTensor, to_floats

PANEL = 16
EMPTY = np.empty(0, np.float32)

_FORMATS = ("I8", "BF16", "F16", "F32")
# The number of columns whose activations share a scale. Fewer is more accurate and slower.
_BLOCK = 256
_CACHE_LINE = 64


class PackedMatrix(NamedTuple):
    panels: NDArray[Any]
    scales: Floats
    bias: Floats
    format: int  # an index into _FORMATS
    rows: int  # padded to whole panels
    columns: int
    block: int  # the number of columns that share a scale

    @classmethod
    def stack(cls, weights: list[StoredTensor], bias: Floats = EMPTY) -> "PackedMatrix":
        """Packs the rows of all `weights` into one matrix. All but the last must fill whole panels."""
        first = weights[0]
        columns, kind = first.values.shape[1], "I8" if first.dtype == "U8" else first.dtype
        group = columns // first.scales.shape[1] if first.scales is not None else columns
        same_format = len({(w.dtype, None if w.scales is None else w.scales.shape[1]) for w in weights}) == 1
        scales_fit = first.scales is not None and group % PANEL == 0 if kind == "I8" else group == columns
        if not (same_format and scales_fit and kind in _FORMATS):
            return cls.stack([StoredTensor(weight.floats(), "F32") for weight in weights], bias)
        block = columns if kind != "I8" else _BLOCK if group == columns else math.gcd(group, _BLOCK)
        panels = pack_panels([weight.values for weight in weights])
        scales = EMPTY
        if first.scales is not None:
            by_row = _pad_rows(np.concatenate([weight.scales for weight in weights if weight.scales is not None]))
            by_block = by_row[:, np.arange(0, columns, block) // group]
            scales = np.ascontiguousarray(by_block.reshape(-1, PANEL, by_block.shape[1]).transpose(0, 2, 1))
        return cls(panels, scales, bias, _FORMATS.index(kind), len(panels), columns, block)

    def look_up(self, ids: list[int]) -> Floats:
        """Returns rows of an unquantized matrix, so that tied embeddings need no second copy."""
        panel, row = np.divmod(ids, PANEL)
        values = self.panels.reshape(-1, self.columns, PANEL)[panel, :, row]
        return np.ascontiguousarray(to_floats(values, _FORMATS[self.format]))


def aligned(shape: tuple[int, ...], dtype: Any = np.float32, *, zeroed: bool = False) -> NDArray[Any]:
    """Allocates an array that starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw: NDArray[np.uint8] = (np.zeros if zeroed else np.empty)(size + _CACHE_LINE, np.uint8)
    start: int = -raw.__array_interface__["data"][0] % _CACHE_LINE
    array: NDArray[Any] = raw[start : start + size].view(dtype).reshape(shape)
    return array


def _pad_rows(values: NDArray[Any]) -> NDArray[Any]:
    missing = -len(values) % PANEL
    return np.pad(values, ((0, missing), (0, 0))) if missing else np.ascontiguousarray(values)


def pack_panels(matrices: list[NDArray[Any]]) -> NDArray[Any]:
    """Stacks the matrices in the panel layout, each padded to whole panels."""
    parts = [_pad_rows(matrix) for matrix in matrices]
    panels = aligned((sum(map(len, parts)), parts[0].shape[1]), np.int8 if parts[0].itemsize == 1 else parts[0].dtype)
    start = 0
    for part in parts:
        _kernels.pack(part, len(part), max(2, part.itemsize), panels[start : start + len(part)])
        start += len(part)
    return panels
