"""Keeps one command running: `python supervisor.py TAG [LISTENER]`, with the command in SLIPWAY_SUPERVISED.

There is one for each long-lived process, so it imports nothing of Slipway's and little else. It holds the listening
socket, and so the port, from one run to the next. While `TAG.starting` exists nothing is restarted: the supervisor
exits with the command's status, for its starter to report.
"""

import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from types import FrameType

COMMAND_VARIABLE = "SLIPWAY_SUPERVISED"
# This variable holds a process id. While `TAG.starting` exists, the command does not outlive that process.
STARTER_VARIABLE = "SLIPWAY_STARTER"
STARTING_SUFFIX, RESTARTS_SUFFIX = ".starting", ".restarts"

# The delay before a restart, in seconds, doubles. It is reset after a run that outlasts the maximum.
_MIN_BACKOFF, _MAX_BACKOFF = 0.25, 30.0
# Clients wait through a pause up to this long, and are turned away during a longer one.
_MAX_CLIENT_WAIT_SECONDS = 1.0
_POLL_SECONDS = 0.05


class _Supervisor:
    def __init__(self, command: list[str], tag: str, listener: socket.socket | None) -> None:
        self.command, self.tag, self.listener = command, tag, listener
        self.child = 0
        self.stopping = False

    def run(self) -> int:
        """Returns the command's last exit code, which is negative for a signal."""
        wait = 0.0
        while True:
            began = time.monotonic()
            code = self._run_once()
            was_deleted = not os.access(f"{self.tag}.log", os.F_OK)  # with the stack's folder
            if self.stopping or was_deleted or os.access(self.tag + STARTING_SUFFIX, os.F_OK):
                return code
            was_healthy = time.monotonic() - began > _MAX_BACKOFF
            wait = _MIN_BACKOFF if was_healthy else min(max(2 * wait, _MIN_BACKOFF), _MAX_BACKOFF)
            with suppress(OSError):  # a full disk is no reason to stay down
                os.write(2, f"It ended with code {code}, and is started again in {wait:g} s.\n".encode())
                with open(self.tag + RESTARTS_SUFFIX, "ab") as restarts:  # noqa: PTH123 (pathlib imports slowly)
                    restarts.write(b".")
            self._pause(wait)

    def stop(self, number: int, _frame: FrameType | None = None) -> None:
        self.stopping = True
        if self.child:
            with suppress(ProcessLookupError):
                os.kill(self.child, number)

    def exit_with(self, starter: int) -> None:
        def check_parent(*_: object) -> None:
            is_orphan = os.getppid() != starter
            if not os.access(self.tag + STARTING_SUFFIX, os.F_OK):
                signal.setitimer(signal.ITIMER_REAL, 0)
            elif is_orphan:
                self.stop(signal.SIGKILL)

        signal.signal(signal.SIGALRM, check_parent)
        signal.setitimer(signal.ITIMER_REAL, _POLL_SECONDS, _POLL_SECONDS)

    def _run_once(self) -> int:
        if self.stopping:
            return 0
        self.child = os.posix_spawn(self.command[0], self.command, os.environ, setpgroup=0, setsigdef=[signal.SIGPIPE])
        if self.stopping:
            self.stop(signal.SIGTERM)
        child, status = os.waitpid(self.child, 0)
        self.child = 0
        with suppress(OSError):
            os.killpg(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(status)

    def _pause(self, seconds: float) -> None:
        refusing = [self.listener] if self.listener and seconds > _MAX_CLIENT_WAIT_SECONDS else []
        deadline = time.monotonic() + seconds
        while not self.stopping and time.monotonic() < deadline:
            for listener in select.select(refusing, [], [], 0.05)[0]:
                with suppress(OSError):
                    listener.accept()[0].close()


def main() -> None:
    listener = socket.socket(fileno=int(sys.argv[2])) if sys.argv[2:] else None
    supervisor = _Supervisor(json.loads(os.environ.pop(COMMAND_VARIABLE)), sys.argv[1], listener)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, supervisor.stop)
    if starter := os.environ.pop(STARTER_VARIABLE, None):
        supervisor.exit_with(int(starter))
    code = supervisor.run()
    signal.setitimer(signal.ITIMER_REAL, 0)
    if code < 0:
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


if __name__ == "__main__":
    main()
