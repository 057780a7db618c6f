"""A vLLM server as a child process, which does not outlive the predictor however that ends."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

from submission.errors import SlipwayError

_KEPT_LINES = 200
_GRACE_SECONDS = 5
# Waits for its input to close, which the kernel does when the predictor dies, and then kills the process group $0.
_TETHER = 'read _; kill -s KILL -- "-$0" 2>/dev/null'
_CAUSE = re.compile(r"(\b\w+(?:Error|Exception): .*|No module named .*|Error while finding module .*|error: .*)")


class VllmProcess:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        try:
            self._server = subprocess.Popen(
                command,
                env=environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # Its own group holds its workers too, and keeps a Ctrl-C from reaching it before the predictor drains.
                process_group=0,
            )
        except OSError as error:
            raise SlipwayError(
                f"Cannot start vLLM with {command[0]}: {error.strerror}. Check serving.vllm.python."
            ) from None
        self._tether = subprocess.Popen(
            ["/bin/sh", "-c", _TETHER, str(self._server.pid)], stdin=subprocess.PIPE, process_group=0
        )
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()

    def death(self) -> str | None:
        """How it ended, if it has."""
        code = self._server.returncode
        if code is None:
            return None
        return f"vLLM was killed by signal {-code}" if code < 0 else f"vLLM exited with status {code}"

    def last_words(self) -> str:
        """Once it has died: the first error near the end of its output, since later ones only report that one."""
        self._relay.join(_GRACE_SECONDS)
        causes = (found[1] for line in self._lines if " WARNING " not in line and (found := _CAUSE.search(line)))
        return next(causes, self._lines[-1] if self._lines else "it printed nothing")[:500]

    def stop(self) -> None:
        self._server.terminate()
        self._supervisor.join(_GRACE_SECONDS)
        if self._supervisor.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self._server.pid, signal.SIGKILL)
            self._supervisor.join(_GRACE_SECONDS)
        # So that none of its lines follows the predictor's last message.
        self._relay.join(_GRACE_SECONDS)

    def _supervise(self) -> None:
        """When the server ends, so do the workers that it leaves, which may hold GPUs."""
        self._server.wait()
        self._tether.communicate()

    def _relay_output(self) -> None:
        assert self._server.stdout
        with self._server.stdout as output:
            for raw in output:
                line = raw.decode(errors="replace").rstrip()
                self._lines.append(line)
                print(f"vllm: {line}", file=sys.stderr, flush=True)
