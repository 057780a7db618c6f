"""A bucket's ledger: one document that lists the shared artifacts and engines (model servers), and their holders.

Every later release must be able to read it. Every change is a conditional write, so any number of machines agree on
it. It is deleted when it becomes empty.
"""

import time
import uuid
from collections.abc import Callable
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from stack_state.site import Site
from storage.folder_store import FolderStore
from storage.store import Store
from submission.errors import SlipwayError
from submission.settings.spares import StoredPool
from submission.spec import Role
from targets import locks
from targets.buckets import open_bucket
from targets.locks import Lock, LockObserver

LEDGER_KEY = "_leases.json"

T = TypeVar("T")


class _Stored(BaseModel):
    # What a later release adds survives a write by this one.
    model_config = ConfigDict(extra="allow")


class Holder(_Stored):
    """One stack's lease. The fields after the first two matter only for an engine."""

    submission_id: str
    # Identifies the stack's Pulumi backend.
    owner_id: str
    # The build digest and size of the stack's unmerged LoRA.
    adapter: str | None = None
    adapter_bytes: int = 0
    min_replicas: int = 1
    max_replicas: int = 1

    @classmethod
    def of(cls, site: Site) -> "Holder":
        return cls(submission_id=site.submission_id, owner_id=site.owner_id)

    @property
    def key(self) -> str:
        return f"{self.submission_id}.{self.owner_id}"


class EngineInfo(_Stored):
    name: str
    # The whole hash of which `name` is the start.
    digest: str = ""
    model: str = ""
    # One replica's hardware in words, its number of GPUs, and preflight's estimate of its memory.
    hardware: str = ""
    gpus: int = 0
    memory_bytes: int = 0
    max_adapters: int = 0
    adapter_memory_bytes: int = 0
    # Set if the operator keeps spares of its shape.
    pool: StoredPool | None = None


class SharedResource(_Stored):
    holders: dict[str, Holder] = {}
    # Held while a stack builds the resource, or removes it after the last release.
    lock: Lock | None = None
    # An artifact's fingerprint, once it has been built.
    fingerprint: str | None = None
    engine: EngineInfo | None = None

    @property
    def stack_keys(self) -> set[str]:
        """The stacks that hold it, or that have begun to remove it."""
        return {*self.holders, *([self.lock.holder] if self.lock else [])}


Resources = dict[str, SharedResource]


class _Document(_Stored):
    # S3 compares content, so this keeps a document that has changed and changed back from looking untouched.
    nonce: str = ""
    resources: Resources = {}
    # Held while a writer deletes the document. S3 has no portable conditional delete, so other writers wait meanwhile.
    closing: Lock | None = None


class Ledger:
    def __init__(self, store: Store, key: str = LEDGER_KEY) -> None:
        self._store, self._key = store, key

    @classmethod
    def at(cls, site: Site, role: Role = "model") -> "Ledger":
        """Returns the ledger of a role's bucket. With the built-in S3 server it is a file, readable without that."""
        if site.uses_builtin_s3:
            return cls(FolderStore(site.local_home.leases), f"{site.bucket(role)}.json")
        return cls(open_bucket(site, site.bucket(role)))

    def read(self) -> Resources:
        return self._parse(self._store.get(self._key)).resources

    def update(self, observer: LockObserver, change: Callable[[Resources], T]) -> T:
        """Applies `change` to the resources in place, atomically. It may be called repeatedly, and may raise."""
        closing = Lock(holder=observer.holder)
        results: list[T] = []
        closes = False

        def rewrite(data: bytes | None) -> bytes | None:
            nonlocal closes
            document, results[:], closes = self._parse(data), [], False
            lock = document.closing
            if lock and lock.token != closing.token and not observer.is_abandoned(lock):
                return None
            before = document.model_dump()
            results.append(change(document.resources))
            closes = data is not None and not document.resources
            document.closing = closing if closes else None
            if document.model_dump() == before:
                return None
            return document.model_copy(update={"nonce": uuid.uuid4().hex}).model_dump_json().encode()

        while True:
            started = time.monotonic()
            self._store.update(self._key, rewrite)
            if results:
                break
            time.sleep(0.05)
        if closes and time.monotonic() - started < locks.TAKEOVER_SECONDS / 2:
            self._store.delete([self._key])
            self._store.purge(self._key)
        return results[0]

    def _parse(self, data: bytes | None) -> _Document:
        try:
            return _Document() if data is None else _Document.model_validate_json(data)
        except ValidationError:
            raise SlipwayError(
                f"{self._store.uri.rstrip('/')}/{self._key} is damaged, so it is not known which stacks share what. "
                "Delete it, and run `slipway up` on every submission before you destroy any."
            ) from None
