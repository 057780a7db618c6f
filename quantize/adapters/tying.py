"""Whether the merged model can keep its head tied to its embeddings."""

from dataclasses import replace

from quantize.adapters.changes import Change
from quantize.reading import same_values
from quantize.tensors import Tensor
from storage.source import Source


def give_same_tensor(source: Source, first: Change, second: Change, thorough: bool) -> bool:
    return replace(first, start=second.start) == second and same_values(source, first.start, second.start, thorough)


def are_transposes(source: Source, first: Tensor, second: Tensor | None) -> bool:
    if second is None:
        return False
    rows, columns = second.shape
    flipped = replace(second, shape=(columns, rows), strides=(second.strides or (columns, 1))[::-1])
    return same_values(source, first, flipped, thorough=True)
