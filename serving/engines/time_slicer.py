"""Shares the processor among blocking jobs. One runs at a time, and they take turns at the checkpoints they call."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

import psutil

from serving.engines.base import SOLE_CALLER, Caller

T = TypeVar("T")
# Waits while other jobs have their turns, and raises if the job has been cancelled.
Checkpoint = Callable[[], None]

# A second counts this many times for a caller with a backlog. One that floods the engine thus adds a quarter to the
# latency of one that does not.
_BACKLOG_COST = 4
# A step may take minutes on a slow processor, so a job is hung only if its thread has not run at all for this long.
HUNG_SECONDS = 60


class TimeSlicer:
    """Gives the next turn to the job that has used the least time. At most `max_jobs` are under way at once."""

    def __init__(self, max_jobs: int = 1, clock: Callable[[], float] = time.perf_counter) -> None:
        self._threads, self._clock = ThreadPoolExecutor(max_jobs, "engine"), clock
        self._changed = threading.Condition()
        # A job is known by the id of its thread.
        self._used: dict[int, float] = {}
        self._running: int | None = None
        # The running job's thread with its CPU times, and the time at which they last changed.
        self._progress: object = None
        self._progress_time = clock()

    async def run(self, work: Callable[[Checkpoint], T], caller: Caller = SOLE_CALLER) -> T:
        cancelled = threading.Event()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._run, work, caller, cancelled)
        finally:
            cancelled.set()

    def is_hung(self) -> bool:
        """Returns whether the job that has the turn is blocked, as by a deadlock. It must be asked regularly."""
        job = self._running
        thread = next((each for each in psutil.Process().threads() if each.id == job), None) if job else None
        if thread is None or thread != self._progress:
            self._progress, self._progress_time = thread, self._clock()
        return self._clock() - self._progress_time > HUNG_SECONDS

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _run(self, work: Callable[[Checkpoint], T], caller: Caller, cancelled: threading.Event) -> T:
        job, started = threading.get_native_id(), 0.0

        def checkpoint() -> None:
            nonlocal started
            with self._changed:
                self._used[job] += (self._clock() - started) * (_BACKLOG_COST if caller.has_backlog() else 1)
                self._choose_next()
                self._changed.wait_for(lambda: self._running == job)
            started = self._clock()
            if cancelled.is_set():
                raise CancelledError

        with self._changed:
            self._used[job] = min(self._used.values(), default=0.0)
            self._running = self._running or job
            self._changed.wait_for(lambda: self._running == job)
        started = self._clock()
        try:
            return work(checkpoint)
        finally:
            with self._changed:
                del self._used[job]
                self._choose_next()

    def _choose_next(self) -> None:
        chosen = min(self._used, key=self._used.__getitem__, default=None)
        if chosen != self._running:
            self._running = chosen
            self._changed.notify_all()
