"""Tears down submissions, by name or by a rule that is checked again once the stack is locked."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from components.progress import Message
from fleet import gc
from fleet.automation.workspace import LOCK_WAIT_SECONDS, Listener, ignore_progress
from fleet.core import Fleet, foreign_stack_error, require_managed
from fleet.listing import Entry, channels_by_name
from stack_state.journal import stack_journal
from stack_state.site import Site
from stack_state.snapshot import StackSnapshot
from stack_state.stacks import ChannelStack
from stack_state.status import DEPLOYED_STATES
from submission.errors import SlipwayError
from targets import capacity
from targets.channels import ChannelState, describe_membership, reason_to_spare
from targets.hosts import host_for
from targets.live_channel import LiveChannel

# Takes a submission's current entry and snapshot, and returns the reason why it must stay, or None.
Objection = Callable[[Entry, StackSnapshot | None], str | None]


@dataclass(frozen=True)
class Teardown:
    submission_id: str
    status: Literal["torndown", "absent", "kept"]
    # The reason why it was kept.
    reason: str = ""
    # True if it was kept only for a channel's rollback.
    is_spared: bool = False


@dataclass(frozen=True)
class Selector:
    """Selects the submissions to destroy. If both conditions are given, both must hold."""

    failed: bool = False
    # The number of seconds for which a submission must have been unchanged.
    older_than: float | None = None

    def select(self, fleet: Fleet, listener: Listener = ignore_progress) -> list[str]:
        entries = fleet.entries(listener)
        chosen = [entry.status.submission_id for entry in entries if self.objection(entry, None) is None]
        stacks = channels_by_name(entries).items()
        channels = {name: [channel for channel, stack in stacks if name in stack.traffic] for name in chosen}
        for name in filter(channels.get, chosen):
            listener(Message(kind="note", text=f"{name} is kept: it is {describe_membership(channels[name])}."))
        return [name for name in chosen if not channels[name]]

    def objection(self, entry: Entry, _state: StackSnapshot | None) -> str | None:
        status = entry.status
        if entry.foreign_stack:
            return f"it is part of the Pulumi stack {entry.foreign_stack}"
        if isinstance(entry.stack, ChannelStack):
            return "it is a channel"
        if status.state != "failed" and (self.failed or status.state not in DEPLOYED_STATES):
            return f"it is {status.state} now"
        if self.older_than is not None and time.time() - status.updated <= self.older_than:
            return "it has changed since it was selected"
        return None


def destroy(
    fleet: Fleet,
    identifier: str,
    listener: Listener = ignore_progress,
    *,
    if_exists: bool = False,
    objection: Objection | None = None,
    force: bool = False,
) -> Teardown:
    """Destroys a stack, and keeps its journal. An `objection` can veto that, and stops it waiting for an update.

    `force` also destroys a submission that is kept for a channel's rollback.
    """
    with fleet.locked_workspace(identifier, listener) as workspace:
        state = workspace.state(show_secrets=objection is not None)
        require_managed(identifier, state)
        has_resources = bool(state and state.resources)
        # A teardown by name does not depend on reading the journal, whose store may be what has failed.
        entry = fleet.listing.one(identifier, state) if objection or not has_resources else None
        if entry and objection and (reason := objection(entry, state)):
            return Teardown(identifier, "kept", reason)
        if entry and entry.foreign_stack:
            raise foreign_stack_error(identifier, entry.foreign_stack)
        if force:
            _stop_sparing(workspace.site)
        elif objection and has_resources and (reason := _reason_to_spare(workspace.site)):
            return Teardown(identifier, "kept", reason, is_spared=True)
        if not has_resources:
            _remove_without_stack(fleet, identifier, is_named=not (if_exists or objection))
            capacity.release(fleet.site(identifier))  # it may have been killed before it had a resource
        if state is None and entry is None and fleet.stack_journal(identifier).status() is None:
            if if_exists:
                return Teardown(identifier, "absent")
            raise fleet.unknown_id_error(identifier)
        if has_resources:
            host_for(workspace.site).cleanup.validate_removal(workspace.site)
        listener(Message(kind="progress", stage="teardown", text="removing everything"))
        if state:
            workspace.destroy(0 if objection else LOCK_WAIT_SECONDS)
        else:
            workspace.remove_backups()
        journal = stack_journal(workspace.site.with_stack(identifier, fleet.backend_fingerprint))
        if not ((status := journal.status()) and status.state == "torndown"):
            journal.record_teardown()
    return Teardown(identifier, "torndown")


def _reason_to_spare(site: Site) -> str | None:
    return reason_to_spare(host_for(site).channels.states(site), site)


def _stop_sparing(site: Site) -> None:
    def without_it(live: ChannelState) -> ChannelState:
        return live.model_copy(update={"spared": {k: v for k, v in live.spared.items() if k != site.submission_id}})

    for state in host_for(site).channels.states(site):
        if state.spares(site):
            LiveChannel(site.with_stack(state.channel, state.owner_id)).amend(without_it)


def _remove_without_stack(fleet: Fleet, identifier: str, is_named: bool) -> None:
    """Removes what a lost state has left on this machine, and raises if the submission may still be serving."""
    site = fleet.site(identifier)
    if site.folder.exists():
        host_for(site).cleanup.validate_removal(site)
        gc.remove_unowned(fleet, site, force=is_named)
    status = stack_journal(site).status() or fleet.journal.stack(identifier).status()
    if site.folder.exists() or (status and status.state in DEPLOYED_STATES):
        raise SlipwayError(
            f"{identifier} may still be serving, but this Pulumi backend holds nothing of it. Use the one that has "
            f"it; if its state is lost, `slipway gc --remove {identifier}` removes what it left."
        )
