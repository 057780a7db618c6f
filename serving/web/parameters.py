"""What one request may change of the submission's sampling. It can ask for less work, never for more."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from serving.web.errors import HttpError, describe
from submission.base_model import Model, Real, Whole
from submission.spec import Arguments, GenerationParams, StopWord


def at_most(setting: str, things: str) -> BeforeValidator:
    """Refuses a list longer than the serving setting allows, before its items are looked at."""

    def check(value: Any, info: ValidationInfo) -> Any:
        limit = getattr(info.context, setting)
        if isinstance(value, list) and len(value) > limit:
            raise ValueError(f"has {len(value):,} {things}, and the limit is {limit:,}")
        return value

    return BeforeValidator(check)


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Overrides(Model):
    model_config = ConfigDict(extra="ignore")

    temperature: Real | None = None
    top_p: Real | None = None
    min_p: Real | None = None
    top_k: Whole | None = None
    presence_penalty: Real | None = None
    frequency_penalty: Real | None = None
    repetition_penalty: Real | None = None
    # -1 is none, whatever the submission's.
    seed: Whole | None = None
    best_of: Whole | None = Field(None, ge=1)
    max_tokens: Whole | None = Field(None, ge=1)
    min_tokens: Whole | None = None
    # Added to the submission's stop words.
    stop: Annotated[Annotated[list[StopWord], Field(max_length=64)] | None, BeforeValidator(listed)] = None
    ignore_eos: bool | None = None
    # Over the submission's. The five templates have no use for them.
    chat_template_kwargs: Arguments | None = None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, arguments: dict[str, Any] | None) -> dict[str, Any] | None:
        """`apply_chat_template` acts on these itself, so as variables they would do nothing."""
        if taken := [key for key in ("continue_final_message", "chat_template") if (arguments or {}).get(key)]:
            raise ValueError(f"cannot set {taken[0]}, which is no variable of a template")
        return arguments

    def applied_to(self, params: GenerationParams) -> GenerationParams:
        if self.best_of and self.best_of > params.best_of:
            raise HttpError(400, f"best_of is {self.best_of}, and this model makes at most {params.best_of}.")
        changes = self.model_dump(include=set(GenerationParams.model_fields), exclude_none=True)
        if self.seed is not None:
            changes["seed"] = None if self.seed == -1 else self.seed % 2**53
        if self.max_tokens:
            changes["max_output_tokens"] = min(self.max_tokens, params.max_output_tokens)
            changes.setdefault("min_tokens", min(self.max_tokens, params.min_tokens))
        try:
            params = GenerationParams.model_validate(params.model_dump() | changes) if changes else params
        except ValidationError as error:
            raise HttpError(400, describe(error)) from None
        return params.model_copy(update={"stopping_words": (*params.stopping_words, *(self.stop or ()))})
