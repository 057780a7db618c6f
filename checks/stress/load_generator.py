"""A load generator, which sends requests at a fixed concurrency or a fixed rate and measures each."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from checks.client import HttpEndpoint, PredictorClient, RequestError
from checks.conversations import to_openai_request
from checks.stress.reply_quality import LOOP_SHARE, find_leaked_markup
from checks.stress.results import PHASES, RequestResult, SampleReply
from checks.stress.rules import is_repetitive
from submission.prompts.prompt import Conversation
from submission.settings.gate import Gate

_MAX_SAMPLES = 5
_SAMPLE_CHARACTERS = 600


def schedule(count: int, rate: float) -> list[float]:
    """Returns the second at which each request is due, regardless of how fast the responses come."""
    return [index / rate for index in range(count)]


@dataclass
class LoadGenerator:
    """One series of requests, with their results.

    `should_continue` gets the results so far after each request. If it returns False, requests in flight are cancelled
    and not counted. With `stream`, requests use the OpenAI chat route, and `seconds` is the time to the first token.
    """

    endpoint: HttpEndpoint
    gate: Gate
    conversations: Iterator[Conversation]
    should_continue: Callable[[list[RequestResult]], bool]
    stream: bool = False

    def __post_init__(self) -> None:
        self.results: list[RequestResult] = []
        self.samples: list[SampleReply] = []
        self.seconds = self._start_time = 0.0
        self._client = PredictorClient(self.endpoint)
        self._stopped = False
        self._tasks: list[asyncio.Task[None]] = []

    async def send(self, count: int) -> "LoadGenerator":
        async with self._client:
            self._start_time = time.monotonic()
            if self.gate.rate:
                senders = [self._send_at(self._start_time + due) for due in schedule(count, self.gate.rate)]
            else:
                request_numbers = iter(range(count))
                senders = [self._send_back_to_back(request_numbers) for _ in range(self.gate.concurrency)]
            self._tasks = [asyncio.create_task(sender) for sender in senders]
            outcomes = await asyncio.gather(*self._tasks, return_exceptions=True)
            self.seconds = time.monotonic() - self._start_time
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        self.results.sort(key=lambda result: result.start)
        return self

    async def _send_at(self, due: float) -> None:
        await asyncio.sleep(due - time.monotonic())
        await self._send(next(self.conversations), due)

    async def _send_back_to_back(self, request_numbers: Iterator[int]) -> None:
        for _ in request_numbers:
            if not self._stopped:
                await self._send(next(self.conversations), time.monotonic())

    async def _send(self, conversation: Conversation, due: float) -> None:
        self.results.append(await self._measure(conversation, due))
        should_continue = False
        try:
            should_continue = not self._stopped and self.should_continue(self.results)
        finally:  # also when the callback raises
            if not should_continue:
                self._stopped = True
                for task in self._tasks:
                    if task is not asyncio.current_task():
                        task.cancel()

    async def _measure(self, conversation: Conversation, due: float) -> RequestResult:
        """Sends one request. Latency and timeout count from `due`, so that a late send does not hide queueing."""
        start = due - self._start_time
        try:
            timeout = due + self.gate.timeout - time.monotonic()
            if self.stream:
                first_token = await self._client.time_of_first_token(to_openai_request(conversation), timeout)
                seconds = (first_token or time.monotonic()) - due
                return RequestResult(start=start, seconds=seconds, failure=None if first_token else "empty_reply")
            response = await self._client.predict(conversation.model_dump(), timeout, {})
        except RequestError as error:
            seconds = time.monotonic() - due
            return RequestResult(
                start=start, seconds=seconds, failure=error.kind, detail=str(error), retry_after=error.retry_after
            )
        prediction = response.prediction
        seconds, reply = time.monotonic() - due, prediction.model_output
        if len(self.samples) < _MAX_SAMPLES:
            message = conversation.chat_history[-1].message if conversation.chat_history else ""
            self.samples.append(SampleReply(message=message[:_SAMPLE_CHARACTERS], reply=reply[:_SAMPLE_CHARACTERS]))
        return RequestResult(
            start=start,
            seconds=seconds,
            failure=None if reply.strip() else "empty_reply",
            phases={phase: value for phase, value in response.phases.items() if phase in PHASES},
            prompt_tokens=prediction.usage.prompt_tokens,
            completion_tokens=prediction.usage.completion_tokens,
            repetitive=is_repetitive(reply),
            loops=is_repetitive(reply, LOOP_SHARE),
            bits=response.bits,
            reply_tokens=response.tokens,
            leak=find_leaked_markup(reply, prediction.model_input, conversation),
        )
