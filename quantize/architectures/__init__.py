"""Works out which tensors a config.json calls for, and which engines can run the model.

transformers can describe any architecture (`meta_model`). The commonest are also written out (`families`, `table`), so
that they build without importing torch. `embedded_engine` and `vllm` hold each engine's limits.
"""

from quantize.architectures.config import ModelConfig
from quantize.architectures.description import Architecture, Slot
from quantize.architectures.table import from_table


def architecture_of(config: ModelConfig) -> Architecture:
    """Returns the architecture of any model except the encoders in `families.ENCODERS`."""
    return from_table(config) if config.in_table else config.introspected


def slots(config: ModelConfig) -> tuple[Slot, ...]:
    return architecture_of(config).slots
