"""Limits the CPU time and memory that the worker process spends on untrusted files.

A regular expression can run for hours inside one native call, where no Python signal handler runs. So the timer kills
the process, and each stage first prints the error that the parent should report in that case.
"""

import json
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# The limit excludes the memory that imports take.
_MEMORY_BYTES = 2**31
_MIN_SECONDS = 0.001

# Only the worker process sets this. Without it, a budget has no effect.
_output: BinaryIO | None = None
_refusals: list[str] = []


def enforce(output: BinaryIO) -> None:
    """Turns the limits on. The parent takes the last line of `output` as the outcome."""
    global _output
    _output = output
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(OSError, ValueError):  # not Linux, or a lower limit is in force
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + _MEMORY_BYTES,) * 2)


@contextmanager
def cpu_budget(seconds: float, refusal: str) -> Iterator[None]:
    """Allows the block this much CPU time, or what is left of an enclosing budget if that is less."""
    if _output is None:
        yield
        return
    outer = signal.getitimer(signal.ITIMER_PROF)[0]
    allowed = min(seconds, outer or seconds)
    _refusals.append(refusal)
    _print_refusal(_output, refusal)
    signal.setitimer(signal.ITIMER_PROF, allowed)
    try:
        yield
    finally:
        spent = allowed - signal.setitimer(signal.ITIMER_PROF, 0)[0]
        _refusals.pop()
        if _refusals:
            _print_refusal(_output, _refusals[-1])
            signal.setitimer(signal.ITIMER_PROF, max(outer - spent, _MIN_SECONDS))


def _print_refusal(output: BinaryIO, refusal: str) -> None:
    output.write(json.dumps({"refusal": refusal}).encode() + b"\n")
    output.flush()
