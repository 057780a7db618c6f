"""The platform file's `spares` section."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from submission.ages import Age, parse_duration
from submission.base_model import FrozenModel, Integer
from submission.names import matches_pattern
from submission.stored import skip_validation

# A spare is not taken this close to its end, and so must live longer.
EXPIRY_MARGIN_SECONDS = 20


class SpareRule(FrozenModel):
    """How many idle engines are kept for some shapes of model. Each holds its GPUs."""

    shape: str = Field(
        "*", min_length=1, description="A pattern for the shape that `check` prints, such as `llama-8b-*`."
    )
    min: Integer = Field(0, ge=0, le=100, description="Spares that are started ahead, after a model of the shape.")
    max: Integer | None = Field(
        None, ge=0, le=100, description="The most spares, with released engines; by default `min` + 1."
    )
    lifetime: Age = Field("30m", description="A spare that no model has taken ends after this long.")

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if self.effective_max < self.min:
            raise ValueError(f"has a max of {self.max}, which is below its min of {self.min}")
        if self.lifetime_seconds <= EXPIRY_MARGIN_SECONDS:
            raise ValueError(f"has a lifetime of {self.lifetime}, and a spare needs more than {EXPIRY_MARGIN_SECONDS}s")
        return self

    @property
    def effective_max(self) -> int:
        return self.min + 1 if self.max is None else self.max

    @property
    def lifetime_seconds(self) -> float:
        return parse_duration(self.lifetime)

    def matches(self, shape: str) -> bool:
        return matches_pattern(shape, self.shape.strip())


class SparePool(FrozenModel):
    """The engines that can stand in for each other, and the operator's rule for their spares."""

    # A hash of the shape, and of all else that makes an engine's identity.
    key: str
    shape: str
    rule: SpareRule
    # One replica's hardware in words, and its number of GPUs.
    hardware: str
    gpus: int
    gpu_cap: int | None = None


# A later release may have written it.
StoredPool = Annotated[SparePool, skip_validation(SparePool)]
