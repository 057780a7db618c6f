"""Computes the status of a submission or channel.

The Pulumi backend decides what is serving and how old it is. The journal explains failures, and covers the stacks that
the backend does not have yet or no longer has.
"""

import time
from collections.abc import Sequence
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field

from stack_state.events import (
    EXPIRED,
    FIRST_UPDATE_STARTED,
    NAME_CLAIMED,
    TEARDOWN_FINISHED,
    TEARDOWN_STARTED,
    UPDATE_FAILED,
    Event,
)
from stack_state.stacks import Stack, SubmissionStack, UnfinishedStack

# `stopped` is never stored: a listing reports it when a local stack's processes are gone.
State = Literal["pending", "deployed", "stopped", "failed", "inactive", "torndown"]
# The states of a stack whose last good update is still in place.
DEPLOYED_STATES = ("deployed", "stopped", "inactive")
# The fields of a status that events carry in their data.
DETAILS = ("model_repo", "developer_uid", "url")
TEARDOWN_UNFINISHED = "Its teardown has not finished"

_NO_STACK = "This backend has no such stack. If no other backend has it, `slipway gc` finds what it left."
_KILLED = "Its update was killed."
_NO_EVENTS = "No update has succeeded; its journal has expired."


class Status(BaseModel):
    submission_id: str
    state: State = "pending"
    # The last update's error and its code. A deployed stack has them if an update failed and the old version serves.
    reason: str = ""
    code: str = ""
    # True if that error was a refusal of the input, raised before anything changed.
    refused: bool = False
    # True if `slipway expire` deactivated or destroyed the submission.
    expired: bool = False
    created: float = Field(default_factory=time.time)
    updated: float = Field(default_factory=time.time)
    model_repo: str = ""
    developer_uid: str = ""
    url: str = ""


def current_status(identifier: str, stack: Stack | None, events: Sequence[Event], is_updating: bool) -> Status | None:
    """Combines what the backend holds with the stack's status events. Returns None if neither knows the id."""
    status = status_from_events(identifier, events)
    if stack and not isinstance(stack, UnfinishedStack):
        # A failure counts only if it came after the last good update.
        failure = status if status and status.state != "torndown" and status.updated >= stack.changed else None
        changes: dict[str, Any] = {"reason": failure.reason if failure else "", "code": failure.code if failure else ""}
        changes |= {"state": "deployed" if stack.url else "inactive", "url": stack.url or ""}
        changes |= {"expired": False, "model_repo": "", "developer_uid": ""}
        if isinstance(stack, SubmissionStack):
            changes |= {"expired": stack.expired, "model_repo": stack.model_repo, "developer_uid": stack.developer_uid}
    elif status or stack:
        status = status or Status(submission_id=identifier, state="failed", reason=_NO_EVENTS)
        state, reason = _state_without_deployment(status, events, stack is not None, is_updating)
        changes = {"state": state, "reason": reason, "url": ""}
    else:
        return None
    if stack and stack.changed:
        changes |= {"created": stack.created, "updated": stack.changed}
    return (status or Status(submission_id=identifier)).model_copy(update=changes)


def status_from_events(identifier: str, events: Sequence[Event]) -> Status | None:
    if not events:
        return None
    state, reason, code, expired, in_teardown = "pending", "", "", False, False
    details: dict[str, Any] = {}
    for event in events:
        details |= {key: event.data[key] for key in DETAILS if key in event.data}
        expired = event.name == EXPIRED or (expired and event.name not in DEPLOYED_STATES)
        if event.name in get_args(State):
            # Format 1 stored only states, and marked an unfinished teardown in the reason.
            state, reason, in_teardown = event.name, event.text, event.text.startswith(TEARDOWN_UNFINISHED)
        elif event.name == NAME_CLAIMED or (event.name == FIRST_UPDATE_STARTED and state not in DEPLOYED_STATES):
            state, reason, in_teardown = "pending", "", False
        elif event.name == UPDATE_FAILED:
            state, code = state if state in DEPLOYED_STATES else "failed", event.data.get("code", "")
            reason = f"{TEARDOWN_UNFINISHED}: {event.text}" if in_teardown else event.text
        elif event.name == TEARDOWN_STARTED:
            state, reason, in_teardown = "pending", f"{TEARDOWN_UNFINISHED}.", True
        elif event.name == TEARDOWN_FINISHED:
            # The cause of a failed deployment is still worth knowing. That of a failed teardown is not.
            state, reason, in_teardown = "torndown", reason if state == "failed" and not in_teardown else "", False
    return Status.model_validate(
        {
            **{key: str(value) for key, value in details.items() if key != "url" or state == "deployed"},
            "submission_id": identifier,
            "state": state,
            "reason": reason,
            "refused": bool(events[-1].data.get("refused")),
            "code": code if reason else "",
            "expired": expired,
            "created": events[0].time,
            "updated": events[-1].time,
        }
    )


def state_from_events(events: Sequence[Event]) -> State | None:
    status = status_from_events("", events)
    return status.state if status else None


def cannot_be_in_use(events: Sequence[Event]) -> bool:
    """Returns True if the events prove that the stack was never deployed, or that its teardown began."""
    decisive = (*DEPLOYED_STATES, NAME_CLAIMED, TEARDOWN_STARTED, TEARDOWN_FINISHED, "torndown")
    names = [event.name for event in events if event.name in decisive]
    return bool(names) and names[-1] not in DEPLOYED_STATES


def _state_without_deployment(
    status: Status, events: Sequence[Event], has_resources: bool, is_updating: bool
) -> tuple[State, str]:
    if is_updating:
        return "pending", status.reason if status.state == "pending" else ""
    if status.state == "pending" or (events and events[-1].name == UPDATE_FAILED):
        return "failed", status.reason or _KILLED
    if has_resources and status.state != "failed":  # a teardown removed the record, and not the rest
        return "failed", f"{TEARDOWN_UNFINISHED}."
    if status.state in DEPLOYED_STATES:
        return "torndown", _NO_STACK
    return status.state, status.reason
