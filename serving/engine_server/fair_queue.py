"""Hands an engine's slots out fairly among the submissions that call it."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

# A caller counts as active for this long after its last call, so that room is kept for its next one.
_ACTIVE_SECONDS = 30


class FairQueue:
    """A free slot goes to the caller that runs the fewest calls, and among equals to each in turn.

    One caller may run `limit_alone` calls at once, or `limit_shared` while another is active.
    """

    def __init__(
        self, slots: int, limit_alone: int, limit_shared: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.slots, self._free, self._clock = slots, slots, clock
        self._limit_alone, self._limit_shared = limit_alone, limit_shared
        # Each caller's waiting calls, with the slots that each needs. The caller that was served last comes last.
        self._waiting: dict[str, deque[tuple[asyncio.Future[None], int]]] = {}
        self._running: Counter[str] = Counter()
        self._last_seen: dict[str, float] = {}

    @property
    def running(self) -> int:
        return self._running.total()

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    def has_backlog(self, caller: str) -> bool:
        return caller in self._waiting

    def limit_for(self, caller: str) -> int:
        """Returns how many calls the caller may run at once now."""
        since = self._clock() - _ACTIVE_SECONDS
        self._last_seen = {name: seen for name, seen in self._last_seen.items() if seen > since}
        is_alone = {*self._last_seen, *self._running, *self._waiting} <= {caller}
        return self._limit_alone if is_alone else self._limit_shared

    @asynccontextmanager
    async def slot(self, caller: str, size: int = 1) -> AsyncIterator[float]:
        """Holds `size` slots, and yields the seconds spent waiting for them."""
        started, size = self._clock(), min(max(1, size), self.slots)
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(caller, deque()).append((granted, size))
        self._dispatch()
        try:
            await asyncio.shield(granted)
            yield self._clock() - started
        finally:
            if granted.done():
                self._free += size
                self._running -= Counter([caller])
            else:
                self._waiting[caller].remove((granted, size))
                if not self._waiting[caller]:
                    del self._waiting[caller]
            self._last_seen[caller] = self._clock()
            self._dispatch()

    def _dispatch(self) -> None:
        while self._free and (ready := [name for name in self._waiting if self._running[name] < self.limit_for(name)]):
            caller = min(ready, key=self._running.__getitem__)
            granted, size = self._waiting[caller][0]
            if size > self._free:  # smaller calls must not overtake it for good
                return
            calls = self._waiting.pop(caller)
            calls.popleft()
            if calls:
                self._waiting[caller] = calls
            self._free -= size
            self._running[caller] += 1
            granted.set_result(None)
