"""Tearing submissions down: by name, or by a rule that is applied again under the stack's lock."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from components.progress import Message
from fleet import gc
from fleet.core import Fleet, must_be_managed, of_another_program
from fleet.listing import Entry
from fleet.state import StackState
from fleet.workspace import PATIENCE, Listener, ignore
from storage.journal import CHECKED
from submission.errors import SlipwayError
from targets import capacity
from targets.channels import membership
from targets.hosts import host_of

# Given the submission as it is now, and its stack's state: why it must stay, or None.
Objection = Callable[[Entry, StackState | None], str | None]


@dataclass(frozen=True)
class Teardown:
    submission_id: str
    status: Literal["torndown", "absent", "kept"]
    # Why it was kept.
    reason: str = ""


@dataclass(frozen=True)
class Selector:
    """Both conditions must hold."""

    failed: bool = False
    # Unchanged for so many seconds.
    older_than: float | None = None

    def select(self, fleet: Fleet, listener: Listener = ignore) -> list[str]:
        entries = fleet.entries(listener)
        chosen = [entry.status.submission_id for entry in entries if self.objection(entry, None) is None]
        channels = {name: [each.status.submission_id for each in entries if name in each.traffic] for name in chosen}
        for name in filter(channels.get, chosen):
            listener(Message(kind="note", text=f"{name} is kept: it is {membership(channels[name])}."))
        return [name for name in chosen if not channels[name]]

    def objection(self, entry: Entry, _state: StackState | None) -> str | None:
        status = entry.status
        if entry.held and not entry.held.is_managed:
            return f"it is part of the Pulumi stack {entry.held.stack}"
        if entry.traffic:
            return "it is a channel"
        if status.state != "failed" and (self.failed or status.state not in CHECKED):
            return f"it is {status.state} now"
        if self.older_than is not None and time.time() - status.updated <= self.older_than:
            return "it has changed since it was selected"
        return None


def destroy(
    fleet: Fleet,
    identifier: str,
    listener: Listener = ignore,
    *,
    if_exists: bool = False,
    objection: Objection | None = None,
) -> Teardown:
    """Leaves only the journal. With an `objection` it waits for no other update, whose outcome it could not judge."""
    with fleet.exclusive(identifier, listener) as workspace:
        state = workspace.state(show_secrets=objection is not None)
        must_be_managed(identifier, state)
        is_held = bool(state and state.resources)
        # A teardown by name does not depend on reading the journal, whose store may be what has failed.
        entry = fleet.listing.one(identifier, state) if objection or not is_held else None
        if entry and objection and (reason := objection(entry, state)):
            return Teardown(identifier, "kept", reason)
        if entry and entry.held and not entry.held.is_managed:
            raise of_another_program(identifier, entry.held.stack)
        if not is_held:
            _without_resources(fleet, identifier, is_named=not (if_exists or objection))
            capacity.release(fleet.site(identifier))  # it may have been killed before it had a resource
        if state is None and entry is None and fleet.site(identifier).journal().status(identifier) is None:
            if if_exists:
                return Teardown(identifier, "absent")
            raise fleet.unknown(identifier)
        if is_held:
            host_of(workspace.site).must_allow_removal(workspace.site)
        listener(Message(kind="progress", stage="teardown", text="removing everything"))
        if state:
            workspace.destroy(0 if objection else PATIENCE)
        else:
            workspace.remove_backups()
        journal = workspace.site.model_copy(update={"backend": fleet.fingerprint}).journal()
        if not ((told := journal.status(identifier)) and told.state == "torndown"):
            journal.tear_down(identifier)
    return Teardown(identifier, "torndown")


def _without_resources(fleet: Fleet, identifier: str, is_named: bool) -> None:
    """Removes what a lost state has left on this machine, and refuses to call gone what may be serving."""
    site = fleet.site(identifier)
    if site.folder.exists():
        host_of(site).must_allow_removal(site)
        gc.remove_unowned(fleet, site, on_my_word=is_named)
    told = site.journal().status(identifier) or fleet.journal.status(identifier)
    if site.folder.exists() or (told and told.state in CHECKED):
        raise SlipwayError(
            f"{identifier} may still be serving, but this Pulumi backend holds nothing of it. Use the one that has "
            f"it; if its state is lost, `slipway gc --remove {identifier}` removes what it left."
        )
