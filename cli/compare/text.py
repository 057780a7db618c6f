"""A comparison as a table, for a terminal or in Markdown."""

from collections.abc import Callable

from checks.compare.results import ComparisonResult, SubmissionMetrics
from checks.stress.messages import format_seconds, plural
from cli.markdown import code, fence

_MOST_PAIRS = 6


def _or_dash(value: float | None, form: Callable[[float], str]) -> str:
    return "-" if value is None else form(value)


def size(count: float) -> str:
    return (
        f"{count / 1e9:.2f} GB"
        if count >= 1e9
        else f"{count / 1e6:.0f} MB"
        if count >= 1e7
        else f"{count / 1e6:.1f} MB"
    )


def table(found: ComparisonResult) -> list[list[str]]:
    """The headings, and a row for each submission. A column that has no figure is left out."""
    rows = [_row(found, figures) for figures in found.submissions]
    names = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
    return [names, *([row[name] for name in names] for row in rows)]


def _row(found: ComparisonResult, figures: SubmissionMetrics) -> dict[str, str]:
    pair = found.pair_with_baseline(figures.submission_id)
    return {
        "submission": figures.submission_id,
        "profile": figures.profile,
        "beats the first": f"{pair.win_rate:.0%} ({pair.low:.0%} to {pair.high:.0%})" if pair else "-",
        "beats all": _or_dash(figures.win_rate if len(found.submissions) > 2 else None, "{:.0%}".format),
        "score": _or_dash(figures.score, "{:.3f}".format),
        "length": _or_dash(figures.characters, "{:.0f}".format),
        "p50": _or_dash(figures.p50, format_seconds),
        "p90": _or_dash(figures.p90, format_seconds),
        "tokens/s": _or_dash(figures.tokens_per_second, "{:.0f}".format),
        "size": size(figures.artifact_bytes),
        "bits/byte": _or_dash(figures.bits_per_byte, "{:.3f}".format),
        "top-1": _or_dash(figures.top1_agreement, "{:.1%}".format),
        "KL": _or_dash(figures.kl_divergence, "{:.4f}".format),
        "failed": str(figures.failures or "-"),
    }


def verdicts(found: ComparisonResult) -> list[str]:
    """Of many pairs, only those of the leader."""
    if not found.judge:
        return ["There is no judge, so no win rates. Name one with --judge, or set the platform's default_reward."]
    if len(found.pairs) <= _MOST_PAIRS:
        return [pair.text for pair in found.pairs]
    leader = max(found.submissions, key=lambda figures: figures.win_rate or 0).submission_id
    return [f"{leader} wins most often.", *(p.text for p in found.pairs if leader in (p.challenger, p.against))]


def method(found: ComparisonResult) -> str:
    judged = f", judged by {found.judge}. All intervals together hold with 95% confidence" if found.judge else ""
    return f"{plural(len(found.exchanges), 'conversation')} with --seed {found.seed}{judged}. Length is in characters."


def plain(found: ComparisonResult) -> str:
    rows = table(found)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([*map(str.ljust, row[:2], widths), *map(str.rjust, row[2:], widths[2:])]) for row in rows]
    return "\n".join([*lines, "", *verdicts(found), *found.notes, method(found)])


def markdown(found: ComparisonResult) -> str:
    names, *rows = table(found)
    cells = [names, ["---"] * 2 + ["---:"] * (len(names) - 2), *([code(row[0]), *row[1:]] for row in rows)]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in cells)
    return "\n\n".join(["## Slipway comparison", lines, fence([*verdicts(found), *found.notes, method(found)])])
