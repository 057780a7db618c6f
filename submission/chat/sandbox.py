"""Renders a model's chat template, which is untrusted code, in a worker process.

Jinja's sandbox blocks access to Python's internals, but not endless loops or allocation. So the worker has resource
limits and none of our environment variables, and is replaced when it hits a limit.
"""

import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from submission.escaping import escaped

# The CPU time for all the renderings of one conversation.
CPU_SECONDS = 2.0
_MAX_TEMPLATE_CHARACTERS = 2**18
# A template's output may be four times as long as its input, plus this.
_ADDED_CHARACTERS = 2**17
# Some builds of Python cannot start without LD_LIBRARY_PATH, and a template may print the date.
_INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "TZ")

Render = Callable[[Mapping[str, Any]], str]


class TemplateError(Exception):
    """The template cannot be used; the text completes "The chat template …"."""


class RenderError(TemplateError):
    """The template raised an error for this conversation, and may accept another."""


class SandboxedTemplate:
    """A template and its worker. Every rendering gets `variables`, and all share `total_seconds` of CPU time."""

    def __init__(self, source: str, variables: Mapping[str, Any], total_seconds: float = math.inf) -> None:
        if len(source) > _MAX_TEMPLATE_CHARACTERS:
            raise TemplateError(f"has {len(source):,} characters, and the limit is {_MAX_TEMPLATE_CHARACTERS:,}")
        self.source, self._seconds_left = source, total_seconds
        self._variables = {"tools": None, "documents": None, **variables}
        self._worker: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            with suppress(OSError), worker:
                worker.kill()

    @contextmanager
    def renderer(self, seconds: float = CPU_SECONDS) -> Iterator[Render]:
        """Yields a render function, to one thread at a time, whose calls share `seconds` of CPU time."""

        def render(variables: Mapping[str, Any]) -> str:
            nonlocal seconds
            seconds = min(seconds, self._seconds_left)
            outcome = self._run({**self._variables, **variables}, seconds) if seconds > 0 else None
            if outcome is None:
                raise TemplateError("takes too much time or memory to render")
            seconds -= outcome["seconds"]
            self._seconds_left -= outcome["seconds"]
            if "excess" in outcome:
                raise TemplateError(outcome["excess"])
            if "error" in outcome:
                raise RenderError(f"cannot be rendered: {escaped(outcome['error']).rstrip('.')}")
            return str(outcome["text"])

        with self._lock:
            yield render

    def _run(self, variables: dict[str, Any], seconds: float) -> dict[str, Any] | None:
        """Returns the worker's answer, or None if the rendering killed it."""
        encoded = json.dumps(variables)
        longest = 4 * len(encoded) + _ADDED_CHARACTERS
        lines = [f'{{"seconds": {max(seconds, 0.001)}, "longest": {longest}, "variables": {encoded}}}\n']
        if self._worker is None or self._worker.poll() is not None:
            self.close()
            self._worker = _start_worker()
            lines.insert(0, json.dumps({"source": self.source, "path": list(filter(None, sys.path))}) + "\n")
        worker = self._worker
        assert worker.stdin and worker.stdout
        with suppress(OSError, ValueError):
            worker.stdin.write("".join(lines).encode())
            worker.stdin.flush()
            return dict(json.loads(worker.stdout.readline()))
        self.close()
        return None


def _start_worker() -> subprocess.Popen[bytes]:
    """Starts a worker that exits when its stdin closes. In a session of its own, it survives the server's Ctrl-C."""
    return subprocess.Popen(
        [sys.executable, "-I", str(Path(__file__).with_name("worker.py"))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
        start_new_session=True,
    )
