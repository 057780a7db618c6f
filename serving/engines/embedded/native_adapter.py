"""A LoRA's matrices, packed for the native kernels."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serving.engines.embedded.matrix import PANEL, pack_panels
from serving.engines.lora import LoraWeights


class PackedLora(NamedTuple):
    """The LoRA of one packed matrix, which may stack several modules, such as the query, key and value."""

    a: NDArray[Any]
    b: NDArray[Any]
    # For each panel of `b`, the first row of `a` that belongs to the same module.
    offsets: NDArray[np.int32]

    @classmethod
    def pack(cls, weights: LoraWeights, outputs: Mapping[str, int]) -> "PackedLora | None":
        """Returns None if the LoRA changes none of the modules. `outputs` has the rows of each, in their order."""
        if not (changed := [module for module in outputs if module in weights.matrices]):
            return None
        a = np.concatenate([weights.matrices[module][0].values for module in changed])
        b, offsets = [], []
        for module, rows in outputs.items():
            is_changed = module in changed
            b.append(weights.matrices[module][1].values if is_changed else np.zeros((rows, weights.rank), a.dtype))
            offsets += [changed.index(module) * weights.rank if is_changed else 0] * (rows // PANEL)
        return cls(pack_panels([a]), pack_panels(b), np.array(offsets, np.int32))
