"""A comparison as a page."""

from checks.compare.results import ComparisonResult, ConversationReplies
from cli import pages
from cli.compare import text

_MOST_EXCHANGES = 200


def page(found: ComparisonResult) -> str:
    plots = [
        ("Latency", "p50, and p90 paler", "p50", "p90", "{:.2f} s".format),
        ("Length of a reply", "in characters; judges favour long ones", "characters", None, "{:.0f}".format),
        ("Artifact", "", "artifact_bytes", None, text.size),
        ("Bits for each byte", "of fixed dialogues; fewer are better", "bits_per_byte", None, "{:.3f}".format),
        ("KL divergence", "from the first", "kl_divergence", None, "{:.4f}".format),
    ]
    bars = []
    for title, hint, key, paler, form in plots:
        values = [(getattr(each, key), getattr(each, paler or key)) for each in found.submissions]
        if most := max(outer or 0 for _, outer in values):
            rows = [("-", 0, 0) if v is None else (form(v), 100 * v / most, 100 * outer / most) for v, outer in values]
            bars.append((title, hint, rows))
    return (
        pages.environment()
        .get_template("compare/compare.html")
        .render(
            found=found,
            names=[figures.submission_id for figures in found.submissions],
            table=text.table(found),
            verdicts=text.verdicts(found),
            method=text.method(found),
            bars=bars,
            exchanges=[(exchange, _best(exchange)) for exchange in found.exchanges[:_MOST_EXCHANGES]],
        )
    )


def _best(exchange: ConversationReplies) -> float | None:
    """The highest score, unless all have it."""
    scores = {reply.score for reply in exchange.replies if reply.score is not None}
    return max(scores) if len(scores) > 1 else None
