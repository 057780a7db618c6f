"""What the stress check measures, and the arithmetic over it. These models are the journal's stored format."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel

FailureKind = Literal["timeout", "connection", "http_status", "wrong_shape", "wrong_revision", "empty_reply"]

PERCENTILES = tuple(f"p{rank}" for rank in (5, *range(10, 100, 10), 95, 99))
PHASES = ("queue", "prefill", "decode", "reward")


class Result(BaseModel):
    """One request."""

    # Seconds into the attempt at which it was due, and from then to its last byte or its failure.
    start: float = 0
    seconds: float
    failure: FailureKind | None = None
    detail: str = ""
    retry_after: float = 0
    # Seconds in each of PHASES, by the predictor's own account.
    phases: dict[str, float] = {}
    prompt_tokens: int = 0
    completion_tokens: int = 0
    repetitive: bool = False
    # What the model itself needs for the winner's tokens. None from a predictor that does not say.
    bits: float | None = None
    reply_tokens: int = 0
    # Whether it fell into a loop, and the markup that it held.
    loops: bool = False
    leak: str = ""

    @property
    def is_error(self) -> bool:
        """A sound model says nothing now and then, so an empty reply is a failure that spends no error budget."""
        return self.failure not in (None, "empty_reply")


class Sample(BaseModel):
    message: str
    reply: str


class Quality(BaseModel):
    """Bits for each byte. A figure that was not measured, or is not finite, is None."""

    # Of the bot's words in the fixed dialogues, through the submission's formatter.
    bits_per_byte: float | None = None
    # The same through the model's own template, if the submission does not use it; and of the version before.
    own_template: float | None = None
    before: float | None = None
    # Whether the dialogues fit its window.
    fits: bool = True
    # Of the fixed text.
    plain: float | None = None


class Attempt(BaseModel):
    number: int
    planned: int
    seconds: float
    results: list[Result]
    samples: list[Sample] = []
    perplexity: float | None = None
    quality: Quality | None = None
    # The same requests again as streams, each with the seconds to its first token.
    streamed: list[Result] = []
    # Why it did not pass.
    problems: list[str] = []

    @property
    def passed(self) -> bool:
        return not self.problems


class Verdict(BaseModel):
    passed: bool
    text: str
    revision: str | None = None
    # Seconds allowed at each percentile.
    budgets: dict[str, float] = {}
    timeout: float
    max_perplexity: float | None = None
    # The other budgets in force, by their settings' names.
    rules: dict[str, float] = {}
    notes: list[str] = []
    # Mean seconds of a good reply in each phase.
    time_split: dict[str, float] = {}
    attempts: list[Attempt]

    def summary(self) -> dict[str, Any]:
        """The `stress` output of a stack, over all attempts. It has no null, which Pulumi would drop."""
        results = pooled(self.attempts)
        good = latencies(results)
        kinds = failures_by_kind(results)
        names = sorted({*PERCENTILES, *self.budgets}, key=rank_of)
        quality, first = self.attempts[-1].quality, latencies(streamed(self.attempts))
        summary = {
            "passed": self.passed,
            "attempts": len(self.attempts),
            "count": len(results),
            "failures": sum(kinds.values()),
            "failures_by_kind": kinds,
            "percentiles": {name: percentile(good, rank_of(name)) for name in names} if good else {},
            "mean": fmean(good) if good else None,
            "budgets": self.budgets,
            "time_split": self.time_split,
            "perplexity": self.attempts[-1].perplexity,
            "bits_per_byte": quality.bits_per_byte if quality else None,
            "reply_bits": bits_per_token(results),
            "first_token": {name: percentile(first, rank_of(name)) for name in ("p50", "p90")} if first else None,
            "text": self.text,
        }
        return {key: value for key, value in summary.items() if value is not None}


def rank_of(name: str) -> float:
    return float(name.removeprefix("p"))


def percentile(values: Sequence[float], rank: float) -> float:
    """By linear interpolation between the two nearest values, which is numpy's default too."""
    ordered = sorted(values)
    below, fraction = divmod((len(ordered) - 1) * rank / 100, 1)
    low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
    return low + (high - low) * fraction


def pooled(attempts: Iterable[Attempt]) -> list[Result]:
    return [result for attempt in attempts for result in attempt.results]


def streamed(attempts: Iterable[Attempt]) -> list[Result]:
    return [result for attempt in attempts for result in attempt.streamed]


def bits_per_token(results: Sequence[Result]) -> float | None:
    tokens = sum(result.reply_tokens for result in results)
    return sum(result.bits or 0 for result in results) / tokens if tokens else None


def latencies(results: Iterable[Result]) -> list[float]:
    """Failures never enter the figures: a quick refusal would flatter them, and a timeout only repeats a setting."""
    return [result.seconds for result in results if result.failure is None]


def failures_by_kind(results: Iterable[Result]) -> dict[str, int]:
    return dict(Counter(result.failure for result in results if result.failure).most_common())


def time_split(results: Iterable[Result]) -> dict[str, float]:
    """Mean seconds by phase. `other` is what the predictor did not account for, such as the network."""
    timed = [result for result in results if result.failure is None and result.phases]
    if not timed:
        return {}
    split = {phase: fmean(result.phases.get(phase, 0) for result in timed) for phase in PHASES}
    return {**split, "other": max(0, fmean(result.seconds for result in timed) - sum(split.values()))}
