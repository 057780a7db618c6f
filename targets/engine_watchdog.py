"""Makes Pulumi's plugins exit when the engine that started them dies.

A killed Pulumi CLI leaves its providers and language host running, and the stack's lock names only the CLI. So each
working provider holds a shared file lock, by which others can prove that none is left. The providers and the program
all watch the engine. Whichever notices its death ends the unfinished work, the other plugins and itself.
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
_LOCK_SUFFIX = ".providers"
_ADDRESS = re.compile(r"127\.0\.0\.1:\d+")
# A process with no unfinished child waits this long, so that one with such a child can stop it first.
_HEAD_START_SECONDS = 0.5

_held_locks: dict[Path, IO[bytes]] = {}
_unfinished_tags: set[Path] = set()
_mutex = threading.Lock()


def register_provider(site: Site) -> None:
    """Takes the stack's provider lock and starts the watchdog. A provider calls this before it changes anything."""
    start_watchdog()
    with _mutex:
        if (path := site.local_home.lock(site.submission_id + _LOCK_SUFFIX)) not in _held_locks:
            _held_locks[path] = path.open("ab")
            fcntl.flock(_held_locks[path], fcntl.LOCK_SH)


def start_watchdog() -> None:
    """Starts a thread that ends this process when the engine that started it dies."""
    with _mutex:
        _start_watching()


@contextmanager
def kill_if_engine_dies(tag: Path) -> Iterator[None]:
    """Kills the tagged child if the engine dies within the block, since nothing could record its success."""
    _unfinished_tags.add(tag)
    try:
        yield
    finally:
        _unfinished_tags.discard(tag)


def providers_are_gone(site: Site, wait_seconds: float) -> bool:
    deadline = time.monotonic() + wait_seconds
    with suppress(FileNotFoundError), (site.local_home.locks / (site.submission_id + _LOCK_SUFFIX)).open("rb") as file:
        while not _try_lock(file):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
    return True


def orphaned_plugins(home: Home) -> list[psutil.Process]:
    """Lists the plugins that were started for this home by an engine that has died."""
    return _plugins(lambda each: each.environ().get("SLIPWAY_HOME") == str(home.root) and _find_engine(each) is None)


def kill_orphaned_plugins(home: Home) -> None:
    processes.kill(orphaned_plugins(home))
    scratch.remove_abandoned(home)


def _try_lock(file: IO[bytes]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _plugins(matches: Callable[[psutil.Process], bool]) -> list[psutil.Process]:
    """Lists the plugin processes that `matches` accepts. Each has its engine's address as an argument."""
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            words = (process := psutil.Process(pid)).cmdline()
            if _PLUGIN.search(" ".join(words[:4])) and any(map(_ADDRESS.fullmatch, words)) and matches(process):
                found.append(process)
    return found


def _find_engine(process: psutil.Process) -> psutil.Process | None:
    return next((parent for parent in process.parents()[:3] if parent.name() == "pulumi"), None)


@cache
def _start_watching() -> None:
    with suppress(psutil.Error):
        own = psutil.Process()
        if engine := _find_engine(own):
            plugin = next(each for each in [own, *own.parents()] if each.ppid() == engine.pid)
            watcher = threading.Thread(target=_watch, args=(engine, plugin.cmdline()[-1]), daemon=True)
            watcher.start()
            # A program fails as soon as its engine is gone, and may be the only watcher.
            atexit.register(lambda: watcher.join(0 if processes.is_alive(engine) else None))


def _watch(engine: psutil.Process, address: str) -> None:
    while processes.is_alive(engine):
        time.sleep(0.1)
    try:
        time.sleep(0 if _unfinished_tags else _HEAD_START_SECONDS)
        for tag in list(_unfinished_tags):
            with suppress(SlipwayError):
                processes.stop(tag, grace=0)
        scratch.remove_abandoned(Home.default())
        # Plugins are listed only now: an engine starts providers all through an update, and never calls some.
        plugins = _plugins(lambda plugin: address in plugin.cmdline() and _find_engine(plugin) is None)
        processes.kill([plugin for plugin in plugins if plugin.pid != os.getpid()])
    finally:
        os._exit(1)
