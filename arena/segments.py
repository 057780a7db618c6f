"""A segment of events in a router's spool, and its way into S3."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from arena.events import Stream, segment_key
from storage.store import Store
from submission.errors import SlipwayError

# The last chunk is sent again whenever it has grown, so this bounds the cost of storing one vote.
_CHUNK_BYTES = 2**17
_BLOCK_BYTES = 2**20
_COMPACTION_TIMEOUT_SECONDS = 600


@dataclass(eq=False)
class Segment:
    stream: Stream
    path: Path
    # The bytes that have been appended, and those that are in S3.
    size: int = 0
    uploaded: int = 0
    _chunk_start: int = 0

    @property
    def _key(self) -> str:
        return segment_key(self.stream, self.path.stem)

    def append(self, line: bytes) -> None:
        """Raises OSError unless the whole line is written. The next line then overwrites what there is of it."""
        if not self.size:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.touch(0o600)
        try:
            with self.path.open("r+b") as file:
                file.seek(self.size)
                file.write(line)
        except OSError:
            if not self.size:
                self.path.unlink()
            raise
        self.size += len(line)

    def sync(self) -> None:
        with self.path.open("rb") as file:
            os.fsync(file.fileno())

    def upload(self, store: Store, size: int) -> None:
        """Stores the first `size` bytes as chunks."""
        with self.path.open("rb") as file:
            while self.uploaded < size:
                file.seek(start := self._chunk_start)
                chunk = file.read(min(_CHUNK_BYTES, size - start))
                chunk += b"" if chunk.endswith(b"\n") else file.readline()
                _grow(store, f"{self._key}/{start:010}.jsonl", chunk)
                self.uploaded = start + len(chunk)
                if len(chunk) >= _CHUNK_BYTES:
                    self._chunk_start = self.uploaded

    def compact(self, store: Store) -> None:
        """Replaces the chunks by one Parquet object, and removes the segment from the spool."""
        parquet = self.path.with_suffix(".parquet")
        try:
            if not parquet.exists():
                self._convert(parquet)
            with parquet.open("rb") as file, store.open_write(f"{self._key}.parquet", parquet.stat().st_size) as write:
                while block := file.read(_BLOCK_BYTES):
                    write(block)
        except subprocess.SubprocessError as error:
            raise SlipwayError(f"{self.path.name} cannot be converted to Parquet ({type(error).__name__}).") from None
        store.delete([entry.key for entry in store.entries(f"{self._key}/")])
        store.purge(f"{self._key}/")
        parquet.unlink()
        self.path.unlink()

    def _convert(self, parquet: Path) -> None:
        """Runs DuckDB in a process of its own, so that it takes neither the router's memory nor its interpreter."""
        staged = parquet.with_suffix(".unfinished")
        command = [sys.executable, "-P", "-m", "arena.compaction", self.stream, str(self.path), str(staged)]
        subprocess.run(command, check=True, capture_output=True, timeout=_COMPACTION_TIMEOUT_SECONDS)
        with staged.open("rb") as file:
            os.fsync(file.fileno())
        staged.replace(parquet)


def _grow(store: Store, key: str, chunk: bytes) -> None:
    """Writes conditionally, so that an earlier write which timed out cannot land on top of this one."""
    store.update(key, lambda stored: chunk if len(chunk) > len(stored or b"") else None)
