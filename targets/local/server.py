"""Starts `python -m serving` as a detached, supervised process, and explains why one did not become ready."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from submission.disk import disk_full_error, mentions_no_space
from submission.errors import SlipwayError
from targets import processes
from targets.local import supervised

READY_TIMEOUT_SECONDS = 1800


class Server(NamedTuple):
    supervisor: subprocess.Popen[bytes]
    port: int


def launch(tag: Path, arguments: list[str], environment: dict[str, str]) -> Server:
    """Starts the server in place of any other with this tag. It dies with this process until restarts are enabled."""
    processes.stop(tag, grace=0)
    # The socket is bound here and inherited, so nothing can take the port while the server starts.
    with processes.listen() as listener:
        command = [sys.executable, "-m", "serving", *arguments, "--fd", str(listener.fileno())]
        supervisor = supervised.start(
            tag, command, environment, listener, dies_with_caller=True, health_path="/healthz"
        )
        return Server(supervisor, listener.getsockname()[1])


def start_error(subject: str, tag: Path, exit_code: int | None) -> SlipwayError:
    """`exit_code` is None for a server that has run out of time."""
    too_slow = f"was not ready after {READY_TIMEOUT_SECONDS} s"
    last_lines = "\n".join(processes.log_tail(tag).splitlines()[-8:])
    outcome = too_slow if exit_code is None else processes.describe_exit(exit_code)
    text = f"{subject} {outcome}. Its log ends:\n{last_lines}"
    return disk_full_error(tag.parent, text) if mentions_no_space(last_lines) else SlipwayError(text)
