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
import threading
import time
from contextlib import suppress
from types import FrameType

COMMAND_VARIABLE = "SLIPWAY_SUPERVISED"
# This variable holds a process id. While `TAG.starting` exists, the command does not outlive that process.
STARTER_VARIABLE = "SLIPWAY_STARTER"
# This variable holds an HTTP path. A command that stops answering there, with whatever status, is killed.
HEALTH_VARIABLE = "SLIPWAY_HEALTH_PATH"
STARTING_SUFFIX, RESTARTS_SUFFIX = ".starting", ".restarts"

# The delay before a restart, in seconds, doubles. It is reset after a run that outlasts the maximum.
_MIN_BACKOFF, _MAX_BACKOFF = 0.25, 30.0
# Clients wait through a pause up to this long, and are turned away during a longer one.
_MAX_CLIENT_WAIT_SECONDS = 1.0
_POLL_SECONDS = 0.05
# Checks are counted, not timed, so that a machine that wakes from sleep kills nothing.
_CHECK_SECONDS = 5.0
_MAX_SILENT_CHECKS, _MAX_SILENT_CHECKS_AT_START = 6, 60


class _Supervisor:
    def __init__(self, command: list[str], tag: str, listener: socket.socket | None) -> None:
        self.command, self.tag, self.listener = command, tag, listener
        self.child = self.runs = 0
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

    def kill_when_hung(self, address: tuple[str, int], path: str) -> None:
        # Whoever starts the first run waits for its answer. A later run gets longer until it has given one.
        checked, silent, limit = 1, 0, _MAX_SILENT_CHECKS
        while True:
            began, child, run = time.monotonic(), self.child, self.runs
            if run > checked:
                checked, silent, limit = run, 0, _MAX_SILENT_CHECKS_AT_START
            if child and not self.stopping and not os.access(self.tag + STARTING_SUFFIX, os.F_OK):
                silent, limit = (0, _MAX_SILENT_CHECKS) if _answers(address, path) else (silent + 1, limit)
                if silent >= limit and child == self.child:
                    with suppress(OSError):
                        os.write(2, f"It has not answered for {silent * _CHECK_SECONDS:g} s, and is killed.\n".encode())
                    with suppress(OSError):
                        os.kill(child, signal.SIGKILL)
            time.sleep(max(0, began + _CHECK_SECONDS - time.monotonic()))

    def _run_once(self) -> int:
        if self.stopping:
            return 0
        self.runs += 1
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


def _answers(address: tuple[str, int], path: str) -> bool:
    with suppress(OSError), socket.socket() as connection:
        connection.settimeout(_CHECK_SECONDS)
        connection.connect(address)
        connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
        return bool(b"".join(iter(lambda: connection.recv(4096), b"")))
    return False


def main() -> None:
    listener = socket.socket(fileno=int(sys.argv[2])) if sys.argv[2:] else None
    supervisor = _Supervisor(json.loads(os.environ.pop(COMMAND_VARIABLE)), sys.argv[1], listener)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, supervisor.stop)
    if starter := os.environ.pop(STARTER_VARIABLE, None):
        supervisor.exit_with(int(starter))
    if (path := os.environ.pop(HEALTH_VARIABLE, None)) and listener:
        # The thread inherits a mask of all signals, so that they interrupt the main thread's wait.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        threading.Thread(target=supervisor.kill_when_hung, args=(listener.getsockname(), path), daemon=True).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    code = supervisor.run()
    signal.setitimer(signal.ITIMER_REAL, 0)
    if code < 0:
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


if __name__ == "__main__":
    main()
