"""What happened to each submission. It is small, expires, and outlives `destroy`.

Under `<id>/` lie `status.json`, one small object an event, and an empty `taken`, which never expires so that no
version is used twice. Nothing is appended to, so any number of processes may write, to a folder or to S3.
"""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from storage.store import Store
from submission.spec import Spec

HISTORY_PREFIX = "_history/"
KEPT_DAYS = 90
TEARDOWN = "Its teardown has not finished"

State = Literal["pending", "deployed", "failed", "inactive", "torndown"]

_Document = TypeVar("_Document", bound=BaseModel)
_TAKEN = "taken"
_LAST_EXPIRY = "last-expiry"
_STATUS = "status.json"
_LOG_CHARACTERS = 64_000
_READERS = 16


class Event(BaseModel):
    """By `kind`:

    - `plan`: an update began; `data` is its Plan.
    - `stage`: `name` ended, after `seconds`; `text` is its error if not `ok`. A failed preflight has
      no plan, and keeps the submission in `data["spec"]`.
    - `attempt`: one attempt of the stress check, in `data`.
    - `verdict`: the stress check's Verdict, in `data`.
    - `log`: the end of the log called `name`, in `text`.
    - `status`: the state became `name`, for the reason in `text`.
    """

    kind: Literal["plan", "stage", "attempt", "verdict", "log", "status"]
    time: float = Field(default_factory=time.time)
    name: str = ""
    ok: bool = True
    seconds: float = 0
    text: str = ""
    data: dict[str, Any] = {}


class Status(BaseModel):
    submission_id: str
    state: State = "pending"
    # Why the last update failed. A deployed stack has one too when its update failed and the old version serves.
    reason: str = ""
    refused: bool = False
    created: float = Field(default_factory=time.time)
    updated: float = Field(default_factory=time.time)
    model_repo: str = ""
    developer_uid: str = ""
    url: str = ""


class Journal:
    def __init__(self, store: Store) -> None:
        self.store = store

    def take(self, identifier: str) -> bool:
        """Marks the id as used for good. True for exactly one caller."""
        return self.store.put_new(f"{identifier}/{_TAKEN}", b"")

    def ids(self) -> list[str]:
        return self.store.folders()

    def write(self, identifier: str, event: Event) -> None:
        key = f"{identifier}/events/{event.time:017.6f}-{uuid.uuid4().hex[:8]}.json"
        self.store.put(key, event.model_dump_json().encode())

    def write_log(self, identifier: str, name: str, text: str) -> None:
        if text.strip():
            self.write(identifier, Event(kind="log", name=name, text=text[-_LOG_CHARACTERS:]))

    def events(self, identifier: str) -> list[Event]:
        """Oldest first. One that this release cannot read is passed over."""
        keys = [entry.key for entry in self.store.entries(f"{identifier}/events/")]
        with ThreadPoolExecutor(_READERS) as pool:
            return [event for data in pool.map(self.store.get, keys) if (event := _parse(Event, data))]

    def status(self, identifier: str) -> Status | None:
        return _parse(Status, self.store.get(f"{identifier}/{_STATUS}"))

    def statuses(self, identifiers: list[str]) -> dict[str, Status]:
        with ThreadPoolExecutor(_READERS) as pool:
            return {status.submission_id: status for status in pool.map(self.status, identifiers) if status}

    def set_status(self, identifier: str, state: State, reason: str = "", refused: bool = False, **more: str) -> None:
        before = self.status(identifier) or Status(submission_id=identifier)
        changes = {"state": state, "reason": reason, "refused": refused, "updated": time.time(), **more}
        self.store.put(f"{identifier}/{_STATUS}", before.model_copy(update=changes).model_dump_json().encode())
        self.write(identifier, Event(kind="status", name=state, text=reason, ok=not reason))

    def succeed(self, identifier: str, spec: Spec, url: str | None) -> None:
        about = {"model_repo": spec.model_repo, "developer_uid": spec.developer_uid or "", "url": url or ""}
        self.set_status(identifier, "deployed" if url else "inactive", "", False, **about)

    def fail(self, identifier: str, reason: str, refused: bool, **more: str) -> None:
        """An update failed. A stack that had a good version keeps it, and its state."""
        before = self.status(identifier)
        kept = before.state if before and before.state in ("deployed", "inactive") else "failed"
        if before and before.state == "pending" and before.reason.startswith(TEARDOWN):
            reason = f"{TEARDOWN}: {reason}"
        self.set_status(identifier, kept, reason, refused, **more)

    def begin_teardown(self, identifier: str) -> None:
        self.set_status(identifier, "pending", f"{TEARDOWN}.", url="")

    def tear_down(self, identifier: str) -> None:
        """Why a deployment failed is still worth knowing afterwards; why a teardown did is not."""
        before = self.status(identifier)
        reason = before.reason if before and before.state == "failed" else ""
        self.set_status(identifier, "torndown", "" if reason.startswith(TEARDOWN) else reason, url="")

    def expire(self) -> None:
        """Forgets what is old, at most once a day. For a folder; in a bucket a lifecycle rule does it."""
        today = time.strftime("%F").encode()
        if self.store.get(_LAST_EXPIRY) == today:
            return
        self.store.put(_LAST_EXPIRY, today)
        oldest = time.time() - KEPT_DAYS * 86_400
        events = [entry.key for entry in self.store.entries() if "/events/" in entry.key]
        stale = [key for key in events if key.rpartition("/")[2] < f"{oldest:017.6f}"]
        stale += [f"{name}/{_STATUS}" for name, status in self.statuses(self.ids()).items() if status.updated < oldest]
        self.store.delete(stale)


def _parse(model: type[_Document], data: bytes | None) -> _Document | None:
    try:
        return model.model_validate_json(data) if data else None
    except ValidationError:
        return None
