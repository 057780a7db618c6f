"""Reads the body of `POST /v1/feedback`, and turns it into an event."""

import time
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from arena.events import Stream
from arena.tickets import Ticket, Tickets
from http_support.request_limits import RequestAbortedError

MAX_FEEDBACK_BYTES = 2**12
_MAX_ID_SECONDS = 7 * 86_400
_WINNERS, _RATINGS = {0: "model_a", 1: "model_b", "tie": "tie"}, ("up", "down", "retry")


@dataclass(frozen=True)
class Feedback:
    stream: Stream
    event: dict[str, Any]


def read_feedback(body: bytes, user: str | None, tickets: Tickets, retention_seconds: int) -> Feedback:
    """`user`, or the body's, counts only if the battle or the reply was asked for without one."""
    try:
        fields = from_json(body)
    except ValueError as error:
        raise RequestAbortedError(400, f"The body is not JSON: {error}.") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("id"), str):
        raise RequestAbortedError(400, "Feedback needs the `id` of a battle or of a reply, as a string.")
    if not (ticket := tickets.open(fields["id"])):
        raise RequestAbortedError(404, "This channel has not given out that id.")
    if time.time() - ticket.issued > min(_MAX_ID_SECONDS, retention_seconds):
        raise RequestAbortedError(410, "That id is too old for feedback.")
    voter = ticket.user or tickets.hash_user(user or str(fields.get("user") or ""))
    stream, details = _details(ticket, fields.get("winner"), fields.get("rating"))
    return Feedback(stream, {"id": ticket.id, "user": voter or None, **details})


def _details(ticket: Ticket, winner: object, rating: object) -> tuple[Stream, dict[str, Any]]:
    if isinstance(ticket.subject, str):
        if rating not in _RATINGS or winner is not None:
            raise RequestAbortedError(400, 'That is a reply\'s id, so give only `rating`: "up", "down" or "retry".')
        return "ratings", {"model": ticket.subject, "rating": rating}
    if not isinstance(winner, int | str) or isinstance(winner, bool) or winner not in _WINNERS or rating is not None:
        raise RequestAbortedError(400, 'That is a battle\'s id, so give only `winner`: 0, 1 or "tie".')
    details: dict[str, Any] = {"winner": _WINNERS[winner]}
    for letter, side in zip("ab", ticket.subject, strict=True):
        details |= {f"{name}_{letter}": value for name, value in vars(side).items()}
    return "votes", details
