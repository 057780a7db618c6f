"""A submission's status. The backend decides what serves and how old it is; the journal only says why."""

from collections.abc import Sequence

from fleet.state import Holding
from storage.journal import CHECKED, CLAIMED, FAILED, REMOVED, REMOVING, TEARDOWN, Event, Status, retell

_NO_STACK = "This backend has no such stack. If no other backend has it, `slipway gc` finds what it left."
_KILLED = "Its update was killed."
_UNKNOWN = "No update has succeeded; its journal has expired."


def status_of(identifier: str, holding: Holding | None, events: Sequence[Event], at_work: bool) -> Status | None:
    """`events` are the stack's own status events. `at_work` says that an update or a teardown is running."""
    told = retell(identifier, events)
    if holding is None and told is None:
        return None
    status = told or Status(submission_id=identifier, state="failed", reason=_UNKNOWN)
    has_failed = bool(events) and events[-1].name == FAILED
    if holding and holding.changed:
        status = status.model_copy(update={"created": holding.created, "updated": holding.changed})
    changes: dict[str, object] = {"url": ""}
    if holding and (checked := holding.checked):
        is_news = told is not None and told.state != "torndown" and told.updated >= holding.changed
        changes = {
            "state": "deployed" if checked.url else "inactive",
            "reason": status.reason if is_news else "",
            "code": status.code if is_news else "",
            "expired": checked.expired,
            "url": checked.url or "",
            "model_repo": checked.model_repo,
            "developer_uid": checked.developer_uid,
        }
    elif at_work:
        changes |= {"state": "pending", "reason": status.reason if status.state == "pending" else ""}
    elif has_failed or status.state == "pending":
        changes |= {"state": "failed", "reason": status.reason or _KILLED}
    elif holding and status.state != "failed":  # its record has gone, and the rest has not
        changes |= {"state": "failed", "reason": f"{TEARDOWN}."}
    elif status.state in CHECKED:
        changes |= {"state": "torndown", "reason": _NO_STACK}
    return status.model_copy(update=changes)


def is_unfinished(events: Sequence[Event]) -> bool:
    """Whether the last word is that something began."""
    told = retell("", events)
    return told is not None and told.state == "pending"


def cannot_be_in_use(events: Sequence[Event]) -> bool:
    """Whether the journal shows that the stack had no checked version from its start, or that its teardown began."""
    decisive = [event.name for event in events if event.name in (*CHECKED, CLAIMED, REMOVING, REMOVED, "torndown")]
    return bool(decisive) and decisive[-1] not in CHECKED
