"""Tracks a build's bytes, rate and time left, and prints them for a terminal, a log or another program."""

import json
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

# Takes the bytes done, the total bytes and a line of text.
Report = Callable[[int, int, str], None]

# The rate is averaged over this many ticks, which are a second apart.
_RATE_TICKS = 10


def size_text(size: float) -> str:
    for unit, power in (("TB", 12), ("GB", 9), ("MB", 6), ("kB", 3)):
        if (value := size / 10**power) >= 0.9995:
            return f"{value:.1f} {unit}" if value < 9.95 or (power >= 9 and value < 99.95) else f"{value:.0f} {unit}"
    return f"{size:.0f} bytes"


def time_text(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min"


def status_text(done: int, total: int, rate: float) -> str:
    left = f"{size_text(rate)}/s, {time_text((total - done) / rate)} left" if rate else "waiting for data"
    return f"{size_text(done)} of {size_text(total)}, {left}"


class Progress:
    """Counts finished bytes. Any thread may call `advance`; the thread that waits for the others calls `tick`."""

    def __init__(self, report: Report = lambda done, total, text: None) -> None:
        self._report = report
        self._lock = threading.Lock()
        self._started = time.monotonic()
        self._done = self._total = 0
        self._samples: deque[tuple[float, int]] = deque(maxlen=_RATE_TICKS)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def start(self, total: int, done: int = 0) -> None:
        self._total, self._done = total, done
        self._samples.clear()
        self._samples.append((time.monotonic(), done))

    def advance(self, size: int) -> None:
        with self._lock:
            self._done += size

    def tick(self) -> None:
        (then, before), now, done = self._samples[0], time.monotonic(), self._done
        self._samples.append((now, done))
        self._report(done, self._total, status_text(done, self._total, (done - before) / max(now - then, 1e-3)))

    def finish(self, text: str) -> None:
        self._report(self._total, self._total, text)


class ProgressPrinter:
    """Prints reports: each as a line in the style `json`; in `auto`, one redrawn line, or every fifth in a log."""

    def __init__(self, style: str) -> None:
        self._style = "terminal" if style == "auto" and sys.stdout.isatty() else style
        self._reports = 0

    def __call__(self, done: int, total: int, text: str) -> None:
        self._reports += 1
        if self._style == "json":
            print(json.dumps({"done": done, "total": total, "text": text}), flush=True)
        elif self._style == "terminal":
            print(f"\r\x1b[K{text}", end="", flush=True)
        elif done == total or self._reports % 5 == 1:
            print(text, flush=True)

    def close(self) -> None:
        if self._style == "terminal" and self._reports:
            print(flush=True)
