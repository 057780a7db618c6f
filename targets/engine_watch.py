"""Ties Pulumi's plugins to the engine that started them.

A killed Pulumi CLI leaves its providers and language host running, and its lock names only itself. So each working
provider holds a shared file lock, by which others can prove that none is left. It and the program watch the engine, and
whichever notices its death ends the unfinished work, the other plugins and itself.
"""

import atexit
import fcntl
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

import psutil

from stack_state.home import Home
from stack_state.site import Site
from submission.errors import SlipwayError
from targets import processes, scratch

_PLUGIN = re.compile(r"\bpulumi(-language-|-resource-|\.dynamic\b)")
_ADDRESS = re.compile(r"127\.0\.0\.1:\d+")
# How long an idle watcher lets a busy one go first.
_HEAD_START = 0.5

_held: dict[Path, IO[bytes]] = {}
_unfinished: set[Path] = set()
_once = threading.Lock()


def attend(site: Site) -> None:
    """Called by a provider before it touches anything."""
    watch()
    with _once:
        if (path := site.local_home.lock(_lock_name(site))) not in _held:
            _held[path] = path.open("ab")
            fcntl.flock(_held[path], fcntl.LOCK_SH)


def watch() -> None:
    """From now on, this process does not outlive the engine that started it."""
    with _once:
        _start_watching()


@contextmanager
def ending_with_the_engine(tag: Path) -> Iterator[None]:
    """For a child whose success only this process could record."""
    _unfinished.add(tag)
    try:
        yield
    finally:
        _unfinished.discard(tag)


def providers_are_gone(site: Site, wait_seconds: float) -> bool:
    deadline = time.monotonic() + wait_seconds
    with suppress(FileNotFoundError), (site.local_home.locks / _lock_name(site)).open("rb") as file:
        while not _is_free(file):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
    return True


def stray_plugins(home: Home) -> list[psutil.Process]:
    """Those that were started for this home by an engine that is gone."""

    def is_stray(plugin: psutil.Process) -> bool:
        return plugin.environ().get("SLIPWAY_HOME") == str(home.root) and _engine_of(plugin) is None

    return _plugins(is_stray)


def end_strays(home: Home) -> None:
    processes.kill(stray_plugins(home))
    scratch.remove_abandoned(home)


def _lock_name(site: Site) -> str:
    return f"{site.submission_id}.providers"


def _is_free(file: IO[bytes]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _plugins(chosen: Callable[[psutil.Process], bool]) -> list[psutil.Process]:
    """An engine gives each of its plugins its own address as an argument."""
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            words = (process := psutil.Process(pid)).cmdline()
            if _PLUGIN.search(" ".join(words[:4])) and any(map(_ADDRESS.fullmatch, words)) and chosen(process):
                found.append(process)
    return found


def _engine_of(process: psutil.Process) -> psutil.Process | None:
    return next((parent for parent in process.parents()[:3] if parent.name() == "pulumi"), None)


@cache
def _start_watching() -> None:
    with suppress(psutil.Error):
        own = psutil.Process()
        if engine := _engine_of(own):
            plugin = next(each for each in [own, *own.parents()] if each.ppid() == engine.pid)
            watcher = threading.Thread(target=_watch, args=(engine, plugin.cmdline()[-1]), daemon=True)
            watcher.start()
            # A program fails as soon as its engine is gone, and may be the only watcher.
            atexit.register(lambda: watcher.join(0 if processes.is_alive(engine) else None))


def _watch(engine: psutil.Process, address: str) -> None:
    while processes.is_alive(engine):
        time.sleep(0.1)
    try:
        time.sleep(0 if _unfinished else _HEAD_START)
        for tag in list(_unfinished):
            with suppress(SlipwayError):
                processes.stop(tag, grace=0)
        scratch.remove_abandoned(Home.default())
        # They are looked for only now: an engine starts providers all through an update, and never calls some.
        plugins = _plugins(lambda plugin: address in plugin.cmdline() and _engine_of(plugin) is None)
        processes.kill([plugin for plugin in plugins if plugin.pid != os.getpid()])
    finally:
        os._exit(1)
