"""The events that the journal stores."""

import time
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from stack_state.backends import without_organization

# A status event is named after the state in which an update ended, or after one of these steps.
FIRST_UPDATE_STARTED = "began"
NAME_CLAIMED = "claimed"
UPDATE_FAILED = "update failed"
TEARDOWN_STARTED = "removing"
TEARDOWN_FINISHED = "removed"
EXPIRED = "expired"


class Event(BaseModel):
    """One thing that happened to a stack. The fields in use depend on `kind`:

    - `plan`: an update began, and `data` is its Plan.
    - `stage`: the stage `name` ended after `seconds`. If it is not `ok`, `text` is its error. A failed preflight has
      no plan, and keeps the submission in `data["spec"]`.
    - `attempt`, `verdict`: `data` is one attempt of the stress check, or its Verdict.
    - `expiry`: the submission is about to be destroyed as expired, and `data` is the Plan that it last served.
    - `log`: `text` is the end of the log called `name`.
    - `shares`: a channel's shares became `data`, for the reason `name`.
    - `status`: `name` is a state or a step, and `text` is the reason for a failure.
    """

    kind: Literal["plan", "stage", "attempt", "verdict", "expiry", "log", "shares", "status"]
    time: float = Field(default_factory=time.time)
    name: str = ""
    ok: bool = True
    seconds: float = 0
    text: str = ""
    data: dict[str, Any] = {}
    # The stack's owner id, under its stored name. If empty, as in format 1, it matches every owner.
    backend: str = ""


def events_of_owner(events: Sequence[Event], owner_id: str) -> list[Event]:
    """Selects one stack's events, since several Pulumi backends can share a journal. An empty owner id selects all."""
    owners = ("", owner_id, without_organization(owner_id))
    return [event for event in events if not owner_id or event.backend in owners]
