"""Detection and reporting of full disks, and an atomic file write that a full disk cannot damage."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from submission.errors import DiskFullError

# A disk with less than this is full. An update writes about as much in checkpoints, events and logs.
MIN_FREE_BYTES = 512 * 2**10
_MIN_FREE_INODES = 32
# The messages of the C library, Go and MinIO.
_NO_SPACE = re.compile(r"no space left on device|dis[ck] quota exceeded|XMinioStorageFull", re.IGNORECASE)
_DISK_FULL_PHRASE = "is full (no space left on device, mounted at"


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def mentions_no_space(text: str) -> bool:
    """Returns whether another program's output reports a full disk."""
    return _NO_SPACE.search(text) is not None


def has_disk_full_error(text: str) -> bool:
    """Returns whether the text already contains the message of `disk_full_error`."""
    return _DISK_FULL_PHRASE in text


def is_full(path: Path, min_free_bytes: int = MIN_FREE_BYTES) -> bool:
    """Returns whether the disk that holds `path`, or would hold it, has run out of blocks or inodes."""
    try:
        disk = os.statvfs(_nearest_existing(path))
    except OSError:
        return False
    # Some file systems count no blocks or no inodes at all.
    lacks_blocks = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < min_free_bytes
    return lacks_blocks or (disk.f_files > 0 and disk.f_favail < _MIN_FREE_INODES)


def preferred_temp_folder() -> Path:
    """Returns the temp folder even if it is full, where `tempfile.gettempdir` would skip it or fail."""
    return Path(os.environ.get("TMPDIR") or "/tmp")


def disk_full_error(path: Path, detail: str = "") -> DiskFullError:
    existing = _nearest_existing(path)
    mount = next((folder for folder in (existing, *existing.parents) if os.path.ismount(folder)), existing.anchor)
    problem = f"The disk that holds {path} {_DISK_FULL_PHRASE} {mount})."
    return DiskFullError(f"{problem} Make room on it, and run the command again.\n{detail}".strip())


def require_free_space(*paths: Path) -> None:
    for path in paths:
        if is_full(path):
            raise disk_full_error(path)


@contextmanager
def raising_disk_full_error(path: Path) -> Iterator[None]:
    """Turns an out-of-space error into a `DiskFullError` that names `path`, since a failed `write` names no file."""
    try:
        yield
    except OSError as error:
        if is_out_of_space(error):
            raise disk_full_error(path) from None
        raise


def write_atomically(path: Path, data: bytes) -> None:
    with writing_atomically(path) as file:
        file.write(data)


@contextmanager
def writing_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Writes the whole file or leaves it unchanged. Keeps the file's mode, and follows a symbolic link."""
    target = Path(os.path.realpath(path))
    is_replaceable = target.is_file() and os.access(target, os.W_OK) and os.access(target.parent, os.W_OK)
    with raising_disk_full_error(path):
        if path.exists() and not is_replaceable:  # a pipe, a device, or a file whose permissions must decide
            with path.open("wb") as file:
                yield file
            return
        staged = target.with_name(f".slipway-{uuid.uuid4().hex}")
        try:
            with staged.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # a network file system reports a full disk only now
            if is_replaceable:
                shutil.copymode(target, staged)
            staged.replace(target)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        finally:
            staged.unlink(missing_ok=True)


def _nearest_existing(path: Path) -> Path:
    path = Path(os.path.realpath(path))
    return next(each for each in (path, *path.parents) if os.path.lexists(each))
