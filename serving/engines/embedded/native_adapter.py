"""A LoRA's matrices, packed for the native kernels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from serving import _kernels
from serving.artifacts.checkpoint import Floats, StoredTensor
from serving.engines.embedded.matrix import PANEL, PackedMatrix
from serving.engines.lora import LoraWeights


class LowRankProduct(NamedTuple):
    """The LoRA of one packed matrix, which may stack several modules, such as the query, key and value."""

    a: PackedMatrix
    b: PackedMatrix

    @classmethod
    def pack(cls, weights: LoraWeights, outputs: Mapping[str, int]) -> "LowRankProduct | None":
        """Returns None if the LoRA changes none of the modules. `outputs` has the rows of each, in their order."""
        if not (changed := [module for module in outputs if module in weights.matrices]):
            return None
        first, rank = weights.matrices[changed[0]][0], weights.rank
        width = -(-rank * len(changed) // PANEL) * PANEL
        a = np.zeros((width, first.values.shape[1]), first.values.dtype)
        b = np.zeros((sum(outputs.values()), width), first.values.dtype)
        row = 0
        for module, rows in outputs.items():
            if module in changed:
                own = slice(rank * changed.index(module), rank * (changed.index(module) + 1))
                a[own], b[row : row + rows, own] = (matrix.values for matrix in weights.matrices[module])
            row += rows
        return cls(*(PackedMatrix.stack([StoredTensor(matrix, first.dtype)]) for matrix in (a, b)))

    def add(self, inputs: Floats, outputs: Floats) -> None:
        low_rank = np.empty((len(inputs), self.a.rows), np.float32)
        _kernels.linear(self.a, inputs, low_rank, False)
        _kernels.linear(self.b, low_rank, outputs, True)
