"""The geometry of the report's latency plot: one bar a request, split by phase, under the budgets' lines."""

import math
from dataclasses import dataclass

from checks.stress.messages import format_failure_kind, format_seconds
from checks.stress.results import PHASES, RequestResult, Verdict, all_results, latencies

WIDTH, HEIGHT = 600, 230
LEFT, TOP, BOTTOM = 46, 14, 204

_MOST_BARS = 180
_WIDEST_BAR = 56
_LABEL_WIDTH, _LABEL_HEIGHT = 80, 13
# A budget further than this above the slowest reply would flatten the bars; it is named above the plot instead.
_HEADROOM = 4


@dataclass(frozen=True)
class Bar:
    x: float
    width: float
    title: str
    failed: bool
    # The phase, top and height of each part.
    parts: list[tuple[str, float, float]]


@dataclass(frozen=True)
class Plot:
    bars: list[Bar]
    # Each of these pairs a label with a position.
    ticks: list[tuple[str, float]]
    attempts: list[tuple[str, float]]
    # A label, the height of its line and its own.
    budgets: list[tuple[str, float, float]]
    right: float
    budgets_above: list[str]
    requests_per_bar: int


def plot(verdict: Verdict) -> Plot:
    everything = all_results(verdict.attempts)
    slowest = max(latencies(everything), default=0) or max(verdict.budgets.values(), default=1)
    shown = {name: value for name, value in verdict.budgets.items() if value <= _HEADROOM * slowest}
    step = _round_step(max([slowest, *shown.values()]) / 4)
    steps = math.floor(max([slowest, *shown.values()]) / step) + 1
    scale = (BOTTOM - TOP) / (steps * step)

    size = math.ceil(len(everything) / _MOST_BARS) or 1
    groups = [_worst_of_each(attempt.results, size) for attempt in verdict.attempts]
    right = WIDTH - (_LABEL_WIDTH if shown else 0)
    slot = (right - LEFT) / max(sum(map(len, groups)), 1)
    results = [result for group in groups for result in group]
    starts = [LEFT + slot * sum(map(len, groups[:index])) for index in range(len(groups))]
    return Plot(
        bars=[_bar(result, LEFT + slot * (index + 0.5), slot, scale) for index, result in enumerate(results)],
        ticks=[(f"{index * step:g} s", BOTTOM - index * step * scale) for index in range(steps + 1)],
        budgets=_budget_lines(shown, scale),
        right=right,
        attempts=[(f"attempt {a.number}", x) for a, x in zip(verdict.attempts, starts, strict=True)],
        budgets_above=[f"{name} {value:g} s" for name, value in verdict.budgets.items() if name not in shown],
        requests_per_bar=size,
    )


def _budget_lines(budgets: dict[str, float], scale: float) -> list[tuple[str, float, float]]:
    """From the top down, with each label kept clear of the one above."""
    lines: list[tuple[str, float, float]] = []
    for name, value in sorted(budgets.items(), key=lambda budget: -budget[1]):
        y = BOTTOM - value * scale
        lines.append((f"{name} ≤ {value:g} s", y, max(y, lines[-1][2] + _LABEL_HEIGHT) if lines else y))
    return lines


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def _worst_of_each(results: list[RequestResult], size: int) -> list[RequestResult]:
    groups = (results[start : start + size] for start in range(0, len(results), size))
    return [max(group, key=lambda result: (result.failure is not None, result.seconds)) for group in groups]


def _bar(result: RequestResult, middle: float, slot: float, scale: float) -> Bar:
    width = min(0.72 * slot, _WIDEST_BAR)
    if result.failure:
        # A failure has no latency, so its mark has no height to read.
        title = f"{format_failure_kind(result.failure)} after {format_seconds(result.seconds)}. {result.detail}"
        return Bar(middle - width / 2, width, title, True, [("failed", TOP, BOTTOM - TOP)])
    parts, below = [], 0.0
    for phase in (*PHASES, "other"):
        left = result.seconds - below
        spent = left if phase == "other" else min(result.phases.get(phase, 0), left)
        below += spent
        if spent > 0:
            parts.append((phase, BOTTOM - below * scale, spent * scale))
    title = f"{format_seconds(result.seconds)}: {result.prompt_tokens} tokens in, {result.completion_tokens} out"
    return Bar(middle - width / 2, width, title, False, parts)
