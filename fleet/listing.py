"""What each submission's status is made from, read without writing anything."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fleet.backend import Backend, is_own
from fleet.state import Holding, StackState
from fleet.status import is_unfinished, status_of
from storage.journal import CHECKED, Event, Journal, Status, of_backend, retell
from submission.errors import SlipwayError
from submission.platform import Platform
from submission.unexpected_errors import as_error
from targets.backend import backend_of, fingerprint
from targets.engine_watch import providers_are_gone
from targets.hosts import host_of
from targets.local.liveness import Liveness
from targets.site import Site


@dataclass(frozen=True)
class Held:
    holding: Holding
    stack: str
    # Whether it is the `slipway` command's to change. If not, it is part of someone's own Pulumi program.
    is_managed: bool
    # The stack's public outputs, where they are the submission's.
    outputs: dict[str, Any]


@dataclass(frozen=True)
class Entry:
    status: Status
    # The mark under which the journal knows it.
    mark: str
    # None where the backend holds nothing of it.
    held: Held | None

    @property
    def traffic(self) -> dict[str, int]:
        """Empty unless it is a channel."""
        return self.held.holding.checked.traffic if self.held and self.held.holding.checked else {}

    def probe(self) -> str | None:
        """Why its `url` does not answer, or None."""
        if not (self.held and (checked := self.held.holding.checked) and checked.url):
            return f"it is {self.status.state}"
        site = self.held.holding.site
        try:
            return host_of(site).probe(site, checked.url, checked.revision)
        except Exception as error:
            return str(as_error(error))

    def replicas(self) -> tuple[int, int] | None:
        """How many are ready and how many are wanted. None on one machine, and where the cluster does not say."""
        if self.held and (checked := self.held.holding.checked) and checked.url and not self.traffic:
            with suppress(SlipwayError):
                return host_of(self.held.holding.site).replicas(self.held.holding.site, checked.revision)
        return None


@dataclass(frozen=True)
class Listing:
    platform: Platform
    backend: Backend
    journal: Journal

    def all(self, on_unreadable: Callable[[SlipwayError], None]) -> list[Entry]:
        """The latest change first. A stack that cannot be read has no status, and is left out."""
        states = self.backend.states(self.backend.stacks())
        unreadable = {stack: state for stack, state in states.items() if isinstance(state, SlipwayError)}
        for error in unreadable.values():
            on_unreadable(error)
        held = _by_id(states)
        latest = self.journal.all_latest(sorted({*held, *self.journal.ids()} - unreadable.keys()))
        if any(name not in held and self._points_elsewhere(events) for name, events in latest.items()):
            held = _by_id(self._other_projects()) | held
        liveness = Liveness()
        entries = (self._entry(name, held.get(name), events, liveness) for name, events in latest.items())
        return sorted(filter(None, entries), key=lambda entry: entry.status.updated, reverse=True)

    def one(self, identifier: str, state: StackState | None) -> Entry | None:
        """`state` is that of the stack with this name."""
        events = self.journal.latest(identifier)
        held = _by_id({identifier: state}).get(identifier) if state else None
        if held is None and (not events or self._points_elsewhere(events)):
            held = _by_id(self.backend.states(self.backend.stacks(everywhere=True))).get(identifier)
        entry = self._entry(identifier, held, events, Liveness())
        return entry if held or (entry and entry.status.expired) else self._with_expiry_marks(identifier, entry)

    def is_at_work(self, site: Site, events: Sequence[Event]) -> bool:
        if site.submission_id in self.backend.busy:
            return True
        if not is_unfinished(events):
            return False
        return time.time() - events[-1].time < host_of(site).silence or not providers_are_gone(site, patience=0)

    @property
    def fingerprints(self) -> list[str]:
        """The mark of new stacks and, on Pulumi Cloud, that of the stacks whose mark has no organization in it."""
        url = self.backend.url
        return list(dict.fromkeys([fingerprint(url, self.backend.organization), fingerprint(url)]))

    def _entry(self, identifier: str, held: Held | None, events: list[Event], liveness: Liveness) -> Entry | None:
        holding = held.holding if held else None
        mark = holding.site.backend if holding else self._mark_in(events)
        own = of_backend(events, mark)
        at_work = bool(own or holding) and not (holding and holding.checked)
        at_work = at_work and self.is_at_work(Site.of(self.platform, identifier, mark), own)
        if not (status := status_of(identifier, holding, own, at_work)):
            return None
        entry = Entry(status, mark, held)
        if holding and status.state == "deployed" and liveness.has_stopped(holding.site, not entry.traffic):
            return replace(entry, status=status.model_copy(update={"state": "stopped"}))
        return entry

    def _with_expiry_marks(self, identifier: str, entry: Entry | None) -> Entry | None:
        """The marks outlast the events, but reading them costs a request for each submission."""
        if entry and Journal(self.journal.store, entry.mark).expired_as(identifier):
            return replace(entry, status=entry.status.model_copy(update={"expired": True}))
        return entry

    def _mark_in(self, events: list[Event]) -> str:
        """Of this backend's stacks, the one that last had the id."""
        own = self.fingerprints
        return next((event.backend for event in reversed(events) if backend_of(event.backend) in own), own[0])

    def _points_elsewhere(self, events: list[Event]) -> bool:
        """Other projects can be many and large, so they are read only where one may hold a submission."""
        own = self.fingerprints
        marks = {event.backend or own[0] for event in events if backend_of(event.backend) in ("", *own)}
        told = ((mark, retell("", of_backend(events, mark))) for mark in marks)
        return any(s and (s.state in CHECKED if mark in own else s.state != "torndown") for mark, s in told)

    def _other_projects(self) -> dict[str, StackState | SlipwayError]:
        return self.backend.states(stack for stack in self.backend.stacks(everywhere=True) if not is_own(stack))


def _by_id(states: dict[str, StackState | SlipwayError]) -> dict[str, Held]:
    """Where two stacks hold one id, only one of them can have a checked version."""
    found: dict[str, Held] = {}
    for stack, state in states.items():
        if isinstance(state, StackState):
            is_managed = is_own(stack) and state.is_one_submission
            for holding in state.holdings:
                identifier = stack if is_managed else holding.site.submission_id
                if holding.checked or identifier not in found:
                    found[identifier] = Held(holding, stack, is_managed, state.outputs if is_managed else {})
    return found
