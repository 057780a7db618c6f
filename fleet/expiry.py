"""Deactivates and destroys the submissions whose lifetimes have ended. `stack_state.expiry` records the result."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal

from fleet.automation.workspace import Listener, ignore_progress
from fleet.core import Fleet
from fleet.finished_entrants import finished_entrants
from fleet.listing import Entry
from fleet.teardown import Objection, destroy
from fleet.update import run_update
from stack_state import expiry
from stack_state.snapshot import StackSnapshot
from stack_state.stacks import SubmissionStack
from submission.ages import format_duration, parse_duration
from submission.errors import SlipwayError
from submission.reading import SubmissionFile
from targets.channels import reason_to_keep
from targets.hosts import host_for

_THREADS = 8


@dataclass(frozen=True)
class Due:
    """An action that the lifetimes, or the rules of an arena, call for."""

    submission_id: str
    action: Literal["deactivate", "destroy"]
    reason: str
    # If set, the reason why the submission is left alone although the action is due.
    spared: str = ""
    done: bool = False
    # Set if the reason is that this revision is finished in its arenas.
    finished_revision: str = ""


def due(fleet: Fleet, listener: Listener = ignore_progress) -> list[Due]:
    """Lists what is due, including what is spared or cannot be determined. It changes nothing."""
    entries = fleet.entries(listener)
    stacks = {entry.status.submission_id: entry.stack for entry in entries if not entry.foreign_stack}
    active = {name: stack for name, stack in stacks.items() if isinstance(stack, SubmissionStack) and stack.url}
    finished = {
        name: Due(name, "deactivate", reason, finished_revision=active[name].revision)
        for name, reason in finished_entrants(active, listener).items()
    }
    with ThreadPoolExecutor(_THREADS) as pool:
        found = pool.map(
            lambda entry: _find_due_action(fleet, entry, finished.get(entry.status.submission_id)), entries
        )
        return sorted(filter(None, found), key=lambda each: each.submission_id)


def expire(fleet: Fleet, selected: Due, listener: Listener = ignore_progress) -> Due:
    """Carries out one action, if it is still due once the stack is locked."""
    identifier = selected.submission_id

    def recheck_and_mark(entry: Entry, state: StackSnapshot | None) -> str | None:
        """Returns the reason to spare the submission. If there is none, it marks one to be destroyed as expired."""
        now = _find_due_action(fleet, entry, selected)
        if now is None or now.action != selected.action or now.spared:
            return now.spared if now and now.spared else "it is no longer due"
        if now.action == "destroy" and state and (record := state.record):
            expiry.mark_destroyed(record)
        return None

    if selected.action == "destroy":
        spared = destroy(fleet, identifier, listener, if_exists=True, objection=recheck_and_mark).reason
    else:
        spared = _deactivate(fleet, identifier, recheck_and_mark, listener)
    return replace(selected, spared=spared, done=not spared)


def stays_without_endpoint(fleet: Fleet, entry: Entry | None, file: SubmissionFile) -> bool:
    """Returns True if an `up` of the file would leave its submission inactive or expired."""
    if not (entry and isinstance(entry.stack, SubmissionStack)):
        if fleet.platform.lifetimes.shortened_by(file.spec.lifetimes).destroy_inactive is None:
            return False
        return expiry.stays_destroyed(fleet.stack_journal(file.submission_id), file.spec, fleet.platform)
    if entry.stack.expired and (state := fleet.state(file.submission_id)) and state.record:
        return expiry.stays_inactive(state.record, file.spec, fleet.platform)
    return not entry.stack.url


def _deactivate(fleet: Fleet, identifier: str, objection: Objection, listener: Listener) -> str:
    """Deactivates a submission until its file changes. Returns the reason why it was spared, if it was."""
    with fleet.locked_workspace(identifier, listener) as workspace:
        before = workspace.state(show_secrets=False)
        if not (before and (entry := fleet.listing.one(identifier, before))):
            return "it is gone"
        if reason := objection(entry, before):
            return reason
        # `expires` records that expiry, and not a user, deactivated it.
        run_update(workspace, before, {"fromRecord": True, "active": False, "expires": True})
    return ""


def _find_due_action(fleet: Fleet, entry: Entry, finished: Due | None) -> Due | None:
    """`finished` is what the arenas have decided, which holds for as long as that revision is deployed."""
    stack, identifier = entry.stack, entry.status.submission_id
    if entry.foreign_stack or not isinstance(stack, SubmissionStack):
        return None
    rules, age = fleet.platform.lifetimes.shortened_by(stack.lifetimes), stack.age
    found = None
    if stack.url and finished and finished.finished_revision == stack.revision:
        found = finished
    elif stack.url:
        found = _due_deactivation(stack, age, rules.deactivate_idle, rules.deactivate_after)
    elif rules.destroy_inactive and age > parse_duration(rules.destroy_inactive):
        found = Due(identifier, "destroy", f"it has been inactive for {format_duration(age)}")
    if found and fleet.platform.lifetimes.protects(identifier):
        return replace(found, spared="the platform protects it")
    if found and not found.spared:
        try:
            channels = host_for(stack.site).channels.states(stack.site)
        except SlipwayError as error:
            return replace(found, spared=f"its channels cannot be read: {str(error).rstrip('.')}")
        return replace(found, spared=reason_to_keep(channels, stack.site) or "")
    return found


def _due_deactivation(stack: SubmissionStack, age: float, idle: str | None, after: str | None) -> Due | None:
    is_old = after is not None and age > parse_duration(after)
    if not (is_old or (idle and age > parse_duration(idle))):
        return None
    found = Due(stack.site.submission_id, "deactivate", f"it was deployed {format_duration(age)} ago")
    try:
        unused = time.time() - _last_request(stack)
    except SlipwayError as error:
        return replace(found, spared=f"its request metrics cannot be read: {str(error).rstrip('.')}")
    if idle and unused > parse_duration(idle):
        return replace(found, reason=f"it has had no request for {format_duration(unused)}")
    return found if is_old else None


def _last_request(stack: SubmissionStack) -> float:
    times = host_for(stack.site).endpoints.last_requests(stack.site, stack.revision)
    if not times or None in times:
        raise SlipwayError("its predictor is from an older release" if times else "no predictor is running")
    return max(filter(None, times))
