"""The results of the stress check, and statistics over them. The journal stores these classes' fields by name."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from checks.responses import FailureKind

PERCENTILES = tuple(f"p{rank}" for rank in (5, *range(10, 100, 10), 95, 99))
PHASES = ("queue", "prefill", "decode", "reward")


class RequestResult(BaseModel):
    """The measurements of one request."""

    # When it was scheduled, in seconds since the attempt began, and the seconds from then to its last byte or failure.
    start: float = 0
    seconds: float
    failure: FailureKind | None = None
    detail: str = ""
    retry_after: float = 0
    # Seconds in each of PHASES, as the predictor reports them.
    phases: dict[str, float] = {}
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # True if the reply is almost nothing but one repeated fragment.
    repetitive: bool = False
    # The negative log-likelihood of the reply's `reply_tokens`, in bits. Older predictors do not report it.
    bits: float | None = None
    reply_tokens: int = 0
    # True if a large part of the reply repeats; and any template or tokenizer markup found in the reply.
    loops: bool = False
    leak: str = ""

    @property
    def is_error(self) -> bool:
        """Returns True for any failure but an empty reply, which even a healthy model gives now and then."""
        return self.failure not in (None, "empty_reply")


class SampleReply(BaseModel):
    message: str
    reply: str


class QualityScores(BaseModel):
    """A model's bits per byte on the fixed texts; lower is better. None means not measured, or not finite."""

    # The bot's messages in the fixed dialogues, rendered with the submission's formatter.
    bits_per_byte: float | None = None
    # Those messages rendered with the model's own chat template, if the submission does not use it.
    own_template: float | None = None
    # The `bits_per_byte` of the version that this one replaces.
    before: float | None = None
    # False if the dialogues do not fit max_input_tokens, or the templates alter them.
    fits: bool = True
    # The fixed plain text, with no template.
    plain: float | None = None


class Attempt(BaseModel):
    """One round of `planned` requests. It passed if it has no `problems`."""

    number: int
    planned: int
    seconds: float
    results: list[RequestResult]
    samples: list[SampleReply] = []
    perplexity: float | None = None
    quality: QualityScores | None = None
    # The requests repeated as streams. Their `seconds` are the time to the first token.
    streamed: list[RequestResult] = []
    problems: list[str] = []

    @property
    def passed(self) -> bool:
        return not self.problems


class Note(NamedTuple):
    """A remark that comes with a verdict, and does not affect it."""

    text: str
    level: Literal["note", "warning"] = "note"

    def __str__(self) -> str:
        return f"{self.level.capitalize()}: {self.text}"


class Verdict(BaseModel):
    """The outcome of a whole stress check."""

    passed: bool
    text: str
    revision: str | None = None
    # Seconds allowed at each percentile.
    budgets: dict[str, float] = {}
    timeout: float
    max_perplexity: float | None = None
    # The quality budgets in force, by the name of the gate's setting.
    rules: dict[str, float] = {}
    notes: list[str] = []
    # Mean seconds of a successful request in each phase.
    time_split: dict[str, float] = {}
    attempts: list[Attempt]
    # The two parts of `text`, for showing them separately. Earlier releases stored neither.
    conclusion: str = ""
    remarks: list[Note] = []

    def summary(self) -> dict[str, Any]:
        """Returns a stack's `stress` output, over all attempts. It omits nulls, which Pulumi would drop."""
        results = all_results(self.attempts)
        durations = latencies(results)
        kinds = failures_by_kind(results)
        names = sorted({*PERCENTILES, *self.budgets}, key=percentile_rank)
        quality = self.attempts[-1].quality
        summary = {
            "passed": self.passed,
            "attempts": len(self.attempts),
            "count": len(results),
            "failures": sum(kinds.values()),
            "failures_by_kind": kinds,
            "percentiles": percentiles(results, names),
            "mean": fmean(durations) if durations else None,
            "budgets": self.budgets,
            "time_split": self.time_split,
            "perplexity": self.attempts[-1].perplexity,
            "bits_per_byte": quality.bits_per_byte if quality else None,
            "reply_bits": bits_per_token(results),
            "first_token": percentiles(all_streamed_results(self.attempts), ("p50", "p90")) or None,
            "text": self.text,
        }
        return {key: value for key, value in summary.items() if value is not None}


def percentile_rank(name: str) -> float:
    return float(name.removeprefix("p"))


def percentile(values: Sequence[float], rank: float) -> float:
    """Interpolates linearly between the two nearest values, as numpy does by default."""
    ordered = sorted(values)
    below, fraction = divmod((len(ordered) - 1) * rank / 100, 1)
    low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
    return low + (high - low) * fraction


def percentiles(results: Iterable[RequestResult], names: Iterable[str]) -> dict[str, float]:
    """Returns the latency at each percentile, named like `p90`. It is empty if no request succeeded."""
    values = latencies(results)
    return {name: percentile(values, percentile_rank(name)) for name in names if values}


def all_results(attempts: Iterable[Attempt]) -> list[RequestResult]:
    return [result for attempt in attempts for result in attempt.results]


def all_streamed_results(attempts: Iterable[Attempt]) -> list[RequestResult]:
    return [result for attempt in attempts for result in attempt.streamed]


def bits_per_token(results: Sequence[RequestResult]) -> float | None:
    tokens = sum(result.reply_tokens for result in results)
    return sum(result.bits or 0 for result in results) / tokens if tokens else None


def latencies(results: Iterable[RequestResult]) -> list[float]:
    """Returns the latencies of successes. A fast error would lower them, and a timeout is not a measurement."""
    return [result.seconds for result in results if result.failure is None]


def failures_by_kind(results: Iterable[RequestResult]) -> dict[str, int]:
    return dict(Counter(result.failure for result in results if result.failure).most_common())


def time_split(results: Iterable[RequestResult]) -> dict[str, float]:
    """Returns the mean seconds by phase. `other` is time that the predictor did not report, such as the network's."""
    timed = [result for result in results if result.failure is None and result.phases]
    if not timed:
        return {}
    split = {phase: fmean(result.phases.get(phase, 0) for result in timed) for phase in PHASES}
    return {**split, "other": max(0, fmean(result.seconds for result in timed) - sum(split.values()))}
