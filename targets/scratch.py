"""Temporary folders, each locked by its creator so that those left by a killed process can be found and removed."""

import fcntl
import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stack_state.home import Home

_LOCK = ".in-use"


@contextmanager
def folder(home: Home) -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(prefix=_prefix(home), ignore_cleanup_errors=True) as name,
        Path(name, f"{_LOCK}.new").open("wb") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        Path(lock.name).rename(Path(name, _LOCK))  # so that no one ever sees it unlocked
        yield Path(name)


def abandoned(home: Home) -> list[Path]:
    found = []
    for path in Path(tempfile.gettempdir()).glob(f"{_prefix(home)}*/{_LOCK}"):
        with suppress(OSError), path.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            found.append(path.parent)
    return found


def remove_abandoned(home: Home) -> None:
    for path in abandoned(home):
        shutil.rmtree(path, ignore_errors=True)


def _prefix(home: Home) -> str:
    return f"slipway-{hashlib.sha256(bytes(home.root)).hexdigest()[:8]}-"
