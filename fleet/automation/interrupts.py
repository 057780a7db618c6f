"""Defers Ctrl-C and SIGTERM during an update, so that the work stops at its next step and is cleaned up."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

requested = threading.Event()


@contextmanager
def deferred() -> Iterator[None]:
    before = {number: signal.signal(number, lambda *_: requested.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
