"""What happened to each submission. It is small, expires, and outlives `destroy`.

Under `<id>/` lie one small object an event, an empty `taken`, which never expires so that no version is used twice,
and `status.json`, which repeats the latest status events so that a listing takes one read. Writers only say what
happened; `retell` says what that comes to.
"""

import hashlib
import re
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError

from storage.store import Store
from submission.spec import Spec

HISTORY_PREFIX = "_history/"
KEPT_DAYS = 90
# In the mark of a stack on Pulumi Cloud, this comes before a hash of its organization.
ORGANIZATION_MARK = "org"
TEARDOWN = "Its teardown has not finished"

# `stopped` is never written: a listing finds it out.
State = Literal["pending", "deployed", "stopped", "failed", "inactive", "torndown"]
# The states of a submission that has a checked version.
CHECKED = ("deployed", "stopped", "inactive")

# The names of the status events that are not states.
BEGAN, CLAIMED, FAILED, REMOVING, REMOVED = "began", "claimed", "update failed", "removing", "removed"
EXPIRED = "expired"

_Document = TypeVar("_Document", bound=BaseModel)
_TAKEN, _EXPIRED = "taken", "expired/"
# Among the marks of an expiry, this one says that the endpoint had no API key.
_WAS_OPEN = "open"
_IDEMPOTENCY_KEYS = "_keys/"
_LAST_EXPIRY = "last-expiry"
_STATUS = "status.json"
_ABOUT = ("model_repo", "developer_uid", "url")
_LOG_CHARACTERS = 64_000
_READERS = 16
# Pulumi's lock keeps a stack's other writers away, but not the threads of its own provider.
_writing = threading.Lock()


class Event(BaseModel):
    """By `kind`:

    - `plan`: an update began; `data` is its Plan.
    - `stage`: `name` ended, after `seconds`; `text` is its error if not `ok`. A failed preflight has
      no plan, and keeps the submission in `data["spec"]`.
    - `attempt`: one attempt of the stress check, in `data`.
    - `verdict`: the stress check's Verdict, in `data`.
    - `expiry`: the submission is about to be destroyed as expired; `data` is the Plan that it last served.
    - `log`: the end of the log called `name`, in `text`.
    - `status`: `name` is the state that an update ended in, or a step: a first deployment began, claimed its place, an
      update failed for the reason in `text`, a teardown began or ended, or that teardown was an expiry.
    """

    kind: Literal["plan", "stage", "attempt", "verdict", "expiry", "log", "status"]
    time: float = Field(default_factory=time.time)
    name: str = ""
    ok: bool = True
    seconds: float = 0
    text: str = ""
    data: dict[str, Any] = {}
    # The mark of the stack that it happened to. Format 1 has none, and such an event counts for every backend.
    backend: str = ""


class Status(BaseModel):
    submission_id: str
    state: State = "pending"
    # Why the last update failed. A deployed stack has one too when its update failed and the old version serves.
    reason: str = ""
    refused: bool = False
    # The code of the error that `reason` tells of.
    code: str = ""
    # Whether `slipway expire` deactivated or destroyed it.
    expired: bool = False
    created: float = Field(default_factory=time.time)
    updated: float = Field(default_factory=time.time)
    model_repo: str = ""
    developer_uid: str = ""
    url: str = ""


class KeyedSubmission(BaseModel):
    """The submission that an idempotency key stands for."""

    submission_id: str
    # A digest of what was submitted.
    request: str
    time: float = Field(default_factory=time.time)


class _Latest(Status):
    """`status.json`. Format 1 has the fields of a status and no events."""

    events: list[Event] = []


def retell(identifier: str, events: Sequence[Event]) -> Status | None:
    """What the status events alone come to. The backend knows better wherever it holds the stack."""
    if not events:
        return None
    state, reason, code, expired = "pending", "", "", False
    about: dict[str, Any] = {}
    for event in events:
        about |= {key: event.data[key] for key in _ABOUT if key in event.data}
        code = event.data.get("code", "") if event.name == FAILED else code
        expired = event.name == EXPIRED or (expired and event.name not in CHECKED)
        if event.name in get_args(State):
            state, reason = event.name, event.text
        elif event.name in (BEGAN, CLAIMED) and (state not in CHECKED or event.name == CLAIMED):
            state, reason = "pending", ""
        elif event.name == FAILED:
            reason = f"{TEARDOWN}: {event.text}" if reason.startswith(TEARDOWN) else event.text
            state = state if state in CHECKED else "failed"
        elif event.name == REMOVING:
            state, reason = "pending", f"{TEARDOWN}."
        elif event.name == REMOVED:
            # Why a deployment failed is still worth knowing afterwards; why a teardown did is not.
            state, reason = "torndown", reason if state == "failed" and not reason.startswith(TEARDOWN) else ""
    return Status.model_validate(
        {
            **{key: str(value) for key, value in about.items() if key != "url" or state == "deployed"},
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


def of_backend(events: Sequence[Event], backend: str) -> list[Event]:
    marks = ("", *_own_marks(backend))
    return [event for event in events if not backend or event.backend in marks]


def _own_marks(backend: str) -> tuple[str, str]:
    """A stack's history includes what was written before marks held an organization."""
    return backend, re.sub(f"{ORGANIZATION_MARK}[0-9a-f]+", "", backend)


class Journal:
    """With a `backend`, it writes under that mark and reads nothing of another's."""

    def __init__(self, store: Store, backend: str = "") -> None:
        self.store, self.backend = store, backend

    def take(self, identifier: str) -> bool:
        """Marks the id as used for good. True for exactly one caller."""
        return self.store.put_new(f"{identifier}/{_TAKEN}", b"")

    def mark_expired(self, identifier: str, digest: str, was_open: bool = False) -> None:
        """Marks a submission that is about to be destroyed. Like `taken`, the marks never expire.

        `digest` is that of its file's settings.
        """
        for mark in [*([_WAS_OPEN] if was_open else []), digest]:
            self.store.put(f"{identifier}/{_EXPIRED}{self.backend}.{mark}", b"")

    def note_expiry(self, identifier: str) -> None:
        self._note(identifier, EXPIRED)

    def expired_as(self, identifier: str) -> list[str]:
        return [mark for mark in self._expiry_marks(identifier).values() if mark != _WAS_OPEN]

    def expired_without_key(self, identifier: str) -> bool:
        return _WAS_OPEN in self._expiry_marks(identifier).values()

    def forget_expiry(self, identifier: str) -> None:
        self.store.delete(list(self._expiry_marks(identifier)))

    def _expiry_marks(self, identifier: str) -> dict[str, str]:
        """By their objects' keys."""
        keys = (entry.key for entry in self.store.entries(f"{identifier}/{_EXPIRED}"))
        marks = {key: key.rpartition("/")[2].partition(".") for key in keys}
        return {key: mark for key, (backend, _, mark) in marks.items() if backend in _own_marks(self.backend)}

    def keyed(self, idempotency_key: str) -> KeyedSubmission | None:
        return _parse(KeyedSubmission, self.store.get(self._path_of_key(idempotency_key)))

    def put_keyed(self, idempotency_key: str, submission: KeyedSubmission) -> KeyedSubmission:
        """Stores `submission` unless another caller came first, and returns the one that holds the key."""
        self.store.put_new(self._path_of_key(idempotency_key), submission.model_dump_json().encode())
        return self.keyed(idempotency_key) or submission

    def _path_of_key(self, idempotency_key: str) -> str:
        digest = hashlib.sha256(idempotency_key.encode(errors="surrogatepass")).hexdigest()[:32]
        return f"{_IDEMPOTENCY_KEYS}{self.backend}.{digest}"

    def ids(self) -> list[str]:
        return [name for name in self.store.folders() if f"{name}/" != _IDEMPOTENCY_KEYS]

    def write(self, identifier: str, event: Event) -> None:
        key = f"{identifier}/events/{event.time:017.6f}-{uuid.uuid4().hex[:8]}.json"
        self.store.put(key, event.model_copy(update={"backend": self.backend}).model_dump_json().encode())

    def write_log(self, identifier: str, name: str, text: str) -> None:
        if text.strip():
            self.write(identifier, Event(kind="log", name=name, text=text[-_LOG_CHARACTERS:]))

    def events(self, identifier: str) -> list[Event]:
        """Oldest first. One that this release cannot read is passed over."""
        keys = [entry.key for entry in self.store.entries(f"{identifier}/events/")]
        with ThreadPoolExecutor(_READERS) as pool:
            found = [event for data in pool.map(self.store.get, keys) if (event := _parse(Event, data))]
        return of_backend(found, self.backend)

    def latest(self, identifier: str) -> list[Event]:
        """Of every backend, the first status event and the last of each name, oldest first."""
        stored = _parse(_Latest, self.store.get(f"{identifier}/{_STATUS}"))
        if stored is None or stored.events:
            return stored.events if stored else []
        about = stored.model_dump(include={*_ABOUT, "refused"})
        last = Event(kind="status", time=stored.updated, name=stored.state, text=stored.reason, data=about)
        return [Event(kind="status", time=stored.created, name=BEGAN), last]

    def all_latest(self, identifiers: Sequence[str]) -> dict[str, list[Event]]:
        with ThreadPoolExecutor(_READERS) as pool:
            return dict(zip(identifiers, pool.map(self.latest, identifiers), strict=True))

    def status(self, identifier: str) -> Status | None:
        """The journal's word alone. `fleet.listing` has the status that takes the backend into account."""
        return retell(identifier, of_backend(self.latest(identifier), self.backend))

    def set_status(self, identifier: str, state: State, reason: str = "", refused: bool = False, **more: str) -> None:
        self._note(identifier, state, reason, refused=refused, **more)

    def begin(self, identifier: str, spec: Spec) -> None:
        """An update of a submission that has no checked version."""
        self._note(identifier, BEGAN, **about_spec(spec))

    def claim(self, identifier: str) -> None:
        """From here on, whatever carries this id and mark was made by this stack."""
        self._note(identifier, CLAIMED)

    def succeed(self, identifier: str, spec: Spec, url: str | None) -> None:
        self.set_status(identifier, "deployed" if url else "inactive", "", False, url=url or "", **about_spec(spec))

    def fail(self, identifier: str, reason: str, refused: bool, **more: str) -> None:
        self._note(identifier, FAILED, reason, refused=refused, **more)

    def begin_teardown(self, identifier: str) -> None:
        self._note(identifier, REMOVING)

    def tear_down(self, identifier: str) -> None:
        self._note(identifier, REMOVED)

    def expire(self) -> None:
        """Forgets what is old, at most once a day. For a folder; in a bucket a lifecycle rule does it."""
        today = time.strftime("%F").encode()
        if self.store.get(_LAST_EXPIRY) == today:
            return
        self.store.put(_LAST_EXPIRY, today)
        oldest = time.time() - KEPT_DAYS * 86_400
        events = [entry.key for entry in self.store.entries() if "/events/" in entry.key]
        stale = [key for key in events if key.rpartition("/")[2] < f"{oldest:017.6f}"]
        for entry in self.store.entries(_IDEMPOTENCY_KEYS):
            if (keyed := _parse(KeyedSubmission, self.store.get(entry.key))) and keyed.time < oldest:
                stale.append(entry.key)
        latest = self.all_latest(self.ids())
        self.store.delete([*stale, *(f"{name}/{_STATUS}" for name, e in latest.items() if e and e[-1].time < oldest)])

    def _note(self, identifier: str, name: str, text: str = "", **data: Any) -> None:
        with _writing:
            event = Event(kind="status", name=name, ok=not text, text=text, data=data, backend=self.backend)
            events = [*self.latest(identifier), event]
            firsts = {each.backend: place for place, each in reversed(list(enumerate(events)))}
            lasts = {(each.backend, each.name): place for place, each in enumerate(events)}
            events = [events[place] for place in sorted({*firsts.values(), *lasts.values()})]
            latest = _Latest(**dict(retell(identifier, events) or ()), events=events)
            self.store.put(f"{identifier}/{_STATUS}", latest.model_dump_json().encode())
        self.write(identifier, event)


def about_spec(spec: Spec) -> dict[str, str]:
    return {"model_repo": spec.model_source, "developer_uid": spec.developer_uid or ""}


def _parse(model: type[_Document], data: bytes | None) -> _Document | None:
    try:
        return model.model_validate_json(data) if data else None
    except ValidationError:
        return None
