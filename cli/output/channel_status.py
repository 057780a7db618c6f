"""Words the state of a running channel, for `status` and `report`."""

import time
from typing import Any

from submission.ages import format_duration
from submission.channel import format_shares

MEMBER_COLUMNS = ("Member", "Share", "Health", "Real requests", "Errors", "p50", "p90", "Slipway's own")


def member_rows(members: dict[str, dict[str, Any]]) -> list[tuple[str, ...]]:
    def latency(bound: float | None) -> str:
        return "-" if bound is None else f"≤ {bound:g} s"

    return [
        (
            name,
            f"{each['share']:g}%",
            "answers" if each["healthy"] else f"out: it {each['problem']}",
            f"{each['requests']:,}",
            f"{each['errors']:,}",
            latency(each["p50_within"]),
            latency(each["p90_within"]),
            f"{each['own_requests']:,}",
        )
        for name, each in members.items()
    ]


def channel_notes(name: str, document: dict[str, Any]) -> list[str]:
    """Returns sentences about a promotion, what a rollback would do, and missing counts."""
    notes = []
    if promotion := document.get("promotion"):
        steps, age = (
            ", ".join(f"{step:g}%" for step in promotion["steps"]),
            format_duration(time.time() - promotion["started"]),
        )
        what = f"The promotion of {promotion['member']}, begun {age} ago with the steps {steps},"
        ended = f"was killed at {promotion['share']:g}%, and nothing watches it. `slipway rollback {name}` undoes it."
        notes.append(f"{what} is running at {promotion['share']:g}%." if promotion["running"] else f"{what} {ended}")
    if shares := document.get("rollback"):
        notes.append(f"A rollback would restore {format_shares(shares)}.")
    for member, until in document.get("spared_until", {}).items():
        notes.append(f"{member} is kept for that for {format_duration(until - time.time())} more.")
    if (entrants := document.get("entrants")) is not None:
        notes.append(f"Its arena has {len(entrants)} entrant{'s' * (len(entrants) != 1)} besides the members.")
        notes += [
            f"The entrant {key} is out: it {each['problem']}." for key, each in entrants.items() if each["problem"]
        ]
    if problem := document.get("counts_problem"):
        notes.append(f"Its members' health and counts cannot be read: {problem}.")
    return notes
