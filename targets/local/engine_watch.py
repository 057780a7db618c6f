"""Ties a provider process to the engine that started it.

A killed Pulumi CLI leaves its providers and language host running, and its lock names only itself. So each provider
holds a shared file lock, by which others can prove that none is left, and ends itself and its work with the engine.
"""

import fcntl
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from submission.errors import SlipwayError
from targets.local import processes
from targets.site import Site

_held: list[IO[bytes]] = []
_once = threading.Lock()


def builds_of(site: Site) -> Path:
    """The tag under which the stack's local builds run."""
    return site.folder / "builds"


def attend(site: Site) -> None:
    """Called by a provider before it touches anything."""
    with _once:
        if _held:
            return
        _held.append(_lock_file(site))
        fcntl.flock(_held[0], fcntl.LOCK_SH)
        follow_engine(builds_of(site))


def follow_engine(work: Path | None = None) -> None:
    """When the engine dies, ends its other plugins, the processes tagged `work`, and this one."""
    with suppress(psutil.Error):
        if engine := next((parent for parent in psutil.Process().parents()[:3] if parent.name() == "pulumi"), None):
            # Another watcher is spared, since it may have work of its own to end first.
            plugins = [child for child in engine.children() if "pulumi.dynamic" not in child.cmdline()]
            threading.Thread(target=_watch, args=(engine, plugins, work), daemon=True).start()


def providers_are_gone(site: Site, patience: float) -> bool:
    deadline = time.monotonic() + patience
    with _lock_file(site) as file:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)


def _lock_file(site: Site) -> IO[bytes]:
    return site.local_home.lock(f"{site.submission_id}.providers").open("ab")


def _watch(engine: psutil.Process, plugins: list[psutil.Process], work: Path | None) -> None:
    while processes.is_alive(engine):
        time.sleep(0.1)
    for plugin in plugins:
        with suppress(psutil.Error):
            plugin.kill()
    if work:
        with suppress(SlipwayError):
            processes.stop(work, grace=0)
    os._exit(1)
