"""Sends a series of requests, a few at a time or at a fixed rate, and measures each."""

import asyncio
import time
from collections.abc import Callable, Iterator

from checks.client import Client, Endpoint, RequestError
from checks.conversations import as_chat
from checks.replies import LOOP_SHARE, leak_in
from checks.results import Result, Sample
from checks.rules import is_repetitive
from submission.prompts.prompt import Conversation
from submission.settings.gate import Gate

_SAMPLES = 5
_SAMPLE_CHARACTERS = 600


def schedule(count: int, rate: float) -> list[float]:
    """The seconds at which each request is due. No reply can move them."""
    return [index / rate for index in range(count)]


class Load:
    """`go_on` sees the results so far after each one. When it says no, what is in flight is dropped uncounted.

    With `streams` they go to OpenAI's route, and a result's seconds are those to the first token.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        gate: Gate,
        source: Iterator[Conversation],
        go_on: Callable[[list[Result]], bool],
        streams: bool = False,
    ) -> None:
        self.results: list[Result] = []
        self.samples: list[Sample] = []
        self.seconds = 0.0
        self._client = Client(endpoint)
        self._gate = gate
        self._source = source
        self._go_on = go_on
        self._streams = streams
        self._began = 0.0
        self._stopped = False
        self._tasks: list[asyncio.Task[None]] = []

    async def send(self, count: int) -> "Load":
        async with self._client:
            self._began = time.monotonic()
            if self._gate.rate:
                senders = [self._on_schedule(self._began + due) for due in schedule(count, self._gate.rate)]
            else:
                turns = iter(range(count))
                senders = [self._back_to_back(turns) for _ in range(self._gate.concurrency)]
            self._tasks = [asyncio.create_task(sender) for sender in senders]
            outcomes = await asyncio.gather(*self._tasks, return_exceptions=True)
            self.seconds = time.monotonic() - self._began
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        self.results.sort(key=lambda result: result.start)
        return self

    async def _on_schedule(self, due: float) -> None:
        await asyncio.sleep(due - time.monotonic())
        await self._send(next(self._source), due)

    async def _back_to_back(self, turns: Iterator[int]) -> None:
        for _ in turns:
            if not self._stopped:
                await self._send(next(self._source), time.monotonic())

    async def _send(self, conversation: Conversation, due: float) -> None:
        self.results.append(await self._measure(conversation, due))
        go_on = False
        try:
            go_on = not self._stopped and self._go_on(self.results)
        finally:  # also when `_go_on` raises
            if not go_on:
                self._stopped = True
                for task in self._tasks:
                    if task is not asyncio.current_task():
                        task.cancel()

    async def _measure(self, conversation: Conversation, due: float) -> Result:
        """Latency and timeout both count from `due`, so a request that left late hides no queueing."""
        start = due - self._began
        try:
            left = due + self._gate.timeout - time.monotonic()
            if self._streams:
                first = await self._client.first_text(as_chat(conversation), left)
                seconds = (first or time.monotonic()) - due
                return Result(start=start, seconds=seconds, failure=None if first else "empty_reply")
            answer = await self._client.ask(conversation.model_dump(), left, {})
        except RequestError as error:
            seconds = time.monotonic() - due
            return Result(
                start=start, seconds=seconds, failure=error.kind, detail=str(error), retry_after=error.retry_after
            )
        prediction = answer.prediction
        seconds, reply = time.monotonic() - due, prediction.model_output
        if len(self.samples) < _SAMPLES:
            message = conversation.chat_history[-1].message if conversation.chat_history else ""
            self.samples.append(Sample(message=message[:_SAMPLE_CHARACTERS], reply=reply[:_SAMPLE_CHARACTERS]))
        return Result(
            start=start,
            seconds=seconds,
            failure=None if reply.strip() else "empty_reply",
            phases=answer.phases,
            prompt_tokens=prediction.usage.prompt_tokens,
            completion_tokens=prediction.usage.completion_tokens,
            repetitive=is_repetitive(reply),
            loops=is_repetitive(reply, LOOP_SHARE),
            bits=answer.bits,
            reply_tokens=answer.tokens,
            leak=leak_in(reply, prediction.model_input, conversation),
        )
