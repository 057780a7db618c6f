"""A `Store` in a local folder. Writes are atomic: a reader sees a whole file or none."""

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from storage.objects import ObjectInfo, Write, download_to_file
from submission.disk import raising_disk_full_error
from submission.errors import SlipwayError

_STAGING_SUFFIX = ".unfinished"


class FolderStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.uri = str(root)

    def get(self, key: str) -> bytes | None:
        with self._translate_errors(), suppress(FileNotFoundError):
            return (self.root / key).read_bytes()
        return None

    def put(self, key: str, data: bytes) -> None:
        with self._staging_file(key, data) as staged:
            staged.replace(self.root / key)

    def put_if_absent(self, key: str, data: bytes) -> bool:
        with self._staging_file(key, data) as staged, suppress(FileExistsError):
            os.link(staged, self.root / key)
            return True
        return False

    def update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> None:
        with self._translate_errors():
            self.root.mkdir(parents=True, exist_ok=True)
            folder = os.open(self.root, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            if (data := change(self.get(key))) is not None:
                self.put(key, data)
        finally:
            os.close(folder)

    def download(self, key: str, path: Path) -> str:
        """Copies the object to `path`, and returns its checksum."""
        return download_to_file(self, key, path)

    @contextmanager
    def open_read(self, key: str) -> Iterator[IO[bytes]]:
        with self._translate_errors(), (self.root / key).open("rb", buffering=0) as stream:
            yield stream

    @contextmanager
    def open_write(self, key: str, size: int) -> Iterator[Write]:
        with self._staging_file(key) as staged:
            with staged.open("r+b") as stream:
                yield stream.write
            staged.replace(self.root / key)

    def entry(self, key: str) -> ObjectInfo | None:
        with self._translate_errors(), suppress(FileNotFoundError):
            stat = (self.root / key).stat()
            return ObjectInfo(key, stat.st_size, str(stat.st_mtime_ns))
        return None

    def entries(self, prefix: str = "") -> Iterator[ObjectInfo]:
        for path in sorted((self.root / prefix).rglob("*"), key=str):
            is_object = path.is_file() and path.suffix != _STAGING_SUFFIX
            if is_object and (entry := self.entry(path.relative_to(self.root).as_posix())):
                yield entry

    def top_level_entries(self) -> list[ObjectInfo]:
        """Lists the files and folders directly under the root."""
        with self._translate_errors(), suppress(FileNotFoundError):
            return [entry for path in sorted(self.root.iterdir()) if (entry := self.entry(path.name))]
        return []

    def folders(self, prefix: str = "") -> list[str]:
        return sorted(path.name for path in (self.root / prefix).glob("*") if path.is_dir())

    def delete(self, keys: list[str]) -> None:
        with self._translate_errors():
            for key in keys:
                (self.root / key).unlink(missing_ok=True)

    def purge(self, prefix: str = "") -> None:
        """Does nothing, since a folder keeps no old versions."""

    def abort_uploads(self, keys: list[str]) -> None:
        with self._translate_errors():
            for path in list(self.root.glob(f"*{_STAGING_SUFFIX}")):
                if re.sub(r"\.[0-9a-f]{32}$", "", path.stem) in keys:
                    path.unlink(missing_ok=True)

    def clear(self) -> None:
        # Only the outcome counts, since another process may be removing the same files.
        for _ in range(3):
            shutil.rmtree(self.root, ignore_errors=True)
            if not self.root.exists():
                return
        with self._translate_errors(), suppress(FileNotFoundError):
            shutil.rmtree(self.root)

    @contextmanager
    def _staging_file(self, key: str, data: bytes = b"") -> Iterator[Path]:
        staged = self.root / f"{key}.{uuid.uuid4().hex}{_STAGING_SUFFIX}"
        with self._translate_errors():
            staged.parent.mkdir(parents=True, exist_ok=True)
            try:
                staged.write_bytes(data)
                yield staged
            finally:
                staged.unlink(missing_ok=True)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with raising_disk_full_error(self.root):
                yield
        except OSError as error:
            raise SlipwayError(f"Cannot use {error.filename or self.root}: {error.strerror}.") from None
