"""Words a leaderboard, for a terminal and for its page."""

from collections import Counter

from checks.stress.messages import format_seconds
from cli.commands.leaderboard.document import Document
from cli.output.tables import format_table, or_dash, without_empty_columns


def rows(board: Document) -> list[dict[str, str]]:
    revisions = Counter(entry["submission_id"] for entry in board["entries"])
    return [_row(rank, entry, revisions[entry["submission_id"]] > 1) for rank, entry in enumerate(board["entries"], 1)]


def _row(rank: int, entry: Document, shows_revision: bool) -> dict[str, str]:
    is_rated, duel = entry["rating"] is not None, entry["against_incumbent"]
    thumbs = [entry[key] for key in ("thumbs_up", "thumbs_down", "retries")]
    return {
        "#": str(rank) if is_rated else "-",
        "submission": entry["submission_id"] + (f"@{entry['revision']}" if shows_revision else ""),
        "role": entry["role"],
        "rating": or_dash(entry["rating"], ".0f"),
        "95% interval": f"{entry['low']:.0f} to {entry['high']:.0f}" if is_rated else "-",
        "battles": f"{entry['battles']:,}",
        "vs incumbent": or_dash(duel["win_rate"], ".0%") + " won" * duel["has_won"],
        "at equal length": or_dash(entry["length_adjusted_rating"], ".0f"),
        "length": or_dash(entry["mean_characters"], ",.0f"),
        "up/down/retry": "/".join(f"{count:,}" for count in thumbs) if any(thumbs) else "-",
        "latency": or_dash(entry["mean_seconds"], format_seconds),
        "GPU-hours": or_dash(entry["gpu_hours"], ",.3f"),
        "cost": or_dash(entry["cost"], ",.2f"),
    }


def notes(board: Document) -> list[str]:
    if board["first_position"] is None:
        return ["No battle has a vote yet."]
    lines = [
        f"{board['votes']:,} vote{'s' * (board['votes'] != 1)}. The incumbent is {board['incumbent']}.",
        f"Between equals the first reply wins {_rate(board['first_position'])}. The ratings correct for that.",
        f"One of twice the length wins {_rate(board['double_length'])}. The rating at equal length leaves that out.",
    ]
    older = f"{board['unrated']:,} older revisions and their battles are left out."
    return [*lines, older] if board["unrated"] else lines


def _rate(effect: dict[str, float]) -> str:
    return f"{effect['win_rate']:.0%} of the time ({effect['low']:.0%} to {effect['high']:.0%})"


def format_plain(board: Document) -> str:
    if not board["entries"]:
        return "\n".join(notes(board))
    names, *cells = without_empty_columns(rows(board))
    table = format_table([list(map(str.upper, names)), *cells], left_columns=names.index("role") + 1)
    return "\n".join([table, "", *notes(board)])
