"""Keeps one command running: `python supervisor.py TAG [LISTENER]`, with the command in SLIPWAY_SUPERVISED.

There is one for each long-lived process, so it imports nothing of Slipway's and little else. It holds the listening
socket, and so the port, from one run to the next. While `TAG.starting` exists nothing is restarted: the supervisor ends
as the command did, for whoever started it to report.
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

COMMAND = "SLIPWAY_SUPERVISED"
# A process id. While `TAG.starting` exists, the command does not outlive that process.
STARTER = "SLIPWAY_STARTER"
STARTING, RESTARTS = ".starting", ".restarts"

# A run that lasted the longest wait begins again with the shortest.
_SHORTEST_WAIT, _LONGEST_WAIT = 0.25, 30.0
# Clients wait through a pause up to this long, and are turned away during a longer one.
_BEARABLE_WAIT = 1.0
_LOOK_EVERY = 0.05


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
            # Without its log, the stack's folder has been deleted.
            if self.stopping or os.access(self.tag + STARTING, os.F_OK) or not os.access(f"{self.tag}.log", os.F_OK):
                return code
            was_healthy = time.monotonic() - began > _LONGEST_WAIT
            wait = _SHORTEST_WAIT if was_healthy else min(max(2 * wait, _SHORTEST_WAIT), _LONGEST_WAIT)
            with suppress(OSError):  # a full disk is no reason to stay down
                os.write(2, f"It ended with code {code}, and is started again in {wait:g} s.\n".encode())
                with open(self.tag + RESTARTS, "ab") as restarts:  # noqa: PTH123 (pathlib is slow to import)
                    restarts.write(b".")
            self._pause(wait)

    def stop(self, number: int, _frame: FrameType | None = None) -> None:
        self.stopping = True
        if self.child:
            with suppress(ProcessLookupError):
                os.kill(self.child, number)

    def tie_to(self, starter: int) -> None:
        def look(*_: object) -> None:
            is_orphan = os.getppid() != starter
            if not os.access(self.tag + STARTING, os.F_OK):
                signal.setitimer(signal.ITIMER_REAL, 0)
            elif is_orphan:
                self.stop(signal.SIGKILL)

        signal.signal(signal.SIGALRM, look)
        signal.setitimer(signal.ITIMER_REAL, _LOOK_EVERY, _LOOK_EVERY)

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
        refusing = [self.listener] if self.listener and seconds > _BEARABLE_WAIT else []
        deadline = time.monotonic() + seconds
        while not self.stopping and time.monotonic() < deadline:
            for listener in select.select(refusing, [], [], 0.05)[0]:
                with suppress(OSError):
                    listener.accept()[0].close()


def main() -> None:
    listener = socket.socket(fileno=int(sys.argv[2])) if sys.argv[2:] else None
    supervisor = _Supervisor(json.loads(os.environ.pop(COMMAND)), sys.argv[1], listener)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, supervisor.stop)
    if starter := os.environ.pop(STARTER, None):
        supervisor.tie_to(int(starter))
    code = supervisor.run()
    signal.setitimer(signal.ITIMER_REAL, 0)
    if code < 0:
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


if __name__ == "__main__":
    main()
