"""Starts processes under `supervisor.py`, which restarts them once they have been seen to work."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from targets import processes
from targets.local import supervisor


def start(
    tag: Path,
    command: Sequence[str | Path],
    environment: Mapping[str, str],
    listener: socket.socket | None = None,
    dies_with_caller: bool = False,
    health_path: str = "",
) -> subprocess.Popen[bytes]:
    """Starts and returns the supervisor. `enable_restarts` makes it outlive both the command and the caller.

    With `health_path`, a command that stops answering there is restarted too.
    """
    tag.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{tag}{supervisor.STARTING_SUFFIX}").touch()
    Path(f"{tag}{supervisor.RESTARTS_SUFFIX}").unlink(missing_ok=True)
    arguments = [supervisor.__file__, str(tag), *([str(listener.fileno())] if listener else [])]
    given = {**environment, supervisor.COMMAND_VARIABLE: json.dumps([str(word) for word in command])}
    given |= {supervisor.STARTER_VARIABLE: str(os.getpid())} if dies_with_caller else {}
    given |= {supervisor.HEALTH_VARIABLE: health_path} if health_path else {}
    return processes.start(tag, [sys.executable, "-I", "-S", *arguments], given, listener=listener)


def enable_restarts(tag: Path) -> None:
    Path(f"{tag}{supervisor.STARTING_SUFFIX}").unlink(missing_ok=True)


def restart_count(tag: Path) -> int:
    with suppress(FileNotFoundError):
        return Path(f"{tag}{supervisor.RESTARTS_SUFFIX}").stat().st_size  # the supervisor adds a byte each time
    return 0
