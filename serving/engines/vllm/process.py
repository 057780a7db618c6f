"""A vLLM server as a child process, which ends with the engine even if the engine is killed."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from serving.engines.vllm import plugin
from storage.folder_store import FolderStore
from submission.assignment import Phase
from submission.errors import SlipwayError

_KEPT_LINES = 200
_JOIN_TIMEOUT_SECONDS = 5
# A watchdog script. The kernel closes its stdin when the engine dies. It then kills the process group $0, and removes
# the folder $1.
_WATCHDOG = 'read _; kill -s KILL -- "-$0" 2>/dev/null; rm -rf -- "$1"'
_ERROR_LINE = re.compile(r"(\b\w+(?:Error|Exception): .*|No module named .*|Error while finding module .*|error: .*)")
# What vLLM logs at the end of each part of its start.
_PHASE_LINES = {
    "weights": re.compile(r"Loading weights took ([\d.]+) s"),
    "compile": re.compile(r"torch\.compile (?:and initial .* together )?took ([\d.]+) s"),
    "CUDA graphs": re.compile(r"Graph capturing finished in ([\d.]+) s"),
}


class VllmProcess:
    """Runs in `folder`, which it owns. Without `arguments` it imports vLLM, and then waits for `serve`."""

    def __init__(
        self, python: str, folder: Path, environment: Mapping[str, str], arguments: Sequence[str] = ()
    ) -> None:
        self.started = time.time()
        self.phases: dict[str, Phase] = {}
        self._files = FolderStore(folder)
        self._files.put(f"{plugin.MODULE}.py", Path(plugin.__file__).read_bytes())
        try:
            self._server = subprocess.Popen(
                [python, "-c", f"import {plugin.MODULE}; {plugin.MODULE}.main()", *arguments],
                env=environment,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # In a group of their own, vLLM and its workers can be killed together, and do not get Ctrl-C.
                process_group=0,
            )
        except OSError as error:
            self._files.clear()
            problem = f"Cannot start vLLM with {python}: {error.strerror}."
            raise SlipwayError(f"{problem} Check serving.vllm.python.") from None
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, str(self._server.pid), folder], stdin=subprocess.PIPE, process_group=0
        )
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()

    def versions(self) -> dict[str, str] | None:
        """Returns the versions of vLLM and its compilers, or None until it has been imported."""
        data = self._files.get(plugin.VERSIONS_FILE)
        return dict(json.loads(data)) if data else None

    def serve(self, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        assert self._server.stdin
        with suppress(BrokenPipeError), self._server.stdin as pipe:
            pipe.write(json.dumps({"arguments": arguments, "environment": variables}).encode() + b"\n")

    def exit_reason(self) -> str | None:
        """Describes how the process exited, or returns None while it runs."""
        code = self._server.returncode
        if code is None:
            return None
        return f"vLLM was killed by signal {-code}" if code < 0 else f"vLLM exited with status {code}"

    def root_error(self) -> str:
        """Returns the first error near the end of a dead process's output, since later errors only repeat it."""
        self._relay.join(_JOIN_TIMEOUT_SECONDS)
        causes = (found[1] for line in self._lines if " WARNING " not in line and (found := _ERROR_LINE.search(line)))
        return next(causes, self._lines[-1] if self._lines else "it printed nothing")[:500]

    def stop(self) -> None:
        self._server.terminate()
        self._supervisor.join(_JOIN_TIMEOUT_SECONDS)
        if self._supervisor.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self._server.pid, signal.SIGKILL)
            self._supervisor.join(_JOIN_TIMEOUT_SECONDS)
        assert self._server.stdin
        self._server.stdin.close()
        # This keeps vLLM's output from appearing after the engine's last message.
        self._relay.join(_JOIN_TIMEOUT_SECONDS)

    def _supervise(self) -> None:
        """Waits for the server to exit, then has the watchdog kill its workers, which may hold GPUs."""
        self._server.wait()
        self._watchdog.communicate()

    def _relay_output(self) -> None:
        assert self._server.stdout
        with self._server.stdout as output:
            for raw in output:
                line = raw.decode(errors="replace").rstrip()
                self._lines.append(line)
                for name, pattern in _PHASE_LINES.items():
                    if found := pattern.search(line):
                        seconds = float(found[1])
                        self.phases[name] = Phase(name=name, started=time.time() - seconds, seconds=seconds)
                print(f"vllm: {line}", file=sys.stderr, flush=True)
