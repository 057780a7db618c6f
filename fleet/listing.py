"""Lists the submissions and channels with their statuses, from the backend and the journal. It writes nothing."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fleet.automation.backend import Backend, is_slipway_project
from stack_state import expiry
from stack_state.backends import backend_fingerprint, fingerprint_from_owner_id
from stack_state.events import Event, events_of_owner
from stack_state.journal import Journal
from stack_state.site import Site
from stack_state.snapshot import StackSnapshot
from stack_state.stacks import ChannelStack, Stack, SubmissionStack, UnfinishedStack
from stack_state.status import DEPLOYED_STATES, Status, current_status, state_from_events
from submission.errors import SlipwayError
from submission.platform import Platform
from submission.unexpected_errors import to_slipway_error
from targets.engine_watchdog import providers_are_gone
from targets.hosts import host_for
from targets.local.liveness import ProcessSnapshot


@dataclass(frozen=True)
class Entry:
    """One submission or channel in a listing."""

    status: Status
    # The owner id under which the journal has its events.
    owner_id: str
    # None if only the journal knows it.
    stack: Stack | None = None
    # The name of its Pulumi stack, if that belongs to a user's own program, which alone may change it.
    foreign_stack: str | None = None
    # The stack's public outputs, unless it is a foreign stack.
    outputs: dict[str, Any] = field(default_factory=dict)

    def probe(self) -> str | None:
        """Returns the reason why its `url` does not answer, or None if it answers."""
        stack = self.stack
        if stack is None or isinstance(stack, UnfinishedStack) or not stack.url:
            return f"it is {self.status.state}"
        revision = stack.revision if isinstance(stack, SubmissionStack) else ""
        try:
            return host_for(stack.site).endpoints.probe(stack.site, stack.url, revision)
        except Exception as error:
            return str(to_slipway_error(error))

    def replicas(self) -> tuple[int, int] | None:
        """Returns the numbers of ready and desired replicas of a submission on a cluster, if they can be read."""
        if isinstance(self.stack, SubmissionStack) and self.stack.url:
            with suppress(SlipwayError):
                return host_for(self.stack.site).endpoints.replicas(self.stack.site, self.stack.revision)
        return None


class _BackendEntry(NamedTuple):
    stack: Stack
    foreign_stack: str | None
    outputs: dict[str, Any]


@dataclass(frozen=True)
class Listing:
    platform: Platform
    backend: Backend
    journal: Journal

    def all(self, on_unreadable: Callable[[SlipwayError], None]) -> list[Entry]:
        """Returns every entry, the latest change first. A stack that cannot be read is left out."""
        states = self.backend.states(self.backend.stacks())
        unreadable = {name: state for name, state in states.items() if isinstance(state, SlipwayError)}
        for error in unreadable.values():
            on_unreadable(error)
        found = _by_id(states)
        events = self.journal.status_events(sorted({*found, *self.journal.ids()} - unreadable.keys()))
        if any(name not in found and self._may_be_in_another_project(each) for name, each in events.items()):
            others = (name for name in self.backend.stacks(all_projects=True) if not is_slipway_project(name))
            found = _by_id(self.backend.states(others)) | found
        liveness = ProcessSnapshot()
        entries = (self._entry(name, found.get(name), each, liveness) for name, each in events.items())
        return sorted(filter(None, entries), key=lambda entry: entry.status.updated, reverse=True)

    def one(self, identifier: str, state: StackSnapshot | None) -> Entry | None:
        """Returns the entry of one id. `state` is the snapshot of the stack with that name."""
        events = self.journal.stack(identifier).status_events()
        found = _by_id({identifier: state}).get(identifier) if state else None
        if found is None and (not events or self._may_be_in_another_project(events)):
            found = _by_id(self.backend.states(self.backend.stacks(all_projects=True))).get(identifier)
        entry = self._entry(identifier, found, events, ProcessSnapshot())
        # Expiry markers outlast the events. `all` does not read them, since that costs a request for each id.
        is_unexplained = entry and not found and not entry.status.expired
        if entry and is_unexplained and expiry.was_destroyed(self.journal.stack(identifier, entry.owner_id)):
            return replace(entry, status=entry.status.model_copy(update={"expired": True}))
        return entry

    def is_updating(self, site: Site, events: Sequence[Event]) -> bool:
        """Returns True if an update or a teardown of the stack may be running."""
        if site.submission_id in self.backend.busy:
            return True
        if state_from_events(events) != "pending":
            return False
        is_recent = time.time() - events[-1].time < host_for(site).updates.MAX_SILENCE_SECONDS
        return is_recent or not providers_are_gone(site, wait_seconds=0)

    @property
    def fingerprints(self) -> list[str]:
        """The backend's fingerprint and, on Pulumi Cloud, also the older one without the organization."""
        url = self.backend.url
        return list(dict.fromkeys([backend_fingerprint(url, self.backend.organization), backend_fingerprint(url)]))

    def _entry(
        self, name: str, found: _BackendEntry | None, events: list[Event], liveness: ProcessSnapshot
    ) -> Entry | None:
        stack = found.stack if found else None
        owner_id = stack.site.owner_id if stack else self._last_owner_id(events)
        events = events_of_owner(events, owner_id)
        may_be_updating = isinstance(stack, UnfinishedStack) or (stack is None and bool(events))
        is_updating = may_be_updating and self.is_updating(Site.for_stack(self.platform, name, owner_id), events)
        if not (status := current_status(name, stack, events, is_updating)):
            return None
        if stack and status.state == "deployed" and liveness.has_stopped(stack):
            status = status.model_copy(update={"state": "stopped"})
        return Entry(status, owner_id, *found) if found else Entry(status, owner_id)

    def _last_owner_id(self, events: list[Event]) -> str:
        """Returns the owner id of this backend's stack that last had the submission id."""
        own = self.fingerprints
        return next((e.backend for e in reversed(events) if fingerprint_from_owner_id(e.backend) in own), own[0])

    def _may_be_in_another_project(self, events: list[Event]) -> bool:
        """Returns True if the journal suggests that another Pulumi project has the id. Reading those is slow."""
        own = self.fingerprints
        owner_ids = {e.backend or own[0] for e in events if fingerprint_from_owner_id(e.backend) in ("", *own)}
        states = {owner_id: state_from_events(events_of_owner(events, owner_id)) for owner_id in owner_ids}
        return any(
            state in DEPLOYED_STATES if owner_id in own else state not in (None, "torndown")
            for owner_id, state in states.items()
        )


def channels_by_name(entries: Sequence[Entry]) -> dict[str, ChannelStack]:
    return {entry.status.submission_id: entry.stack for entry in entries if isinstance(entry.stack, ChannelStack)}


def _by_id(states: dict[str, StackSnapshot | SlipwayError]) -> dict[str, _BackendEntry]:
    """Indexes stacks by submission id. If two hold the same id, at most one has deployed it, and that one wins."""
    found: dict[str, _BackendEntry] = {}
    for name, state in states.items():
        if isinstance(state, StackSnapshot):
            is_managed = is_slipway_project(name) and state.is_managed
            for stack in state.stacks:
                identifier = name if is_managed else stack.site.submission_id
                if not isinstance(stack, UnfinishedStack) or identifier not in found:
                    found[identifier] = _BackendEntry(stack, *((None, state.outputs) if is_managed else (name, {})))
    return found
