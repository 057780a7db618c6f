"""Renders a comparison as an HTML page."""

from checks.compare.results import ComparisonResult, ConversationReplies
from cli.commands.compare import text
from cli.output.html import render_template

_MAX_EXCHANGES = 200


def render_page(result: ComparisonResult) -> str:
    # Each has a title, a hint, the bar's metric, the metric of a paler bar behind it, and a format.
    plots = [
        ("Latency", "p50, and p90 paler", "p50", "p90", "{:.2f} s".format),
        ("Length of a reply", "in characters; judges favour long ones", "characters", None, "{:.0f}".format),
        ("Artifact", "", "artifact_bytes", None, text.format_size),
        ("Bits for each byte", "of fixed dialogues; fewer are better", "bits_per_byte", None, "{:.3f}".format),
        ("KL divergence", "from the first", "kl_divergence", None, "{:.4f}".format),
    ]
    bars = []
    for title, hint, key, outer_key, label in plots:
        values = [(getattr(each, key), getattr(each, outer_key or key)) for each in result.submissions]
        if top := max(outer or 0 for _, outer in values):
            rows = [("-", 0, 0) if v is None else (label(v), 100 * v / top, 100 * outer / top) for v, outer in values]
            bars.append((title, hint, rows))
    return render_template(
        "commands/compare/compare.html",
        result=result,
        names=[metrics.submission_id for metrics in result.submissions],
        table=text.table_rows(result),
        verdicts=text.verdict_lines(result),
        method=text.method_note(result),
        bars=bars,
        exchanges=[(exchange, _best_score(exchange)) for exchange in result.exchanges[:_MAX_EXCHANGES]],
    )


def _best_score(exchange: ConversationReplies) -> float | None:
    """Returns the highest score, or None if all scores are equal."""
    scores = {reply.score for reply in exchange.replies if reply.score is not None}
    return max(scores) if len(scores) > 1 else None
