"""The platform file's `gate` section: the stress check that an endpoint must pass before it gets traffic."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from submission.base_model import FrozenModel, Integer, Number, omitted_if
from submission.prompts.conversation_files import OpenAIConversation, parse_conversation, read_conversations
from submission.prompts.prompt import Conversation

# The defaults on the local target, where two busy cores must still pass, and quickly.
# A predictor is ready only once it has generated text, so a single process needs no further warm-up.
LOCAL_DEFAULTS: dict[str, Any] = {"requests": 3, "warmup": 0, "timeout": 300, "latency": {"p90": 180}}

# The budgets that `auto` means while max_perplexity is on. `python -m benchmarks.gate` measures their accuracy.
QUALITY_RULES = {
    "max_bits_per_byte": 0.9,
    "max_quality_loss": 0.25,
    "round_trip": True,
    "max_reply_bits": 6.0,
    "max_leak_rate": 0.4,
    "max_loop_rate": 0.6,
}

_PERCENTILE = re.compile(r"p(\d{1,3}(?:\.\d{1,3})?)", re.ASCII)

Seconds = Annotated[Number, Field(gt=0, le=3600)]
Auto = Literal["auto"]
_Bits = Annotated[Number, Field(gt=0)]
_Share = Annotated[Number, Field(ge=0, lt=1)]


class Gate(FrozenModel):
    """The stress check. A change reruns the check and nothing else."""

    concurrency: Integer = Field(1, ge=1, le=512, description="Requests in flight.")
    requests: Integer = Field(
        20, ge=1, le=10_000, validate_default=True, description="Measured requests per attempt; at least `concurrency`."
    )
    warmup: Integer = Field(1, ge=0, le=1000, description="Unmeasured first requests.")
    rate: Number | None = Field(None, ge=0.001, le=1000, description="Requests per second, instead of `concurrency`.")
    timeout: Seconds = Field(12.0, description="Seconds for a whole request.")
    attempts: Integer = Field(3, ge=1, le=20, description="The most attempts before the check fails.")
    pause: Number = Field(1.0, ge=0, le=600, description="Seconds between attempts.")
    max_error_rate: Number = Field(0.0, ge=0, lt=1, description="The share of an attempt's requests that may fail.")
    latency: dict[str, Seconds] = Field({"p90": 5.0}, description="Seconds allowed at each percentile.")
    max_perplexity: Number | None = Field(
        100.0, gt=1, description="Limits perplexity on English text; null also disables `auto` rules."
    )
    max_degenerate_rate: Number | None = Field(
        0.8, ge=0, lt=1, description="Limits the share of empty or repetitive replies."
    )
    max_bits_per_byte: _Bits | Auto | None = omitted_if("auto", "Limits bits per byte on fixed dialogues.")
    max_quality_loss: Annotated[Number, Field(ge=0)] | Auto | None = omitted_if(
        "auto", "Limits an update's relative rise in bits per byte."
    )
    round_trip: bool | Auto | None = omitted_if("auto", "Requires the tokenizer to reproduce a text.")
    max_reply_bits: _Bits | Auto | None = omitted_if("auto", "Limits bits per token of the model's replies.")
    max_leak_rate: _Share | Auto | None = omitted_if("auto", "Limits the share of replies with template markup.")
    max_loop_rate: _Share | Auto | None = omitted_if("auto", "Limits the share of looping replies.")
    first_token: dict[str, Seconds] = omitted_if({}, "Seconds to the first token, by percentile.")
    conversations: tuple[Conversation, ...] | None = Field(
        None, min_length=1, description="A file of conversations that replace the built-in ones."
    )

    @property
    def allowed_errors(self) -> int:
        # Rounded first, since 0.29 * 100 is 28.999999999999996.
        return min(math.floor(round(self.max_error_rate * self.requests, 6)), self.requests - 1)

    def quality_budget(self, name: str) -> float | None:
        """Returns the budget of one of `QUALITY_RULES`, or None if that rule is off."""
        value = getattr(self, name)
        if value == "auto":
            return None if self.max_perplexity is None else QUALITY_RULES[name]
        return None if value is None or value is False else float(value)

    @property
    def has_quality_rules(self) -> bool:
        """Returns whether any of `QUALITY_RULES` is on. A predictor of the first release cannot measure those."""
        return any(self.quality_budget(name) is not None for name in QUALITY_RULES)

    @field_validator(*QUALITY_RULES, mode="wrap")
    @classmethod
    def _report_first_error(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """Drops the second error of the union, which would say that a wrong number is not `auto` either."""
        try:
            return validate(value)
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Input ").removeprefix("Value error, ")) from None

    @field_validator("latency", "first_token", mode="before", json_schema_input_type=dict[str, Seconds] | None)
    @classmethod
    def _normalize_percentiles(cls, budgets: object) -> object:
        if budgets is None:
            return {}
        if not isinstance(budgets, dict):
            raise ValueError("must give seconds for each percentile, such as {p50: 2.0, p90: 5.0}")
        by_rank = {_parse_percentile(key): seconds for key, seconds in budgets.items()}
        if len(by_rank) < len(budgets):
            raise ValueError("names one percentile twice")
        return {f"p{rank:g}": by_rank[rank] for rank in sorted(by_rank)}

    @field_validator(
        "conversations", mode="before", json_schema_input_type=str | list[Conversation | OpenAIConversation] | None
    )
    @classmethod
    def _load_conversations(cls, value: object, info: ValidationInfo) -> object:
        """Replaces a path with the file's content, so that an edit reruns the check and a stored gate needs no file."""
        if isinstance(value, list):
            return [parse_conversation(c) if isinstance(c, dict) and "messages" in c else c for c in value]
        if not isinstance(value, str):
            return value
        if not value or not value.isprintable():
            raise ValueError("must be the path of a JSON Lines file")
        beside: Path = (info.context or {}).get("beside") or Path.cwd()
        return read_conversations(Path.home() / value[2:] if value.startswith("~/") else beside / value)

    @field_validator("requests")
    @classmethod
    def _at_least_concurrency(cls, requests: int, info: ValidationInfo) -> int:
        """Increases too low a number instead of refusing it, since it may be a default that nobody wrote."""
        return max(requests, int(info.data.get("concurrency", 1)))

    @model_validator(mode="after")
    def _reject_rate_with_concurrency(self) -> Self:
        if self.rate is not None and self.concurrency != 1:
            raise ValueError("sets both rate and concurrency: at a fixed rate nothing waits for a reply, so keep one")
        return self

    def for_traffic(self) -> Self:
        """Returns a gate of errors and latency alone, for models whose quality was checked when they were deployed."""
        unchecked: dict[str, object] = dict.fromkeys([*QUALITY_RULES, "max_perplexity", "max_degenerate_rate"])
        return self.model_copy(update=unchecked | {"first_token": {}})


def _parse_percentile(key: object) -> float:
    match = _PERCENTILE.fullmatch(key) if isinstance(key, str) else None
    if not match or not 0 < float(match[1]) <= 100:
        raise ValueError(f"has the key {key!r}, but a percentile is written like p50, p99.9 or p100")
    return float(match[1])
