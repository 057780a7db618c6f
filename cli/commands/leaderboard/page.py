"""Renders a leaderboard as an HTML page."""

import math
import time

from cli.commands.leaderboard import text
from cli.commands.leaderboard.document import Document
from cli.output.html import render_template
from cli.output.tables import without_empty_columns

_TICK_STEPS = (5, 10, 20, 50, 100, 200, 500, 1000, 2000)
_MAX_TICKS = 5
# These are in each row's heading. The others are its figures.
_HEADING = ("#", "submission", "role", "rating", "95% interval")


def render_page(board: Document) -> str:
    rated = [entry for entry in board["entries"] if entry["rating"] is not None]
    low, high = min((e["low"] for e in rated), default=900), max((e["high"] for e in rated), default=1100)
    step = next((each for each in _TICK_STEPS if (high - low) / each <= _MAX_TICKS - 1), _TICK_STEPS[-1])
    ticks = [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
    rows = text.rows(board)
    columns = without_empty_columns(rows)[0] if rows else []
    return render_template(
        "commands/leaderboard/leaderboard.html",
        board=board,
        rows=zip(board["entries"], rows, strict=True),
        figures=[name for name in columns if name not in _HEADING],
        ticks=ticks if rated else [],
        percent=lambda rating: round(100 * (rating - ticks[0]) / (ticks[-1] - ticks[0]), 2),
        incumbent=next((entry["rating"] for entry in rated if entry["role"] == "incumbent"), None),
        notes=text.notes(board),
        now=time.time(),
    )
