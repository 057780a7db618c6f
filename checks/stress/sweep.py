"""A concurrency sweep, which finds the highest throughput that stays within the stress check's budgets."""

from collections.abc import Callable

from pydantic import BaseModel

from checks.client import HttpEndpoint
from checks.stress.messages import format_seconds
from checks.stress.results import latencies, percentile_rank
from checks.stress.runner import run_gate
from submission.settings.gate import QUALITY_RULES, Gate
from submission.spec import GenerationParams

# Each concurrent sender makes at least this many requests, so that a level measures a steady state.
_MIN_REQUESTS_PER_SENDER = 4
# More concurrency must bring this factor of throughput to count as a gain.
_MIN_GAIN = 1.05


class SweepLevel(BaseModel):
    """The measurements at one concurrency."""

    concurrency: int
    passed: bool
    requests: int
    failures: int
    replies_per_second: float
    tokens_per_second: float
    percentiles: dict[str, float]
    problems: list[str]


class SweepResult(BaseModel):
    levels: list[SweepLevel]
    # The level with the highest throughput among those within budget.
    best: SweepLevel | None

    def table(self, budgeted: list[str]) -> list[str]:
        names = sorted({"p50", *budgeted}, key=percentile_rank)
        rows = [["concurrency", "requests", "failed", "replies/s", "tokens/s", *names, "budget"]]
        for level in self.levels:
            counts = map(str, (level.concurrency, level.requests, level.failures))
            rates = (f"{level.replies_per_second:.2f}", f"{level.tokens_per_second:.0f}")
            percentile_cells = (format_seconds(level.percentiles[name]) if level.percentiles else "-" for name in names)
            rows.append([*counts, *rates, *percentile_cells, "within" if level.passed else "missed"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        if self.best is None:
            return [*lines, "", f"Not even one request at a time is within budget. {self.levels[0].problems[0]}"]
        rate = f"{self.best.replies_per_second:.2f} replies a second"
        return [*lines, "", f"The highest throughput within budget is {rate}, at concurrency {self.best.concurrency}."]


def run_sweep(
    endpoint: HttpEndpoint,
    gate: Gate,
    params: GenerationParams,
    max_concurrency: int,
    on_level: Callable[[SweepLevel], None] = lambda _: None,
) -> SweepResult:
    levels: list[SweepLevel] = []
    while concurrency := next_concurrency(levels, max_concurrency):
        levels.append(_measure_level(endpoint, gate, params, concurrency, warmup=0 if levels else gate.warmup))
        on_level(levels[-1])
    best = max((level for level in levels if level.passed), key=lambda level: level.replies_per_second, default=None)
    return SweepResult(levels=sorted(levels, key=lambda level: level.concurrency), best=best)


def next_concurrency(levels: list[SweepLevel], max_concurrency: int) -> int | None:
    """Doubles until a level fails, then bisects. Returns None when done, or if two passing levels gained nothing."""
    if not levels:
        return 1
    rates = [level.replies_per_second for level in levels if level.passed]
    if not rates or (len(rates) > 2 and max(rates[-2:]) < _MIN_GAIN * max(rates[:-2])):
        return None
    passed = max(level.concurrency for level in levels if level.passed)
    failed = min((level.concurrency for level in levels if not level.passed), default=None)
    following = min(2 * passed, max_concurrency) if failed is None else (passed + failed) // 2
    return following if following > passed else None


def _measure_level(
    endpoint: HttpEndpoint, gate: Gate, params: GenerationParams, concurrency: int, warmup: int
) -> SweepLevel:
    requests = max(gate.requests, _MIN_REQUESTS_PER_SENDER * concurrency)
    load = {"concurrency": concurrency, "rate": None, "requests": requests}
    no_quality_rules = dict.fromkeys(("max_perplexity", *QUALITY_RULES))
    single_attempt = gate.model_copy(update={**load, **no_quality_rules, "warmup": warmup, "attempts": 1})
    verdict = run_gate(endpoint, single_attempt, params)
    attempt, summary = verdict.attempts[0], verdict.summary()
    return SweepLevel(
        concurrency=concurrency,
        passed=verdict.passed,
        requests=summary["count"],
        failures=summary["failures"],
        replies_per_second=len(latencies(attempt.results)) / attempt.seconds,
        tokens_per_second=sum(result.completion_tokens for result in attempt.results) / attempt.seconds,
        percentiles=summary["percentiles"],
        problems=attempt.problems,
    )
