"""The bridge from an engine's text callbacks to an async stream of text deltas."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic, TypeVar

from serving.datatypes import TextCallback

T = TypeVar("T")


class TextStream(Generic[T]):
    """Runs `work` with a callback for its text, and turns the calls of that callback into deltas."""

    def __init__(self, work: Callable[[TextCallback], Awaitable[T]], trim: Callable[[str], str]) -> None:
        self._trim, self._sent = trim, ""
        self._deltas: deque[str] = deque()
        self._changed, loop = asyncio.Event(), asyncio.get_running_loop()
        self.task = asyncio.ensure_future(work(lambda text: loop.call_soon_threadsafe(self._add_text, text)))
        self.task.add_done_callback(self._on_done)

    async def wait_for_text(self) -> bool:
        """Waits for the first delta. Returns False if the work finished without one, or has already failed."""
        try:
            await self._changed.wait()
        except asyncio.CancelledError:
            self.task.cancel()
            raise
        return not self.task.done() or (bool(self._deltas) and not self.task.exception())

    async def deltas(self) -> AsyncIterator[str]:
        """Yields deltas until the work ends. They are never merged, however slowly they are read."""
        while self._deltas or not self.task.done():
            if self._deltas:
                yield self._deltas.popleft()
            else:
                self._changed.clear()
                await self._changed.wait()

    def take_unsent(self, text: str) -> str:
        """Returns the unsent part of `text`, or all of it if what was sent turned out to be reasoning."""
        text, sent = self._trim(text), self._sent
        if sent.startswith(text):
            return ""
        self._sent = text
        return text.removeprefix(sent)

    def _add_text(self, text: str) -> None:
        if delta := self.take_unsent(text):
            self._deltas.append(delta)
            self._changed.set()

    def _on_done(self, task: "asyncio.Future[T]") -> None:
        self._changed.set()
        if not task.cancelled():
            task.exception()  # or asyncio logs it as never retrieved when the client has disconnected
