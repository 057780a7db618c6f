"""Per-request overrides of a submission's sampling parameters. A request can ask for less work, never for more."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from serving.web.errors import HttpError, describe_validation_error
from submission.base_model import FrozenModel, Integer, Number
from submission.spec import GenerationParams, StopWord, TemplateKwargs


def max_items(setting: str, noun: str) -> BeforeValidator:
    """Returns a validator that refuses a list longer than a serving setting allows, before validating its items."""

    def check(value: Any, info: ValidationInfo) -> Any:
        limit = getattr(info.context, setting)
        if isinstance(value, list) and len(value) > limit:
            raise ValueError(f"has {len(value):,} {noun}, and the limit is {limit:,}")
        return value

    return BeforeValidator(check)


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class SamplingOverrides(FrozenModel):
    model_config = ConfigDict(extra="ignore")

    temperature: Number | None = None
    top_p: Number | None = None
    min_p: Number | None = None
    top_k: Integer | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    repetition_penalty: Number | None = None
    # -1 means no seed, even if the submission sets one.
    seed: Integer | None = None
    best_of: Integer | None = Field(None, ge=1)
    max_tokens: Integer | None = Field(None, ge=1)
    min_tokens: Integer | None = None
    # Added to the submission's stop words.
    stop: Annotated[Annotated[list[StopWord], Field(max_length=64)] | None, BeforeValidator(as_list)] = None
    ignore_eos: bool | None = None
    # Merged over the submission's. Only a model's own chat template uses them.
    chat_template_kwargs: TemplateKwargs | None = None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _reject_reserved_keys(cls, arguments: dict[str, Any] | None) -> dict[str, Any] | None:
        """Refuses keys that `apply_chat_template` interprets itself, which would do nothing as variables."""
        if reserved := [key for key in ("continue_final_message", "chat_template") if (arguments or {}).get(key)]:
            raise ValueError(f"cannot set {reserved[0]}, which is not a template variable")
        return arguments

    def apply_to(self, params: GenerationParams) -> GenerationParams:
        if self.best_of and self.best_of > params.best_of:
            raise HttpError(400, f"best_of is {self.best_of}, and this model makes at most {params.best_of}.")
        changes = self.model_dump(include=set(GenerationParams.model_fields), exclude_none=True)
        if self.seed is not None:
            changes["seed"] = None if self.seed == -1 else self.seed % 2**53  # into the range of `GenerationParams`
        if self.max_tokens:
            changes["max_output_tokens"] = min(self.max_tokens, params.max_output_tokens)
            changes.setdefault("min_tokens", min(self.max_tokens, params.min_tokens))
        try:
            params = GenerationParams.model_validate(params.model_dump() | changes) if changes else params
        except ValidationError as error:
            raise HttpError(400, describe_validation_error(error)) from None
        return params.model_copy(update={"stopping_words": (*params.stopping_words, *(self.stop or ()))})
