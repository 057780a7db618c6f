"""A stack's `stress` output as plain lines."""

from collections.abc import Mapping
from typing import Any

from checks.explain import counted, kind_name, seconds, split_text
from checks.results import rank_of

_WIDTH = 80
_LABEL = 7


def table(summary: Mapping[str, Any]) -> list[str]:
    """Pulumi hands back integers as floats and keys in any order."""
    kinds = summary.get("failures_by_kind") or {}
    heading = f"{counted(int(summary.get('count', 0)), 'request')}, {int(summary.get('failures', 0))} failed"
    if kinds:
        heading += f" ({', '.join(f'{kind_name(kind)} ×{int(kinds[kind])}' for kind in sorted(kinds))})"
    if summary.get("attempts", 1) > 1:
        heading += f", in {int(summary['attempts'])} attempts"
    if summary.get("perplexity") is not None:
        heading += f"; perplexity {summary['perplexity']:.1f}"
    if summary.get("bits_per_byte") is not None:
        heading += f"; {summary['bits_per_byte']:.3f} bits/byte"
    if not summary.get("percentiles"):
        return [heading, "no good reply, so no latencies"]
    split = summary.get("time_split") or {}
    largest_first = {phase: split[phase] for phase in sorted(split, key=lambda phase: -split[phase])}
    mean = f"mean {seconds(summary['mean'])}" + (f": {split_text(largest_first)}" if split else "")
    return [heading, *_grid(summary), mean]


def _grid(summary: Mapping[str, Any]) -> list[str]:
    percentiles, budgets = summary["percentiles"], summary.get("budgets") or {}
    figures = {name: percentiles[name] for name in sorted(percentiles, key=rank_of)}
    columns = [
        (name, _figure(value), f"{budgets[name]:g}" if name in budgets else "") for name, value in figures.items()
    ]
    blocks = [["".ljust(_LABEL), "seconds", "budget".ljust(_LABEL)]]
    for column in columns:
        width = max(map(len, column)) + 1
        if len(blocks[-1][0]) + width > _WIDTH:
            blocks.append(["".ljust(_LABEL), "seconds", "budget".ljust(_LABEL)])
        blocks[-1] = [row + cell.rjust(width) for row, cell in zip(blocks[-1], column, strict=True)]
    return [row.rstrip() for block in blocks for row in block if row.strip() != "budget"]


def _figure(value: float) -> str:
    return f"{value:.{3 if value < 0.1 else 2 if value < 10 else 1 if value < 100 else 0}f}"
