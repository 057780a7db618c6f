"""Processes that outlive their starter.

Each carries a tag in its environment, and is found by that alone. Unlike a recorded process id, the tag is there from
the first instruction, passes to children, and can never point at a stranger. Tags are paths, so a folder's owner can
stop everything under it.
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

TAG = "SLIPWAY_PROCESS"
LOOPBACK = "127.0.0.1"
# Below the range from which kernels number outgoing connections, so that a remembered port tends to stay free.
_PORTS = range(20_000, 32_000)
_KILL_SECONDS = 30
_NOT_INHERITED = ("PULUMI_", "SLIPWAY_PROGRESS", "SLIPWAY_STATE_RESTORED", "SLIPWAY_API_KEY", "HF_TOKEN=")


def start(
    tag: Path,
    command: Sequence[str | Path],
    environment: Mapping[str, str],
    *,
    listener: socket.socket | None = None,
    pipe_output: bool = False,
) -> subprocess.Popen[bytes]:
    """Starts a detached process whose output goes to `log_of(tag)`. An inherited pipe would hang `pulumi up`."""
    inherited = {name: value for name, value in os.environ.items() if not f"{name}=".startswith(_NOT_INHERITED)}
    tag.parent.mkdir(parents=True, exist_ok=True)
    log_of(tag).unlink(missing_ok=True)
    with log_of(tag).open("ab") as log:
        return subprocess.Popen(
            command,
            env={**inherited, **environment, TAG: str(tag)},
            cwd=tag.parent,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if pipe_output else log,
            stderr=log,
            pass_fds=[listener.fileno()] if listener else [],
            start_new_session=True,
        )


def log_of(tag: Path) -> Path:
    return tag.with_name(f"{tag.name}.log")


def log_tail(tag: Path, size: int = 64_000) -> str:
    with suppress(FileNotFoundError), log_of(tag).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - size))
        return log.read().decode(errors="replace").strip()
    return ""


def tagged(under: Path) -> dict[psutil.Process, Path]:
    """The living processes whose tag is `under` or lies below it."""
    found = {}
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if (tag := process.environ().get(TAG)) and Path(tag).is_relative_to(under):
                found[process] = Path(tag)
    return found


def is_alive(process: psutil.Process) -> bool:
    """A process shows as a zombie once its first thread has gone, while the others may still hold its ports."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def stop(under: Path, grace: float = 10) -> None:
    """Ends everything tagged `under`, and returns only once it is gone.

    Parents are asked first, so that they can finish their work with their children. The rest is killed after `grace`.
    """
    while doomed := set(tagged(under)):  # a supervisor may just have started its child again
        children: set[psutil.Process] = set()
        for parent in doomed:
            with suppress(psutil.Error):
                children.update(parent.children(recursive=True))  # one that renames itself overwrites its tag
        _end(doomed - children, psutil.Process.terminate, grace)
        kill(doomed | children)


def kill(doomed: Collection[psutil.Process]) -> None:
    """Returns only once they are gone."""
    if survivors := _end(doomed, psutil.Process.kill, _KILL_SECONDS):
        raise SlipwayError(f"Process {survivors[0].pid} does not end, even when killed.")


def _end(
    doomed: Collection[psutil.Process], signal: Callable[[psutil.Process], None], wait_seconds: float
) -> list[psutil.Process]:
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            signal(process)
    deadline = time.monotonic() + wait_seconds
    while (alive := list(filter(is_alive, doomed))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return alive


def describe_exit(code: int) -> str:
    if code == -9:
        return "was killed (signal 9, which often means that the machine ran out of memory)"
    return f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"


def listen(preferred: int | None = None) -> socket.socket:
    """A listening loopback socket: on `preferred` if that is free, else on another port."""
    for port in [*([preferred] if preferred else []), *random.sample(_PORTS, 200)]:
        with suppress(OSError):
            return socket.create_server((LOOPBACK, port), backlog=1024)
    raise SlipwayError(f"No free port on {LOOPBACK} between {_PORTS.start} and {_PORTS.stop}.")
