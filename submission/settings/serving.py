"""The platform file's `serving` section, and the configuration that a predictor starts with."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from submission.base_model import FrozenModel, Integer, Number, omitted_if
from submission.spec import Formatter, GenerationParams

CONFIG_VARIABLE = "SLIPWAY_PREDICTOR"
API_KEY_VARIABLE = "SLIPWAY_API_KEY"
# If it is set, a predictor waits for an artifact that is not finished, and loads each shard as the build finishes it.
FOLLOW_BUILD_VARIABLE = "SLIPWAY_FOLLOW_BUILD"
# The API key for the server at `vllm.url`, if it needs one.
ENGINE_KEY_VARIABLE = "SLIPWAY_ENGINE_API_KEY"
# Describes a prediction's chosen candidate: `<log-probability>;tokens=<count>`. vLLM beside a reward model computes
# that only for a request that has this header too.
LOGPROB_HEADER = "X-Slipway-Logprob"
IDLE_METRIC = "slipway_idle_seconds"
REVISION_HEADER = "X-Slipway-Revision"
# The share of each GPU that a reward model must leave to vLLM. Preflight and the predictor enforce it.
MIN_VLLM_SHARE = 0.1
# The cap on --max-num-seqs: vLLM's default on small GPUs. On large ones it would reserve memory for 1,024 sequences.
MAX_SEQUENCES = 256
# With any of these vLLM options the operator chooses how a model is split among GPUs.
PARALLELISM_OPTIONS = (
    *("--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp"),
    *("--data-parallel-size", "-dp", "--enable-expert-parallel", "-ep"),
)

# A reward model up to this size keeps its weights in fp32 on a GPU too, since bf16 changes which candidate wins.
SMALL_REWARD_PARAMETERS = 500_000_000

_VLLM_MAX_TEMPERATURE = 2
_DRAIN_FACTOR = 12  # generous, since queued work is only estimated, and the next version competes for the CPU

Alias = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")]


class EmbeddedSettings(FrozenModel):
    threads: Integer | None = Field(None, ge=1, le=256, description="CPU threads; by default all usable cores.")
    kernels: bool = Field(True, description="Uses native CPU kernels where possible, instead of torch.")
    prefix_cache_mib: Integer = Field(512, ge=0, description="Memory for recent prompts; 0 disables the cache.")


class VllmSettings(FrozenModel):
    """The vLLM engine, which the predictor starts and supervises unless `url` names a running server."""

    url: str | None = Field(
        None, pattern=r"^https?://[^\s@?#]+$", description="A running OpenAI-compatible server to use."
    )
    model: str | None = Field(None, description="The model's name at `url`, if it lists several.")
    python: str | None = Field(None, description="The Python that has vLLM; by default the predictor's.")
    arguments: tuple[str, ...] = Field((), description="Extra vLLM arguments, which override Slipway's.")
    gpu_memory_share: Number = Field(0.9, gt=0, le=1, description="The part of a GPU's memory that engines may use.")
    concurrency: Integer = Field(32, ge=1, description="Requests given to vLLM at once.")
    start_seconds: Number = Field(1800, gt=0, description="vLLM's start deadline.")
    architectures: tuple[str, ...] = omitted_if((), "Model classes that your vLLM adds to version 0.32's.")

    @model_validator(mode="after")
    def _validate_url_settings(self) -> Self:
        if self.url and (self.python or self.arguments):
            raise ValueError("url names a running server, so python and arguments would have no effect")
        if self.model and not self.url:
            raise ValueError("model is set, but url is not")
        return self

    def has_argument(self, *options: str) -> bool:
        """Returns whether `arguments` has one of these options, in any of vLLM's spellings."""
        return any(word.partition("=")[0].replace("_", "-") in options for word in self.arguments)


class ServingSettings(FrozenModel):
    engine: Literal["embedded", "vllm"] = Field(
        "embedded", description="Generates the text; `vllm` is the default on a cluster, and where it has a GPU."
    )
    aliases: tuple[Alias, ...] = Field((), description="Extra names that every model answers to.")
    max_queue: Integer = Field(32, ge=0, description="Waiting requests; more get 429.")
    max_body_bytes: Integer = Field(2**20, ge=1024, description="A larger request gets 413.")
    max_instances: Integer = Field(16, ge=1, description="Instances per request; more get 400.")
    max_messages: Integer = Field(4096, ge=1, description="Messages per conversation; more get 400.")
    drain_seconds: Number = Field(25, ge=0, description="Seconds of queued work; more gets 429.")
    embedded: EmbeddedSettings = Field(EmbeddedSettings(), description="Settings of the in-process engine.")
    vllm: VllmSettings = Field(VllmSettings(), description="Settings of the vLLM engine.")

    @model_validator(mode="after")
    def _require_vllm_for_url(self) -> Self:
        if self.vllm.url and self.engine != "vllm":
            raise ValueError("vllm.url is set, so engine must be vllm")
        return self

    @property
    def max_drain_seconds(self) -> float:
        """Returns how long a predictor may go on finishing requests after SIGTERM."""
        return _DRAIN_FACTOR * self.drain_seconds

    @property
    def starts_vllm(self) -> bool:
        return self.engine == "vllm" and not self.vllm.url

    def without_preflight_settings(self) -> Self:
        """Drops what only preflight reads, so that changing it restarts nothing."""
        vllm = self.vllm.model_copy(update={"architectures": ()}) if self.vllm.architectures else self.vllm
        return self.model_copy(update={"vllm": vllm})

    def for_engine(self) -> "ServingSettings":
        """Returns only the settings that a shared engine reads."""
        own = self.without_preflight_settings()
        return ServingSettings.model_construct(
            engine=own.engine, embedded=own.embedded, vllm=own.vllm, drain_seconds=own.drain_seconds
        )

    def problems_with(self, params: GenerationParams) -> list[str]:
        """Returns a message for each of `params` that this engine would reject."""
        if self.engine == "vllm" and params.temperature > _VLLM_MAX_TEMPERATURE:
            rule = f"vLLM allows at most {_VLLM_MAX_TEMPERATURE}"
            return [f"generation_params.temperature is {params.temperature:g}: {rule}"]
        return []


class TokenizerChanges(FrozenModel):
    """The settings in which a LoRA's tokenizer differs from its base's. None stands for the base's."""

    chat_template: str | None = None
    special_tokens: dict[str, str] | None = None
    # The ids that end a reply besides the base's.
    end_tokens: tuple[int, ...] = ()


class PredictorConfig(FrozenModel):
    """A predictor's configuration, which `python -m serving` reads as JSON from `CONFIG_VARIABLE` on both targets."""

    name: str = "model"  # in URLs, and in a request's `model`
    model_name: str = "model"  # reported with each prediction
    revision: str = Field("none", pattern=r"^[!-~]*$")  # the endpoint's version, not a git revision
    formatter: Formatter = Formatter()
    reward_formatter: Formatter = Formatter()
    generation_params: GenerationParams = GenerationParams()
    serving: ServingSettings = ServingSettings()
    tokenizer_changes: TokenizerChanges = omitted_if(TokenizerChanges())
