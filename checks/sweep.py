"""Raises the concurrency to find the highest throughput that stays within the gate's budgets."""

from collections.abc import Callable

from pydantic import BaseModel

from checks.client import Endpoint
from checks.results import latencies
from checks.stress import run_gate
from submission.gate import Gate
from submission.spec import GenerationParams

# Every sender goes round this often at least, so that a level measures a steady state and not only its first wave.
_ROUNDS = 4
# More concurrency must bring this much more throughput to count as a gain.
_GAIN = 1.05


class Level(BaseModel):
    concurrency: int
    passed: bool
    requests: int
    failures: int
    replies_per_second: float
    tokens_per_second: float
    percentiles: dict[str, float]
    problems: list[str]


class Sweep(BaseModel):
    levels: list[Level]
    # The level with the highest throughput among those within budget.
    best: Level | None


def sweep(
    endpoint: Endpoint,
    gate: Gate,
    params: GenerationParams,
    highest: int,
    on_level: Callable[[Level], None] = lambda _: None,
) -> Sweep:
    levels: list[Level] = []
    while concurrency := next_concurrency(levels, highest):
        levels.append(_measure(endpoint, gate, params, concurrency, warmup=0 if levels else gate.warmup))
        on_level(levels[-1])
    best = max((level for level in levels if level.passed), key=lambda level: level.replies_per_second, default=None)
    return Sweep(levels=sorted(levels, key=lambda level: level.concurrency), best=best)


def next_concurrency(levels: list[Level], highest: int) -> int | None:
    """Doubles until a level fails, then bisects. It ends when two levels in a row within budget gained nothing."""
    if not levels:
        return 1
    rates = [level.replies_per_second for level in levels if level.passed]
    if not rates or (len(rates) > 2 and max(rates[-2:]) < _GAIN * max(rates[:-2])):
        return None
    good = max(level.concurrency for level in levels if level.passed)
    bad = min((level.concurrency for level in levels if not level.passed), default=None)
    following = min(2 * good, highest) if bad is None else (good + bad) // 2
    return following if following > good else None


def _measure(endpoint: Endpoint, gate: Gate, params: GenerationParams, concurrency: int, warmup: int) -> Level:
    load = {"concurrency": concurrency, "rate": None, "requests": max(gate.requests, _ROUNDS * concurrency)}
    once = gate.model_copy(update={**load, "warmup": warmup, "attempts": 1, "max_perplexity": None})
    verdict = run_gate(endpoint, once, params)
    attempt, summary = verdict.attempts[0], verdict.summary()
    return Level(
        concurrency=concurrency,
        passed=verdict.passed,
        requests=summary["count"],
        failures=summary["failures"],
        replies_per_second=len(latencies(attempt.results)) / attempt.seconds,
        tokens_per_second=sum(result.completion_tokens for result in attempt.results) / attempt.seconds,
        percentiles=summary["percentiles"],
        problems=attempt.problems,
    )
