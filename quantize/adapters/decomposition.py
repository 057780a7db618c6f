"""Computes the low-rank change that PiSSA, OLoRA and KaSA make to a base weight."""

import numpy as np

from quantize.adapters.changes import Reduction
from quantize.kernels.numpy_kernels import Floats

# Only this many columns are held in float64 at a time.
_CHUNK = 1024


def base_weight_delta(weight: Floats, reduction: Reduction) -> tuple[Floats, Floats]:
    """Returns `left` and `right` such that `weight + left @ right` is the base weight after PEFT's initialization.

    Each method projects the weight on a subspace, so the signs that a decomposition chooses make no difference.
    """
    if reduction.method == "olora":
        is_flipped, scale = reduction.transposed, reduction.scale
        matrix = weight.T if is_flipped else weight
        basis = np.linalg.qr(matrix[:, : reduction.rank].astype(np.float64))[0]
    else:
        is_flipped, scale = weight.shape[0] > weight.shape[1], 1.0
        matrix = weight.T if is_flipped else weight
        gram = np.zeros((len(matrix), len(matrix)))
        for start in range(0, matrix.shape[1], _CHUNK):
            part = matrix[:, start : start + _CHUNK].astype(np.float64)
            gram += part @ part.T
        # The singular vectors, from the smallest value to the largest.
        vectors = np.linalg.eigh(gram)[1]
        basis = vectors[:, -reduction.rank :] if reduction.method == "pissa" else vectors[:, : reduction.rank]
    parts = [basis.T @ matrix[:, start : start + _CHUNK] for start in range(0, matrix.shape[1], _CHUNK)]
    left, right = (-scale * basis).astype(np.float32), np.concatenate(parts, axis=1).astype(np.float32)
    return (right.T, left.T) if is_flipped else (left, right)
