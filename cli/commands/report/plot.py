"""The geometry of the report's latency plot: a bar for each request, split by phase, and a line for each budget."""

import math
from dataclasses import dataclass

from checks.stress.messages import format_failure_kind, format_seconds
from checks.stress.results import PHASES, RequestResult, Verdict, all_results, latencies

# The page has the plot in both widths, so that its labels keep their size on a phone.
WIDTH, NARROW_WIDTH, HEIGHT = 600, 310, 230
LEFT, TOP, BOTTOM = 46, 14, 204

_MAX_BARS = 180
_MAX_BAR_WIDTH = 56
_LABEL_WIDTH, _LABEL_HEIGHT = 80, 13
# A budget over this multiple of the slowest reply would flatten the bars, so the legend names it instead.
_HEADROOM = 4


@dataclass(frozen=True)
class LatencyBar:
    x: float
    width: float
    title: str
    failed: bool
    # The phase, top and height of each part.
    parts: list[tuple[str, float, float]]


@dataclass(frozen=True)
class LatencyPlot:
    width: int
    bars: list[LatencyBar]
    # Each of these pairs a label with a position.
    ticks: list[tuple[str, float]]
    attempts: list[tuple[str, float]]
    # Each budget's label, the y of its line, and the y of the label.
    budgets: list[tuple[str, float, float]]
    right: float
    budgets_above: list[str]
    requests_per_bar: int


def latency_plot(verdict: Verdict, width: int = WIDTH) -> LatencyPlot:
    requests = all_results(verdict.attempts)
    slowest = max(latencies(requests), default=0) or max(verdict.budgets.values(), default=1)
    shown = {name: value for name, value in verdict.budgets.items() if value <= _HEADROOM * slowest}
    step = _round_step(max([slowest, *shown.values()]) / 4)
    steps = math.floor(max([slowest, *shown.values()]) / step) + 1
    scale = (BOTTOM - TOP) / (steps * step)

    group_size = math.ceil(len(requests) / _MAX_BARS) or 1
    groups = [_worst_per_group(attempt.results, group_size) for attempt in verdict.attempts]
    right = width - (_LABEL_WIDTH if shown else 0)
    slot = (right - LEFT) / max(sum(map(len, groups)), 1)
    results = [result for group in groups for result in group]
    starts = [LEFT + slot * sum(map(len, groups[:index])) for index in range(len(groups))]
    return LatencyPlot(
        width=width,
        bars=[_bar(result, LEFT + slot * (index + 0.5), slot, scale) for index, result in enumerate(results)],
        ticks=[(f"{index * step:g} s", BOTTOM - index * step * scale) for index in range(steps + 1)],
        budgets=_budget_lines(shown, scale),
        right=right,
        attempts=[(f"attempt {a.number}", x) for a, x in zip(verdict.attempts, starts, strict=True)],
        budgets_above=[f"{name} {value:g} s" for name, value in verdict.budgets.items() if name not in shown],
        requests_per_bar=group_size,
    )


def _budget_lines(budgets: dict[str, float], scale: float) -> list[tuple[str, float, float]]:
    """Places the lines from the top down, and keeps each label clear of the one above."""
    lines: list[tuple[str, float, float]] = []
    for name, value in sorted(budgets.items(), key=lambda budget: -budget[1]):
        y = BOTTOM - value * scale
        lines.append((f"{name} ≤ {value:g} s", y, max(y, lines[-1][2] + _LABEL_HEIGHT) if lines else y))
    return lines


def _round_step(minimum: float) -> float:
    power = 10.0 ** math.floor(math.log10(minimum))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= minimum)


def _worst_per_group(results: list[RequestResult], group_size: int) -> list[RequestResult]:
    groups = (results[start : start + group_size] for start in range(0, len(results), group_size))
    return [max(group, key=lambda result: (result.failure is not None, result.seconds)) for group in groups]


def _bar(result: RequestResult, middle: float, slot: float, scale: float) -> LatencyBar:
    width = min(0.72 * slot, _MAX_BAR_WIDTH)
    if result.failure:
        # A failure has no latency, so its bar has the full height.
        title = f"{format_failure_kind(result.failure)} after {format_seconds(result.seconds)}. {result.detail}"
        return LatencyBar(middle - width / 2, width, title, True, [("failed", TOP, BOTTOM - TOP)])
    parts, below = [], 0.0
    for phase in (*PHASES, "other"):
        remaining = result.seconds - below
        spent = remaining if phase == "other" else min(result.phases.get(phase, 0), remaining)
        below += spent
        if spent > 0:
            parts.append((phase, BOTTOM - below * scale, spent * scale))
    title = f"{format_seconds(result.seconds)}: {result.prompt_tokens} tokens in, {result.completion_tokens} out"
    return LatencyBar(middle - width / 2, width, title, False, parts)
