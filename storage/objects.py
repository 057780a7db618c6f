"""A place for objects: an S3 prefix or a folder, behind one interface. Keys are relative to that place."""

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
class Entry:
    key: str
    size: int
    # Changes when the object is written again.
    version: str


@dataclass(frozen=True)
class S3Access:
    """How to reach a store. What is left out comes from the usual AWS variables, profile or role."""

    endpoint: str | None = None
    region: str | None = None
    access_key: str | None = None
    secret_key: str | None = field(default=None, repr=False)

    def environment(self) -> dict[str, str]:
        """The same, for a child process or a shell."""
        values = {
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_REGION": self.region,
            "AWS_DEFAULT_REGION": self.region,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
        }
        return {name: value for name, value in values.items() if value}


class Store(Protocol):
    """Every failure is a `SlipwayError` that names the place."""

    uri: str

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None: ...

    def put_new(self, key: str, data: bytes) -> bool:
        """Write only if `key` is absent. Of several writers at once, exactly one gets True."""

    def update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> None:
        """Replaces an object atomically with what `change` makes of it. If that is None, nothing is written.

        `change` is called again whenever another writer came first, so it must be safe to repeat.
        """

    def download(self, key: str, path: Path) -> str:
        """Replaces `path` in one step, and gives the XXH3-128 of what it wrote."""

    def reading(self, key: str) -> AbstractContextManager[IO[bytes]]: ...

    def writing(self, key: str, size: int) -> AbstractContextManager[Write]:
        """Streams an object of `size` bytes, which appears only if the block ends without an error."""

    def entry(self, key: str) -> Entry | None: ...

    def entries(self, prefix: str = "") -> Iterator[Entry]:
        """Every object under the folder `prefix`, which is empty or ends in `/`, in the order of their keys."""

    def folders(self, prefix: str = "") -> list[str]:
        """The names of the folders directly under `prefix`."""

    def delete(self, keys: list[str]) -> None: ...

    def abandon(self, keys: list[str]) -> None:
        """Remove what killed writers of these keys left unfinished."""

    def clear(self) -> None:
        """Remove every object and unfinished upload, or raise."""


def copy_out(store: Store, key: str, path: Path) -> str:
    """As `Store.download`. Whoever has the old file open keeps it."""
    checksum, staged = xxh3_128(), path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        with store.reading(key) as stream, staged.open("wb") as file:
            while block := stream.read(_BLOCK):
                checksum.update(block)
                file.write(block)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
    return checksum.hexdigest()


def is_loopback(url: str) -> bool:
    """No proxy can reach such an address, whatever HTTP_PROXY says."""
    return re.match(r"https?://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?(/|$)", url) is not None
