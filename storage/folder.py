"""A folder as a store. Writes are atomic: a reader sees a whole file or none."""

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from storage.objects import Entry, Write, copy_out
from submission.disk import disk_full_error, is_out_of_space
from submission.errors import SlipwayError

_UNFINISHED = ".unfinished"


class FolderStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.uri = str(root)

    def get(self, key: str) -> bytes | None:
        with self._explained(), suppress(FileNotFoundError):
            return (self.root / key).read_bytes()
        return None

    def put(self, key: str, data: bytes) -> None:
        with self._staged(key, data) as staged:
            staged.replace(self.root / key)

    def put_new(self, key: str, data: bytes) -> bool:
        with self._staged(key, data) as staged, suppress(FileExistsError):
            os.link(staged, self.root / key)
            return True
        return False

    def update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> None:
        with self._explained():
            self.root.mkdir(parents=True, exist_ok=True)
            folder = os.open(self.root, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            if (data := change(self.get(key))) is not None:
                self.put(key, data)
        finally:
            os.close(folder)

    def download(self, key: str, path: Path) -> str:
        return copy_out(self, key, path)

    @contextmanager
    def reading(self, key: str) -> Iterator[IO[bytes]]:
        with self._explained(), (self.root / key).open("rb", buffering=0) as stream:
            yield stream

    @contextmanager
    def writing(self, key: str, size: int) -> Iterator[Write]:
        with self._staged(key, b"") as staged:
            with staged.open("r+b") as stream:
                yield stream.write
            staged.replace(self.root / key)

    def entry(self, key: str) -> Entry | None:
        with self._explained(), suppress(FileNotFoundError):
            stat = (self.root / key).stat()
            return Entry(key, stat.st_size, str(stat.st_mtime_ns))
        return None

    def entries(self, prefix: str = "") -> Iterator[Entry]:
        for path in sorted((self.root / prefix).rglob("*"), key=str):
            with suppress(FileNotFoundError):
                if path.is_file() and path.suffix != _UNFINISHED:
                    stat = path.stat()
                    yield Entry(path.relative_to(self.root).as_posix(), stat.st_size, str(stat.st_mtime_ns))

    def top_level(self) -> list[Entry]:
        """As `entries`, without going into folders."""
        with self._explained(), suppress(FileNotFoundError):
            return [entry for path in sorted(self.root.iterdir()) if (entry := self.entry(path.name))]
        return []

    def folders(self, prefix: str = "") -> list[str]:
        return sorted(path.name for path in (self.root / prefix).glob("*") if path.is_dir())

    def delete(self, keys: list[str]) -> None:
        with self._explained():
            for key in keys:
                (self.root / key).unlink(missing_ok=True)

    def abandon(self, keys: list[str]) -> None:
        with self._explained():
            for path in list(self.root.glob(f"*{_UNFINISHED}")):
                if re.sub(r"\.[0-9a-f]{32}$", "", path.stem) in keys:
                    path.unlink(missing_ok=True)

    def clear(self) -> None:
        # Errors are judged by the outcome, since another process may be removing the same files.
        for _ in range(3):
            shutil.rmtree(self.root, ignore_errors=True)
            if not self.root.exists():
                return
        with self._explained(), suppress(FileNotFoundError):
            shutil.rmtree(self.root)

    @contextmanager
    def _staged(self, key: str, data: bytes) -> Iterator[Path]:
        staged = self.root / f"{key}.{uuid.uuid4().hex}{_UNFINISHED}"
        with self._explained():
            staged.parent.mkdir(parents=True, exist_ok=True)
            try:
                staged.write_bytes(data)
                yield staged
            finally:
                staged.unlink(missing_ok=True)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if is_out_of_space(error):
                raise disk_full_error(self.root) from None
            raise SlipwayError(f"Cannot use {error.filename or self.root}: {error.strerror}.") from None
