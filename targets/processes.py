"""Starts, finds and stops detached processes, which outlive the process that started them.

Each carries a tag in its environment, and is found by that alone. Unlike a recorded process id, the tag is there from
the first instruction, passes to children, and never matches an unrelated process. Tags are paths, so one call can
stop everything under a folder.
"""

import os
import random
import socket
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from submission.errors import SlipwayError

TAG_VARIABLE = "SLIPWAY_PROCESS"
LOOPBACK = "127.0.0.1"
# These are below the kernel's ephemeral range, so a remembered port tends to stay free.
_PORTS = range(20_000, 32_000)
_KILL_TIMEOUT_SECONDS = 30
# Prefixes of `NAME=`, so an entry that ends in `=` matches that one variable only.
_NOT_INHERITED = ("PULUMI_", "SLIPWAY_PROGRESS", "SLIPWAY_STATE_RESTORED", "SLIPWAY_API_KEY", "HF_TOKEN=")


def start(
    tag: Path,
    command: Sequence[str | Path],
    environment: Mapping[str, str],
    *,
    listener: socket.socket | None = None,
    pipe_output: bool = False,
) -> subprocess.Popen[bytes]:
    """Starts a detached process whose output goes to `log_path(tag)`. An inherited pipe would hang `pulumi up`."""
    inherited = {name: value for name, value in os.environ.items() if not f"{name}=".startswith(_NOT_INHERITED)}
    tag.parent.mkdir(parents=True, exist_ok=True)
    log_path(tag).unlink(missing_ok=True)
    with log_path(tag).open("ab") as log:
        return subprocess.Popen(
            command,
            env={**inherited, **environment, TAG_VARIABLE: str(tag)},
            cwd=tag.parent,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if pipe_output else log,
            stderr=log,
            pass_fds=[listener.fileno()] if listener else [],
            start_new_session=True,
        )


def log_path(tag: Path) -> Path:
    return tag.with_name(f"{tag.name}.log")


def log_tail(tag: Path, size: int = 64_000) -> str:
    with suppress(FileNotFoundError), log_path(tag).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - size))
        return log.read().decode(errors="replace").strip()
    return ""


def tagged(under: Path) -> dict[psutil.Process, Path]:
    """Returns the running processes whose tag is `under` or lies below it, each with its tag."""
    found = {}
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if (tag := process.environ().get(TAG_VARIABLE)) and Path(tag).is_relative_to(under):
                found[process] = Path(tag)
    return found


def is_alive(process: psutil.Process) -> bool:
    """Returns whether the process runs. A zombie counts while it has other threads, which may hold its ports."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def stop(under: Path, grace: float = 10) -> None:
    """Ends everything tagged `under`, and returns only once it is gone.

    Parents get SIGTERM first, so that they can finish their work with their children. The rest is killed after `grace`.
    """
    while victims := set(tagged(under)):  # a supervisor may just have started its child again
        children: set[psutil.Process] = set()
        for parent in victims:
            with suppress(psutil.Error):  # a child that calls setproctitle overwrites its environment, and so its tag
                children.update(parent.children(recursive=True))
        _signal_and_wait(victims | children, psutil.Process.resume, 0)  # a stopped process would not act on SIGTERM
        _signal_and_wait(victims - children, psutil.Process.terminate, grace)
        kill(victims | children)


def kill(victims: Collection[psutil.Process]) -> None:
    """Kills the processes, and waits until they are gone."""
    if survivors := _signal_and_wait(victims, psutil.Process.kill, _KILL_TIMEOUT_SECONDS):
        raise SlipwayError(f"Process {survivors[0].pid} does not end, even when killed.")


def _signal_and_wait(
    victims: Collection[psutil.Process], signal: Callable[[psutil.Process], None], wait_seconds: float
) -> list[psutil.Process]:
    for process in victims:
        with suppress(psutil.NoSuchProcess):
            signal(process)
    deadline = time.monotonic() + wait_seconds
    while (alive := list(filter(is_alive, victims))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return alive


def describe_exit(code: int) -> str:
    if code == -9:
        return "was killed (signal 9, which often means that the machine ran out of memory)"
    return f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"


def listen(preferred: int | None = None) -> socket.socket:
    """Returns a listening loopback socket, on the `preferred` port if that is free and otherwise on another."""
    for port in [*([preferred] if preferred else []), *random.sample(_PORTS, 200)]:
        with suppress(OSError):
            return socket.create_server((LOOPBACK, port), backlog=1024)
    raise SlipwayError(f"No free port on {LOOPBACK} between {_PORTS.start} and {_PORTS.stop}.")
