"""The `Store` interface: objects under an S3 prefix or in a folder, with keys relative to that root."""

import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Protocol

from xxhash import xxh3_128

_BLOCK = 2**20
Write = Callable[[bytes | memoryview], object]


@dataclass(frozen=True)
class ObjectInfo:
    key: str
    size: int
    # Changes when the object is written again.
    version: str


@dataclass(frozen=True)
class S3Access:
    """An S3 endpoint and its keys. Missing values come from the usual AWS variables, profile or role."""

    endpoint: str | None = None
    region: str | None = None
    access_key: str | None = None
    secret_key: str | None = field(default=None, repr=False)

    def environment(self) -> dict[str, str]:
        """Returns these values as AWS variables, for a child process or a shell."""
        values = {
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_REGION": self.region,
            "AWS_DEFAULT_REGION": self.region,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
        }
        return {name: value for name, value in values.items() if value}


class Store(Protocol):
    """An object store. Every failure is a `SlipwayError` that names its URI."""

    uri: str

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None: ...

    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Writes only if `key` is absent. Of several concurrent writers, exactly one gets True."""

    def update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> None:
        """Atomically replaces an object with the result of `change`, unless that is None.

        `change` is called again whenever another writer came first, so it must be safe to repeat.
        """

    def download(self, key: str, path: Path) -> str:
        """Atomically replaces `path` with the object, and returns its XXH3-128."""

    def open_read(self, key: str) -> AbstractContextManager[IO[bytes]]: ...

    def open_write(self, key: str, size: int) -> AbstractContextManager[Write]:
        """Streams an object of `size` bytes, which appears only if the block ends without an error."""

    def entry(self, key: str) -> ObjectInfo | None: ...

    def entries(self, prefix: str = "") -> Iterator[ObjectInfo]:
        """Yields every object under `prefix`, which is empty or ends in `/`, sorted by key."""

    def folders(self, prefix: str = "") -> list[str]:
        """Returns the names of the folders directly under `prefix`."""

    def delete(self, keys: list[str]) -> None: ...

    def purge(self, prefix: str = "") -> None:
        """Removes the old versions of the deleted objects under `prefix`, in a store that keeps them."""

    def abort_uploads(self, keys: list[str]) -> None:
        """Removes the unfinished uploads that killed writers left for these keys."""

    def clear(self) -> None:
        """Removes every object and unfinished upload, or raises."""


def download_to_file(store: Store, key: str, path: Path) -> str:
    """Implements `Store.download`. A process that has the old file open still reads the old content."""
    checksum, staged = xxh3_128(), path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        with store.open_read(key) as stream, staged.open("wb") as file:
            while block := stream.read(_BLOCK):
                checksum.update(block)
                file.write(block)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
    return checksum.hexdigest()


def is_loopback(url: str) -> bool:
    """Returns whether the URL names this machine, so that requests to it must bypass HTTP_PROXY."""
    return re.match(r"https?://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?(/|$)", url) is not None
