"""For a look at a model before there is a submission: what `slipway init` needs of the quantizer's reading."""

from quantize.adapters.source import open_model
from quantize.architectures.families import context_of
from quantize.documents import read_files
from storage.source import Source

__all__ = ["context_of", "open_model", "read_small_file"]


def read_small_file(source: Source, name: str) -> bytes:
    """Within the limit for a file of that name."""
    return read_files(source, (name,))[name]
