"""The platform file's `gate` section: what an endpoint must show before it gets traffic."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from submission.documents import read_text
from submission.errors import SlipwayError
from submission.model import Model, Real, Whole
from submission.prompt import Conversation

# Laid under the operator's own settings on the local target, where two busy cores must still pass, and soon.
# A predictor is ready only once it has generated text, so a single process needs no further warm-up.
LOCAL_DEFAULTS: dict[str, Any] = {"requests": 3, "warmup": 0, "timeout": 300, "latency": {"p90": 180}}

_PERCENTILE = re.compile(r"p(\d{1,3}(?:\.\d{1,3})?)", re.ASCII)
_PROBLEMS_SHOWN = 5

Seconds = Annotated[Real, Field(gt=0, le=3600)]


class Gate(Model):
    """The stress check. A change reruns the check and nothing else."""

    concurrency: Whole = Field(1, ge=1, le=512, description="Requests in flight; each reply starts the next.")
    requests: Whole = Field(
        20,
        ge=1,
        le=10_000,
        validate_default=True,
        description="Measured in each attempt; never fewer than concurrency.",
    )
    warmup: Whole = Field(1, ge=0, le=1000, description="Requests sent before the first attempt and not measured.")
    rate: Real | None = Field(
        None,
        ge=0.001,
        le=1000,
        description="Requests a second, sent on schedule whether or not earlier ones are answered. "
        "Latency then counts from the scheduled time. Use it in place of concurrency.",
    )
    timeout: Seconds = Field(12.0, description="Seconds for a whole request, up to the last byte of its reply.")
    attempts: Whole = Field(3, ge=1, le=20, description="Latency is judged over all attempts so far.")
    pause: Real = Field(1.0, ge=0, le=600, description="Seconds between attempts; a Retry-After can lengthen it.")
    max_error_rate: Real = Field(
        0.0, ge=0, lt=1, description="The share of an attempt's requests that may fail; 0.05 allows one in 20."
    )
    latency: dict[str, Seconds] = Field(
        {"p90": 5.0}, description="Seconds allowed at each percentile, such as {p50: 2.0, p99.9: 8}. {} sets none."
    )
    max_perplexity: Real | None = Field(
        100.0, gt=1, description="The highest perplexity on a fixed English text. null turns the rule off."
    )
    max_degenerate_rate: Real | None = Field(
        0.8, ge=0, lt=1, description="The share of replies that may be empty or repeat one token. null turns it off."
    )
    conversations: tuple[Conversation, ...] | None = Field(
        None,
        min_length=1,
        description="A JSON Lines file of :predict instances, relative to the platform file. Default: built-in ones.",
    )

    @property
    def allowed_errors(self) -> int:
        # 0.29 * 100 is 28.999999999999996.
        return min(math.floor(round(self.max_error_rate * self.requests, 6)), self.requests - 1)

    @field_validator("latency", mode="before", json_schema_input_type=dict[str, Seconds] | None)
    @classmethod
    def _keys_are_percentiles(cls, budgets: object) -> object:
        if budgets is None:
            return {}
        if not isinstance(budgets, dict):
            raise ValueError("must give seconds for each percentile, such as {p50: 2.0, p90: 5.0}")
        by_rank = {_rank(key): seconds for key, seconds in budgets.items()}
        if len(by_rank) < len(budgets):
            raise ValueError("names one percentile twice")
        return {f"p{rank:g}": by_rank[rank] for rank in sorted(by_rank)}

    @field_validator("conversations", mode="before", json_schema_input_type=str | list[Conversation] | None)
    @classmethod
    def _file_becomes_its_content(cls, value: object, info: ValidationInfo) -> object:
        """So that an edit of the file reruns the check, and a recorded gate needs no file."""
        if not isinstance(value, str):
            return value
        if not value or not value.isprintable():
            raise ValueError("must be the path of a JSON Lines file")
        beside: Path = (info.context or {}).get("beside") or Path.cwd()
        return _read_conversations(Path.home() / value[2:] if value.startswith("~/") else beside / value)

    @field_validator("requests")
    @classmethod
    def _a_request_for_every_sender(cls, requests: int, info: ValidationInfo) -> int:
        """Too few is no error, because `requests` may be a default that the operator never wrote."""
        return max(requests, int(info.data.get("concurrency", 1)))

    @model_validator(mode="after")
    def _one_way_of_pacing(self) -> Self:
        if self.rate is not None and self.concurrency != 1:
            raise ValueError("sets both rate and concurrency: at a fixed rate nothing waits for a reply, so keep one")
        return self


def _rank(key: object) -> float:
    match = _PERCENTILE.fullmatch(key) if isinstance(key, str) else None
    if not match or not 0 < float(match[1]) <= 100:
        raise ValueError(f"has the key {key!r}, but a percentile is written like p50, p99.9 or p100")
    return float(match[1])


def _read_conversations(path: Path) -> list[Conversation]:
    try:
        text = read_text(path)
    except SlipwayError as error:
        raise ValueError(f"cannot be used: {error}") from None
    conversations, problems = [], []
    # Not splitlines(): a JSON string may hold U+2028 and its like as they are.
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            if line.strip():
                conversations.append(Conversation.model_validate_json(line))
        except ValidationError as error:
            problems.append(f"line {number}: {_problem(error)}")
    if problems:
        more = [f"and {len(problems) - _PROBLEMS_SHOWN} more"] if len(problems) > _PROBLEMS_SHOWN else []
        raise ValueError(f"must hold one conversation a line, but at {'; '.join(problems[:_PROBLEMS_SHOWN] + more)}")
    if not conversations:
        raise ValueError("holds no conversation")
    return conversations


def _problem(error: ValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return f"not JSON ({first['ctx']['error'].replace('line 1 ', '')})"
    field = ".".join(str(part) for part in first["loc"])
    if first["type"] == "extra_forbidden":
        return f"{field[:60]!r} is not one of {', '.join(Conversation.model_fields)}"
    return f"{field}: {first['msg'].lower()}" if field else "not a JSON object"
