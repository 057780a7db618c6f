"""The `Source` interface: the files of one checkpoint, from a commit of a Hub repo or from a folder."""

import threading
from contextlib import closing
from typing import Protocol

from submission.errors import RefusedError
from submission.sources import is_folder, split_subfolder

SMALL_FILE_LIMIT = 128 * 2**20


class Reader(Protocol):
    """An open file of a source, for one thread."""

    def expect(self, end: int) -> None:
        """Announces sequential reads up to `end`, so that one request can serve them all."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills all of `buffer`, or raises."""

    def close(self) -> None: ...


class Source(Protocol):
    # The source's name in messages.
    label: str
    # The size of each file at its top level.
    files: dict[str, int]

    @property
    def commit(self) -> str: ...

    @property
    def max_readers(self) -> int:
        """Returns the best number of concurrent readers."""

    def open(self, name: str) -> Reader: ...

    def nested_files(self) -> list[str]:
        """Returns the paths of files in its subfolders, up to a limit."""

    def quantized_from(self) -> str | None:
        """Returns the repo that the Hub says this one is a quantization of."""

    def require_unchanged(self) -> None:
        """Raises if the files no longer match `commit`."""


def open_source(source: str, revision: str, token: str | None, stop: threading.Event | None = None) -> Source:
    """Opens a folder or a Hub repo. With `stop`, as in a build, reads retry for longer, and give up when it is set."""
    if is_folder(source):
        from storage.folder_source import FolderSource

        return FolderSource(source, revision)
    from storage.hub import HubRepo  # requests and HfApi are slow to import

    repo, subfolder = split_subfolder(source)
    return HubRepo(repo, token, stop).at(revision, subfolder)


def read_range(source: Source, name: str, offset: int, size: int) -> bytes:
    buffer = bytearray(size)
    with closing(source.open(name)) as reader:
        reader.read_into(offset, memoryview(buffer))
    return bytes(buffer)


def read_small_file(source: Source, name: str, limit: int | None = None) -> bytes:
    size, limit = source.files[name], limit or SMALL_FILE_LIMIT
    if size > limit:
        problem = f"{name} has {size:,} bytes, and such a file may have at most {limit:,}"
        raise RefusedError(f"{source.label}: {problem}. Upload the right file.")
    return read_range(source, name, 0, size)
