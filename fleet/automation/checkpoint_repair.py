"""Repairs a stack's files in a folder backend, after a full disk or a kill.

Pulumi writes through gocloud's fileblob: to `NAME.<time>.tmp`, then to `NAME.attrs` in place, and then it renames the
first file. When the disk is full, a small file such as a lock stays behind as an empty `.tmp`, which Pulumi then reads
as a lock. A large one is renamed although only a part was written, so the checkpoint is truncated. The next save can
copy that over `NAME.bak`.
"""

import fcntl
import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic_core import from_json

from components.pulumi_errors import LockHolder
from fleet.automation.stale_updates import is_dead
from stack_state.backends import PROJECT, backend_folder
from submission.disk import raising_disk_full_error
from submission.errors import SlipwayError

# Slipway's files under `.pulumi` stay out of Pulumi's folders, since Pulumi fails if a file vanishes as it lists one.
OWN_FOLDER = "slipway"
# Pulumi writes a lock in far less time than this.
_LOCK_WRITE_SECONDS = 1.0
_GZIP_MAGIC = b"\x1f\x8b"


class StackFiles:
    """One stack's files under `root`, which is the backend's `.pulumi` folder."""

    def __init__(self, root: Path, name: str) -> None:
        self.root, self.name = root, name
        self._stacks = root / "stacks" / PROJECT
        self._locks = root / "locks" / "organization" / PROJECT / name
        self._history = root / "history" / PROJECT / name
        self._kept_copy = root / OWN_FOLDER / f"{name}.kept"
        self._truncated_copy = root / OWN_FOLDER / f"{name}.truncated"

    @classmethod
    def for_stack(cls, url: str, name: str) -> "StackFiles | None":
        """Returns None for a backend that is not a folder, and for another project's stack."""
        folder = backend_folder(url)
        return cls(folder / ".pulumi", name) if folder and folder.is_absolute() and "/" not in name else None

    @property
    def checkpoint(self) -> Path:
        compressed = self._stacks / f"{self.name}.json.gz"
        return compressed if compressed.exists() else compressed.with_suffix("")

    @property
    def was_restored(self) -> bool:
        """True if the checkpoint is an earlier copy that no update has brought up to date yet."""
        return self._truncated_copy.exists()

    def repair(self) -> None:
        """Removes unreadable locks, and restores a truncated checkpoint unless an update is running."""
        # If the repair fails, as in a read-only backend, Pulumi reports the damage.
        with suppress(OSError), raising_disk_full_error(self.root):
            self._remove_unreadable_locks()
            for path in (self.root / "meta.yaml", self.root / "meta.yaml.attrs"):
                if path.exists() and not path.stat().st_size:
                    path.unlink()
            for path in (*self._stacks.glob(f"{self.name}.json*.attrs"), *self._locks.glob("*.attrs")):
                _remove_unless_json(path)
            if _is_truncated(self.checkpoint):
                with _locked(self._stacks):
                    if _is_truncated(self.checkpoint) and not self._is_in_use():
                        self._restore()

    def keep_copy(self) -> None:
        """Backs up a whole checkpoint as a hard link, which takes no space and outlives Pulumi's next save."""
        with suppress(OSError):
            if self._kept_copy.exists() and self._kept_copy.samefile(self.checkpoint):
                return
            staged = self._kept_copy.with_suffix(f".{os.getpid()}")
            staged.parent.mkdir(exist_ok=True)
            try:
                os.link(self.checkpoint, staged)
                if _is_whole(staged):
                    staged.replace(self._kept_copy)
            finally:
                staged.unlink(missing_ok=True)

    def drop_copy(self) -> None:
        with suppress(OSError):
            if not _is_truncated(self.checkpoint):
                self._kept_copy.unlink()

    def forget_restore(self) -> None:
        self._truncated_copy.unlink(missing_ok=True)

    def remove_copies(self) -> None:
        """Deletes Slipway's copies of the checkpoint, once the stack is gone."""
        with suppress(OSError):
            for path in (self.root / OWN_FOLDER).glob(f"{self.name}.*"):
                path.unlink()

    def remove_truncated_history(self) -> None:
        """Deletes truncated history entries, since one is enough to make `pulumi stack history` fail."""
        with suppress(OSError):
            for path in self._history.iterdir():
                if path.suffix == ".tmp" or _is_truncated(path):
                    path.unlink()
                    path.with_name(f"{path.name}.attrs").unlink(missing_ok=True)

    def _remove_unreadable_locks(self) -> None:
        """Deletes unfinished locks. That is safe, since a Pulumi whose unfinished lock is deleted fails to take it."""
        for path in (*self._locks.glob("*.tmp"), *self._locks.glob("*.json")):
            with suppress(FileNotFoundError):
                if _read_json(path) is None:
                    age = max(0, time.time() - path.stat().st_mtime)
                    time.sleep(max(0, _LOCK_WRITE_SECONDS - age))
                    _remove_unless_json(path)

    def _is_in_use(self) -> bool:
        """Returns True if a running Pulumi holds a lock. That Pulumi will save again, and has the newest state."""
        locks = filter(None, map(_read_json, self._locks.glob("*.json")))
        holders = (
            LockHolder(str(k.get("hostname")), int(str(k.get("pid", 0))), str(k.get("timestamp"))) for k in locks
        )
        return not all(map(is_dead, holders))

    def _restore(self) -> None:
        checkpoint, copy = self.checkpoint, self._newest_copy()
        if copy is None and self._has_succeeded():
            raise SlipwayError(
                f"{checkpoint} was cut short, and the backend has no whole copy of it. Put one there, or delete the "
                f"file and run `slipway gc --remove {self.name}`, which removes all that the stack made."
            )
        staged = self.root / OWN_FOLDER / f"{self.name}.restoring"
        staged.parent.mkdir(exist_ok=True)
        try:
            if copy:
                _link(copy, staged)
            else:  # what `pulumi stack init` writes
                empty = {"version": 3, "checkpoint": {"stack": f"organization/{PROJECT}/{self.name}"}}
                staged.write_text(json.dumps(empty))
            _link(checkpoint, self._truncated_copy)
            checkpoint.with_name(f"{checkpoint.name}.attrs").unlink(missing_ok=True)
            staged.replace(checkpoint)
        finally:
            staged.unlink(missing_ok=True)
        self.remove_truncated_history()

    def _newest_copy(self) -> Path | None:
        copies = [
            *filter(Path.exists, [self._kept_copy]),
            *self._history.glob("*.checkpoint.json*"),
            *(self.root / "backups" / PROJECT / self.name).glob("*.json*"),
            *self._stacks.glob(f"{self.checkpoint.name}.bak"),
        ]
        return next(filter(_is_whole, sorted(copies, key=lambda path: -path.stat().st_mtime_ns)), None)

    def _has_succeeded(self) -> bool:
        """Returns True if an update ever succeeded, in which case an empty state would lose its pins and API key."""
        updates = filter(None, map(_read_json, self._history.glob("*.history.json*")))
        return any(update.get("result") == "succeeded" for update in updates)


def repair_stacks(url: str, name: str | None) -> None:
    """Repairs one stack or, without a name, each that can be repaired."""
    if name is not None:
        if files := StackFiles.for_stack(url, name):
            files.repair()
    elif folder := backend_folder(url):
        for path in folder.glob(f".pulumi/stacks/{PROJECT}/*"):
            if match := re.fullmatch(r"(.+)\.json(\.gz)?", path.name):
                with suppress(SlipwayError):
                    repair_stacks(url, match[1])


def _read(path: Path) -> bytes:
    """Returns the file's content, decompressed as far as it goes."""
    data = path.read_bytes()
    return zlib.decompressobj(wbits=31).decompress(data) if data.startswith(_GZIP_MAGIC) else data


def _read_json(path: Path) -> dict[str, object] | None:
    with suppress(FileNotFoundError, ValueError, zlib.error):
        return document if isinstance(document := json.loads(_read(path)), dict) else None
    return None


def _is_whole(path: Path) -> bool:
    return "checkpoint" in (_read_json(path) or {})


def _is_truncated(path: Path) -> bool:
    """Returns True if the file is JSON that was cut short. Other damage comes from an edit, and is not repaired."""
    with suppress(FileNotFoundError, ValueError, zlib.error):
        data = _read(path).rstrip(b"\0")  # after a power cut, blocks that were never written read as zeros
        try:
            from_json(data)
        except ValueError as error:
            return "EOF while parsing" in str(error)
    return False


def _remove_unless_json(path: Path) -> None:
    if _read_json(path) is None:
        path.unlink(missing_ok=True)


def _link(source: Path, destination: Path) -> None:
    destination.unlink(missing_ok=True)
    try:
        os.link(source, destination)
    except OSError:  # the file system has no hard links
        shutil.copyfile(source, destination)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, which needs no disk space."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
