"""Formats a comparison as a table, for a terminal or in Markdown."""

from checks.compare.results import ComparisonResult, SubmissionMetrics
from checks.stress.messages import format_seconds, plural
from cli.output.markdown import code_block, code_span
from cli.output.tables import format_table, or_dash, without_empty_columns

_MAX_PAIRS = 6


def format_size(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.2f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e6:.1f} MB"


def table_rows(result: ComparisonResult) -> list[list[str]]:
    """Returns the header and a row for each submission. Empty columns are left out."""
    return without_empty_columns([_row(result, metrics) for metrics in result.submissions])


def _row(result: ComparisonResult, metrics: SubmissionMetrics) -> dict[str, str]:
    pair = result.pair_with_baseline(metrics.submission_id)
    return {
        "submission": metrics.submission_id,
        "profile": metrics.profile,
        "beats the first": f"{pair.win_rate:.0%} ({pair.low:.0%} to {pair.high:.0%})" if pair else "-",
        "beats all": or_dash(metrics.win_rate if len(result.submissions) > 2 else None, ".0%"),
        "score": or_dash(metrics.score, ".3f"),
        "length": or_dash(metrics.characters, ".0f"),
        "p50": or_dash(metrics.p50, format_seconds),
        "p90": or_dash(metrics.p90, format_seconds),
        "tokens/s": or_dash(metrics.tokens_per_second, ".0f"),
        "size": format_size(metrics.artifact_bytes),
        "bits/byte": or_dash(metrics.bits_per_byte, ".3f"),
        "top-1": or_dash(metrics.top1_agreement, ".1%"),
        "KL": or_dash(metrics.kl_divergence, ".4f"),
        "failed": str(metrics.failures or "-"),
    }


def verdict_lines(result: ComparisonResult) -> list[str]:
    """Returns a sentence for each pair or, if there are many pairs, for those that include the leader."""
    if not result.judge:
        return ["There is no judge, so no win rates. Name one with --judge, or set the platform's default_reward."]
    if len(result.pairs) <= _MAX_PAIRS:
        return [pair.text for pair in result.pairs]
    leader = max(result.submissions, key=lambda metrics: metrics.win_rate or 0).submission_id
    return [f"{leader} wins most often.", *(p.text for p in result.pairs if leader in (p.challenger, p.against))]


def method_note(result: ComparisonResult) -> str:
    judged = f", judged by {result.judge}. All intervals together hold with 95% confidence" if result.judge else ""
    return (
        f"{plural(len(result.exchanges), 'conversation')} with --seed {result.seed}{judged}. Length is in characters."
    )


def format_plain(result: ComparisonResult) -> str:
    table = format_table(table_rows(result), left_columns=2)
    return "\n".join([table, "", *verdict_lines(result), *result.notes, method_note(result)])


def format_markdown(result: ComparisonResult) -> str:
    names, *rows = table_rows(result)
    cells = [names, ["---"] * 2 + ["---:"] * (len(names) - 2), *([code_span(row[0]), *row[1:]] for row in rows)]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in cells)
    return "\n\n".join(
        ["## Slipway comparison", lines, code_block([*verdict_lines(result), *result.notes, method_note(result)])]
    )
