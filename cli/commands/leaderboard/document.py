"""The leaderboard as the JSON document from which the table and the page are made too."""

from dataclasses import asdict, replace
from typing import Any

from fleet.leaderboard import Leaderboard
from fleet.usage import Usage

Document = dict[str, Any]


def describe(board: Leaderboard, usages: list[Usage]) -> Document:
    by_name, entries = {each.name: each for each in usages}, []
    for standing in board.standings.entries:
        duel, use = standing.against_incumbent, by_name.get(standing.submission_id)
        against = asdict(duel) | {"win_rate": duel.win_rate, "evidence": duel.evidence, "has_won": duel.is_won}
        # Engines count by submission, so these three cover all its revisions.
        spent = {key: use and getattr(use, key) for key in ("requests", "gpu_hours", "cost")}
        entries.append(asdict(standing) | {"against_incumbent": against, "role": board.role_of(standing), **spent})
    totals = asdict(replace(board.standings, entries=[]))
    return {"channel": board.channel, "incumbent": board.incumbent, **totals, "entries": entries}
