"""Renders a model's chat template, which is an outsider's program.

Jinja's sandbox keeps it from Python's insides, but not from looping or allocating without end. So it also gets a
process with limits and none of our variables, which is replaced when it has run into them.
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
from typing import Any, Self

from submission.text import visible

# Of processor time, for all the renderings of one conversation.
CPU_SECONDS = 2.0
LONGEST_TEMPLATE = 2**18
# What a template may add to four times what it is given.
_ADDED_CHARACTERS = 2**17
# Some builds of Python cannot start without the first.
_INHERITED = ("LD_LIBRARY_PATH", "TZ")

Render = Callable[[Mapping[str, Any]], str]


class TemplateError(Exception):
    """The template cannot be used; the text completes "The chat template …"."""


class RejectionError(TemplateError):
    """It raised an error for this conversation."""


class Template:
    """`variables` are given to every rendering, such as `eos_token`. All renderings share `total_seconds`."""

    def __init__(self, source: str, variables: Mapping[str, Any], total_seconds: float = math.inf) -> None:
        if len(source) > LONGEST_TEMPLATE:
            raise TemplateError(f"has {len(source):,} characters, and the limit is {LONGEST_TEMPLATE:,}")
        self.source, self._seconds_left = source, total_seconds
        self._variables = {"tools": None, "documents": None, **variables}
        self._worker: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            with suppress(OSError), worker:
                worker.kill()

    @contextmanager
    def renderer(self, seconds: float = CPU_SECONDS) -> Iterator[Render]:
        """For one thread at a time. Its renderings share `seconds`."""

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
                raise RejectionError(f"cannot be rendered: {visible(outcome['error']).rstrip('.')}")
            return str(outcome["text"])

        with self._lock:
            yield render

    def _run(self, variables: dict[str, Any], seconds: float) -> dict[str, Any] | None:
        """None if the worker has died of it."""
        given = json.dumps(variables)
        longest = 4 * len(given) + _ADDED_CHARACTERS
        lines = [f'{{"seconds": {max(seconds, 0.001)}, "longest": {longest}, "variables": {given}}}\n']
        if self._worker is None or self._worker.poll() is not None:
            self.close()
            self._worker = _start()
            lines.insert(0, json.dumps({"source": self.source, "path": list(filter(None, sys.path))}) + "\n")
        worker = self._worker
        assert worker.stdin and worker.stdout
        with suppress(OSError, ValueError):
            worker.stdin.write("".join(lines).encode())
            worker.stdin.flush()
            return dict(json.loads(worker.stdout.readline()))
        self.close()
        return None


def _start() -> subprocess.Popen[bytes]:
    """It ends when its input does. In a session of its own, a Ctrl-C meant for a draining server does not end it."""
    return subprocess.Popen(
        [sys.executable, "-I", str(Path(__file__).with_name("worker.py"))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={name: os.environ[name] for name in _INHERITED if name in os.environ},
        start_new_session=True,
    )
