"""All that Slipway knows of architectures.

transformers describes any of them (`meta`). The commonest are also written out (`families`, `table`), so that they
build without importing torch. `decoders` and `vllm` say what each engine can run.
"""

from collections.abc import Iterator

from quantize.architectures.config import Config
from quantize.architectures.description import HEAD, Architecture, Slot
from quantize.architectures.table import from_table

__all__ = ["HEAD", "Slot", "architecture_of", "base_prefix", "embedding_name", "ignored_modules", "slots"]


def architecture_of(config: Config) -> Architecture:
    """Of any model but the encoders that `families` lists."""
    return from_table(config) if config.listed else config.described


def slots(config: Config) -> Iterator[Slot]:
    return iter(architecture_of(config).slots)


def base_prefix(config: Config) -> str:
    return architecture_of(config).prefix


def embedding_name(config: Config) -> str:
    return architecture_of(config).embedding


def ignored_modules(config: Config) -> list[str]:
    return list(architecture_of(config).ignored)
