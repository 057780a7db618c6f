"""The journal records what happened to each stack. It is small, expires, and outlives `destroy`.

Each event is one object under `<submission id>/events/`. Beside that, `status.json` repeats the latest status events,
so that a listing needs one read for each stack, and the empty `taken` never expires, so that `submit` never hands out
the id again. An owner id identifies a Pulumi backend's stack, not a user: several backends can share one journal.
"""

import hashlib
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from stack_state import events as steps
from stack_state.events import Event, events_of_owner
from stack_state.site import USAGE_FOLDER, Site
from stack_state.status import DETAILS, Status, status_from_events
from storage.store import Store, open_store
from submission.errors import DiskFullError, RefusedError, SlipwayError
from submission.spec import Spec

RETENTION_DAYS = 90

_Document = TypeVar("_Document", bound=BaseModel)
_IDEMPOTENCY_KEYS = "_keys/"
_LAST_CLEANUP = "last-expiry"
_STATUS_FILE = "status.json"
_MAX_LOG_CHARACTERS = 64_000
_READ_THREADS = 16
# Pulumi's lock keeps other updates of a stack away, but not the threads of its own provider.
_status_lock = threading.Lock()


class IdempotentRequest(BaseModel):
    """The submission that an idempotency key stands for."""

    submission_id: str
    # A digest of what was submitted.
    request: str
    time: float = Field(default_factory=time.time)


class _StatusFile(Status):
    """The content of `status.json`. The inherited fields are read only from a format 1 file, which has no `events`."""

    events: list[Event] = Field(default_factory=list)


@dataclass(frozen=True)
class Journal:
    """The history of all of a platform's stacks."""

    store: Store

    @classmethod
    def at(cls, site: Site) -> "Journal":
        return cls(open_store(site.journal_uri, site.external_s3))

    def stack(self, submission_id: str, owner_id: str = "") -> "StackJournal":
        """Returns one stack's history or, without an owner id, that of every stack with this submission id."""
        return StackJournal(self.store, submission_id, owner_id)

    def ids(self) -> list[str]:
        return [name for name in self.store.folders() if f"{name}/" not in (_IDEMPOTENCY_KEYS, USAGE_FOLDER)]

    def reserve_id(self, submission_id: str) -> bool:
        """Marks the id as used forever. Returns True to exactly one caller."""
        return self.store.put_if_absent(f"{submission_id}/taken", b"")

    def status_events(self, ids: Sequence[str]) -> dict[str, list[Event]]:
        with ThreadPoolExecutor(_READ_THREADS) as pool:
            return dict(zip(ids, pool.map(lambda name: self.stack(name).status_events(), ids), strict=True))

    def find_request(self, owner_id: str, idempotency_key: str) -> IdempotentRequest | None:
        return parse_or_none(IdempotentRequest, self.store.get(_request_path(owner_id, idempotency_key)))

    def add_request(self, owner_id: str, idempotency_key: str, request: IdempotentRequest) -> IdempotentRequest:
        """Stores `request` unless another caller came first, and returns the one that holds the key."""
        self.store.put_if_absent(_request_path(owner_id, idempotency_key), request.model_dump_json().encode())
        return self.find_request(owner_id, idempotency_key) or request

    def delete_old_entries(self) -> None:
        """Deletes what is older than RETENTION_DAYS, at most once a day. A journal in S3 uses a lifecycle rule."""
        today = time.strftime("%F").encode()
        if self.store.get(_LAST_CLEANUP) == today:
            return
        self.store.put(_LAST_CLEANUP, today)
        oldest = time.time() - RETENTION_DAYS * 86_400
        keys = [entry.key for entry in self.store.entries() if "/events/" in entry.key]
        stale = [key for key in keys if key.rpartition("/")[2] < f"{oldest:017.6f}"]
        first_day = USAGE_FOLDER + time.strftime("%F", time.gmtime(oldest))
        stale += [entry.key for entry in self.store.entries(USAGE_FOLDER) if entry.key < first_day]
        for entry in self.store.entries(_IDEMPOTENCY_KEYS):
            if (request := parse_or_none(IdempotentRequest, self.store.get(entry.key))) and request.time < oldest:
                stale.append(entry.key)
        for name, events in self.status_events(self.ids()).items():
            if events and events[-1].time < oldest:
                stale.append(f"{name}/{_STATUS_FILE}")
        self.store.delete(stale)


@dataclass(frozen=True)
class StackJournal:
    """The history of one stack. It writes under the stack's owner id, and reads no other owner's events."""

    store: Store
    submission_id: str
    owner_id: str

    def events(self) -> list[Event]:
        """Returns all events, oldest first. One that this release cannot read is skipped."""
        keys = [entry.key for entry in self.store.entries(f"{self.submission_id}/events/")]
        with ThreadPoolExecutor(_READ_THREADS) as pool:
            found = [event for data in pool.map(self.store.get, keys) if (event := parse_or_none(Event, data))]
        return events_of_owner(found, self.owner_id)

    def status_events(self) -> list[Event]:
        """Returns the first status event and the last of each name, oldest first."""
        return events_of_owner(self._read_status_file(), self.owner_id)

    def status(self) -> Status | None:
        """Returns the status according to the journal alone. `current_status` also asks the backend."""
        return status_from_events(self.submission_id, self.status_events())

    def write(self, event: Event) -> None:
        key = f"{self.submission_id}/events/{event.time:017.6f}-{uuid.uuid4().hex[:8]}.json"
        self.store.put(key, event.model_copy(update={"backend": self.owner_id}).model_dump_json().encode())

    def write_log(self, name: str, text: str) -> None:
        if text.strip():
            self.write(Event(kind="log", name=name, text=text[-_MAX_LOG_CHARACTERS:]))

    def record_first_update(self, spec: Spec) -> None:
        self._write_status(steps.FIRST_UPDATE_STARTED, **_details(spec))

    def record_claim(self) -> None:
        """Records that the stack has taken the id: from now on, any resource with its labels is its own."""
        self._write_status(steps.NAME_CLAIMED)

    def record_success(self, url: str | None, spec: Spec | None = None) -> None:
        self._write_status("deployed" if url else "inactive", refused=False, url=url or "", **_details(spec))

    def record_failure(self, error: SlipwayError, spec: Spec | None = None) -> None:
        refused = isinstance(error, RefusedError)
        self._write_status(steps.UPDATE_FAILED, str(error), refused=refused, code=error.code, **_details(spec))

    def clear_failure(self, url: str | None, spec: Spec | None = None) -> None:
        """Records the success of an update that changed no resource, and so ran no provider that could record it."""
        if (status := self.status()) and status.reason:
            with suppress(DiskFullError):
                self.record_success(url, spec)

    def record_expiry(self) -> None:
        self._write_status(steps.EXPIRED)

    def record_teardown_start(self) -> None:
        with suppress(SlipwayError):  # a full store must not stop the deletions that would make room
            self._write_status(steps.TEARDOWN_STARTED)

    def record_teardown(self) -> None:
        self._write_status(steps.TEARDOWN_FINISHED)

    def _read_status_file(self) -> list[Event]:
        stored = parse_or_none(_StatusFile, self.store.get(f"{self.submission_id}/{_STATUS_FILE}"))
        if stored is None or stored.events:
            return stored.events if stored else []
        details = stored.model_dump(include={*DETAILS, "refused"})
        last = Event(kind="status", time=stored.updated, name=stored.state, text=stored.reason, data=details)
        return [Event(kind="status", time=stored.created, name=steps.FIRST_UPDATE_STARTED), last]

    def _write_status(self, name: str, text: str = "", **data: Any) -> None:
        with _status_lock:
            event = Event(kind="status", name=name, ok=not text, text=text, data=data, backend=self.owner_id)
            events = [*self._read_status_file(), event]
            # Of each owner's events, keep the first, and the last of each name.
            firsts = {each.backend: index for index, each in reversed(list(enumerate(events)))}
            lasts = {(each.backend, each.name): index for index, each in enumerate(events)}
            events = [events[index] for index in sorted({*firsts.values(), *lasts.values()})]
            document = _StatusFile(**dict(status_from_events(self.submission_id, events) or ()), events=events)
            self.store.put(f"{self.submission_id}/{_STATUS_FILE}", document.model_dump_json().encode())
        self.write(event)


def stack_journal(site: Site) -> StackJournal:
    return Journal.at(site).stack(site.submission_id, site.owner_id)


def _details(spec: Spec | None) -> dict[str, str]:
    return {"model_repo": spec.model_source, "developer_uid": spec.developer_uid or ""} if spec else {}


def _request_path(owner_id: str, idempotency_key: str) -> str:
    digest = hashlib.sha256(idempotency_key.encode(errors="surrogatepass")).hexdigest()[:32]
    return f"{_IDEMPOTENCY_KEYS}{owner_id}.{digest}"


def parse_or_none(model: type[_Document], data: bytes | dict[str, Any] | None) -> _Document | None:
    """Validates stored JSON. Returns None if it is absent, damaged or of a shape that this release does not know."""
    try:
        return model.model_validate(data) if isinstance(data, dict) else model.model_validate_json(data or b"")
    except ValidationError:
        return None
