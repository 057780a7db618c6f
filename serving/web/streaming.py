"""A reply's text as it is made."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Live(Generic[T]):
    """Runs `work`, which is given a function to tell all the text so far to, from any thread."""

    def __init__(self, work: Callable[[Callable[[str], None]], Awaitable[T]], shown: Callable[[str], str]) -> None:
        self._shown, self._sent = shown, ""
        self._waiting: deque[str] = deque()
        self._news, loop = asyncio.Event(), asyncio.get_running_loop()

        def tell(text: str) -> None:
            loop.call_soon_threadsafe(self._note, text)

        self.task = asyncio.ensure_future(work(tell))
        self.task.add_done_callback(self._ended)

    async def has_begun(self) -> bool:
        """Waits for the first text. False if the work has ended without any, or has failed by then."""
        try:
            await self._news.wait()
        except asyncio.CancelledError:
            self.task.cancel()
            raise
        return not self.task.done() or (bool(self._waiting) and not self.task.exception())

    async def pieces(self) -> AsyncIterator[str]:
        """Until the work ends. They are the same however fast the model is, or the reader."""
        while self._waiting or not self.task.done():
            if self._waiting:
                yield self._waiting.popleft()
            else:
                self._news.clear()
                await self._news.wait()

    def rest_of(self, text: str) -> str:
        """What was not yet sent. A model that turns out to have been reasoning begins again, and so does this."""
        text, sent = self._shown(text), self._sent
        if sent.startswith(text):
            return ""
        self._sent = text
        return text.removeprefix(sent)

    def _note(self, text: str) -> None:
        if piece := self.rest_of(text):
            self._waiting.append(piece)
            self._news.set()

    def _ended(self, task: "asyncio.Future[T]") -> None:
        self._news.set()
        if not task.cancelled():
            task.exception()  # or asyncio logs that of a client who has left
