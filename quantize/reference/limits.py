"""The time and memory that the child process may spend on an outsider's files.

A regular expression can run for hours inside one call of native code, where no Python handler is reached. So the timer
kills the process, and each stage first writes down the refusal that stands if it does.
"""

import json
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# Beyond what the imports take.
_MEMORY_BYTES = 2**31
_MOMENT = 0.001

# Only the child process sets this. Without it, a budget has no effect.
_output: BinaryIO | None = None
_refusals: list[str] = []


def enforce(output: BinaryIO) -> None:
    """Turn the limits on. The parent takes the last line of `output` as the outcome."""
    global _output
    _output = output
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(OSError, ValueError):  # not Linux, or a lower limit is in force
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + _MEMORY_BYTES,) * 2)


@contextmanager
def cpu_budget(seconds: float, refusal: str) -> Iterator[None]:
    """Allow the block this much processor time, or what is left of an enclosing budget if that is less."""
    if _output is None:
        yield
        return
    outer = signal.getitimer(signal.ITIMER_PROF)[0]
    allowed = min(seconds, outer or seconds)
    _refusals.append(refusal)
    _announce(_output, refusal)
    signal.setitimer(signal.ITIMER_PROF, allowed)
    try:
        yield
    finally:
        spent = allowed - signal.setitimer(signal.ITIMER_PROF, 0)[0]
        _refusals.pop()
        if _refusals:
            _announce(_output, _refusals[-1])
            signal.setitimer(signal.ITIMER_PROF, max(outer - spent, _MOMENT))


def _announce(output: BinaryIO, refusal: str) -> None:
    output.write(json.dumps({"refusal": refusal}).encode() + b"\n")
    output.flush()
