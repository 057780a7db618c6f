"""Where a checkpoint is read from: one commit of a Hub repo, or a folder, behind one interface."""

import threading
from typing import Protocol

from submission.errors import RefusedError
from submission.sources import is_folder, split_subfolder

SMALL_FILE_LIMIT = 128 * 2**20


class Reader(Protocol):
    """A cursor in one file, for one thread."""

    def expect(self, end: int) -> None:
        """Says that the reads to come go forward to `end`, so that one request can serve them all."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills all of `buffer`, or raises."""

    def close(self) -> None: ...


class Source(Protocol):
    # How messages name it.
    label: str
    # The size of each file at its top level.
    files: dict[str, int]

    @property
    def commit(self) -> str: ...

    @property
    def streams(self) -> int:
        """How many readers at once serve it best."""

    def open(self, name: str) -> Reader: ...

    def nested_files(self) -> list[str]:
        """Returns the paths of files in its subfolders, or of the first of them where there are very many."""

    def quantized_from(self) -> str | None:
        """Returns the repo that the Hub says this one is a quantization of."""

    def confirm(self) -> None:
        """Refuses if the files are no longer those of `commit`."""


def open_source(source: str, revision: str, token: str | None, stop: threading.Event | None = None) -> Source:
    """`stop` makes it a source for a build: more patient with faults, until the event is set."""
    if is_folder(source):
        from storage.folder_source import FolderSource

        return FolderSource(source, revision)
    from storage.hub import HubRepo  # requests takes a tenth of a second to import

    repo, subfolder = split_subfolder(source)
    return HubRepo(repo, token, stop).at(revision, subfolder)


def read_range(source: Source, name: str, offset: int, size: int) -> bytes:
    buffer = bytearray(size)
    reader = source.open(name)
    try:
        reader.read_into(offset, memoryview(buffer))
    finally:
        reader.close()
    return bytes(buffer)


def read_whole(source: Source, name: str, limit: int | None = None) -> bytes:
    size, limit = source.files[name], limit or SMALL_FILE_LIMIT
    if size > limit:
        raise RefusedError(
            f"{source.label}: {name} has {size:,} bytes, and such a file may have at most {limit:,}. "
            "Upload the right file."
        )
    return read_range(source, name, 0, size)
