"""Ties a provider process to the engine that started it.

A killed Pulumi CLI leaves its providers and language host running, and its lock names only itself. So each provider
holds a shared file lock, by which others can prove that none is left, and ends itself and its work with the engine.
"""

import fcntl
import json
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
        with suppress(psutil.Error):
            if engine := _engine():
                # This process may be one of them itself, and has work to end first.
                plugins = [child for child in engine.children() if child.pid != os.getpid()]
                threading.Thread(target=_watch, args=(engine, plugins, site), daemon=True).start()


def note_plugins(site: Site) -> None:
    """Called by the program. It dies with the engine, perhaps before any provider is there to end the language host."""
    with suppress(psutil.Error), _lock_file(site) as file:
        if engine := _engine():
            file.truncate(0)
            file.write(json.dumps([(each.pid, each.create_time()) for each in engine.children()]).encode())


def end_noted_plugins(site: Site) -> None:
    """For when their engine is known to be dead. The start time tells them from a stranger with the same number."""
    with suppress(ValueError), _lock_file(site) as file:
        for pid, started in json.loads(Path(file.name).read_bytes()):
            with suppress(psutil.Error):
                if (plugin := psutil.Process(pid)).create_time() == started:
                    plugin.kill()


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


def _engine() -> psutil.Process | None:
    return next((parent for parent in psutil.Process().parents()[:3] if parent.name() == "pulumi"), None)


def _watch(engine: psutil.Process, plugins: list[psutil.Process], site: Site) -> None:
    while processes.is_alive(engine):
        time.sleep(0.1)
    for plugin in plugins:
        with suppress(psutil.Error):
            plugin.kill()
    with suppress(SlipwayError):
        processes.stop(builds_of(site), grace=0)
    os._exit(1)
