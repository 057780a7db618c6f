"""The platform file's `engines` section, and the configuration that an engine starts with."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from submission.base_model import FrozenModel, Integer, Number
from submission.names import matches_pattern
from submission.settings.serving import ServingSettings

ENGINE_CONFIG_VARIABLE = "SLIPWAY_ENGINE"
# The secret that an engine requires of its predictors.
ENGINE_TOKEN_VARIABLE = "SLIPWAY_ENGINE_TOKEN"
ENGINE_READY_PATH = "/ready"
# The key with which engines sign what vLLM has compiled, so that no one else can give them code to run.
COMPILE_KEY_VARIABLE = "SLIPWAY_COMPILE_KEY"
COMPILE_CACHE_DAYS = 14
# vLLM keeps room on the GPU for this many adapters, which is the most that one batch can use.
ADAPTERS_PER_BATCH = 4
# These are ranks that vLLM supports. A YAML file gives a number as text, which a Literal alone would refuse.
_Rank = Annotated[Literal[0, 8, 16, 32, 64, 128, 256], BeforeValidator(TypeAdapter(Integer).validate_python)]


class EngineSettings(FrozenModel):
    dedicated: tuple[str, ...] = Field((), description="Id patterns that get an engine of their own.")
    max_adapters: Integer = Field(64, ge=1, le=1024, description="Unmerged LoRAs on one engine; more are refused.")
    max_adapter_rank: _Rank = Field(64, description="A LoRA of a higher rank is merged; 0 merges all.")
    adapter_memory_mib: Integer = Field(
        4096, ge=1, description="For all of an engine's LoRAs; one above a quarter of it is merged."
    )
    max_share: Number = Field(
        0.5, gt=0, le=1, description="The part of `serving.vllm.concurrency` that one of several submissions may use."
    )

    @property
    def adapter_memory_bytes(self) -> int:
        return self.adapter_memory_mib * 2**20

    @property
    def max_adapter_bytes(self) -> int:
        return self.adapter_memory_bytes // 4

    def is_dedicated(self, identifier: str) -> bool:
        return any(matches_pattern(identifier, pattern.strip()) for pattern in self.dedicated)


NO_ADAPTERS = EngineSettings(max_adapter_rank=0)


class EngineConfig(FrozenModel):
    """An engine's configuration. `python -m serving --as-engine` reads it as JSON from `ENGINE_CONFIG_VARIABLE`."""

    name: str = "engine"
    # The most tokens in a prompt and its reply together.
    context: int = Field(2048, ge=2)
    # The number of candidates in a typical request.
    best_of: int = 8
    # The most tokens that the reward model reads in one batch, and in one row of it.
    reward_batch_tokens: int = 4096
    reward_row_tokens: int = 4096
    # The most sequences in one of vLLM's batches, for a model that needs memory for each.
    max_sequences: int | None = None
    # The size of vLLM's KV cache on each GPU, for an engine that does not get whole GPUs.
    kv_cache_bytes: int | None = None
    sharing: EngineSettings = EngineSettings()
    serving: ServingSettings = ServingSettings()
