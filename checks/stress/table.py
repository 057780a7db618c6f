"""The table that commands print for a stack's `stress` output."""

from collections.abc import Mapping
from typing import Any

from checks.stress.messages import format_failure_kind, format_seconds, format_time_split, plural
from checks.stress.results import percentile_rank

_WIDTH = 80
_ROW_LABELS = [label.ljust(7) for label in ("", "seconds", "budget")]


def format_stress_table(summary: Mapping[str, Any]) -> list[str]:
    """Formats `Verdict.summary()`, also after Pulumi has turned its integers into floats and reordered its keys."""
    kinds = summary.get("failures_by_kind") or {}
    heading = f"{plural(int(summary.get('count', 0)), 'request')}, {int(summary.get('failures', 0))} failed"
    if kinds:
        heading += f" ({', '.join(f'{format_failure_kind(kind)} ×{int(kinds[kind])}' for kind in sorted(kinds))})"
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
    mean = f"mean {format_seconds(summary['mean'])}" + (f": {format_time_split(largest_first)}" if split else "")
    return [heading, *_percentile_rows(summary), mean]


def _percentile_rows(summary: Mapping[str, Any]) -> list[str]:
    percentiles, budgets = summary["percentiles"], summary.get("budgets") or {}
    blocks = [_ROW_LABELS]
    for name in sorted(percentiles, key=percentile_rank):
        column = (name, _format_latency(percentiles[name]), f"{budgets[name]:g}" if name in budgets else "")
        width = max(map(len, column)) + 1
        if len(blocks[-1][0]) + width > _WIDTH:
            blocks.append(_ROW_LABELS)
        blocks[-1] = [row + cell.rjust(width) for row, cell in zip(blocks[-1], column, strict=True)]
    return [row.rstrip() for block in blocks for row in block if row.strip() != "budget"]


def _format_latency(value: float) -> str:
    return f"{value:.{3 if value < 0.1 else 2 if value < 10 else 1 if value < 100 else 0}f}"
