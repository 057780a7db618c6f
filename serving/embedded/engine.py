"""Reads a prompt once, then advances all of its candidates together. It is no scheduler: requests take turns."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Generic, TypeVar

import numpy as np

from serving.asking import Place
from serving.checkpoint import Floats
from serving.embedded.decoder import Decoder, Forgetful, M
from serving.embedded.prefixes import PrefixCache
from serving.embedded.sampling import Sampler, logprobs_of
from serving.engine import Candidate, Generation, Job
from serving.tokenizer import ModelTokenizer

T = TypeVar("T")
# Raises if nobody waits for the result any more.
GoOn = Callable[[], None]

_SCORED_AT_ONCE = 64


class EmbeddedEngine(Generic[M]):
    concurrency = 1

    def __init__(
        self, decoder: Decoder[M], tokenizer: ModelTokenizer, end_tokens: Collection[int], cache_bytes: int
    ) -> None:
        self.description = f"the embedded engine ({decoder.description})"
        self._decoder, self._tokenizer, self._end_tokens = decoder, tokenizer, end_tokens
        self._prefixes = PrefixCache[M](cache_bytes // decoder.bytes_per_token)
        self._thread = ThreadPoolExecutor(1, "engine")

    async def generate(self, job: Job) -> Generation:
        return await self._run(lambda go_on: self._generate(job, go_on))

    async def logprobs(self, ids: list[int]) -> list[float]:
        return [place[token] for place, token in zip(await self.likeliest(ids, 0), ids[1:], strict=True)]

    async def likeliest(self, ids: list[int], count: int) -> list[Place]:
        return await self._run(lambda go_on: self._likeliest(ids, count, go_on))

    def fault(self) -> str | None:
        """It lives and dies with this process."""
        return None

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _run(self, work: Callable[[GoOn], T]) -> T:
        abandoned = threading.Event()

        def go_on() -> None:
            if abandoned.is_set():
                raise CancelledError

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, go_on)
        finally:
            abandoned.set()

    def _generate(self, job: Job, go_on: GoOn) -> Generation:
        started = time.perf_counter()
        memory, logits, cached = self._prefill(job.prompt, go_on)
        prefilled = time.perf_counter()
        candidates = self._decode(job, memory, logits, go_on)
        return Generation(candidates, cached, prefilled - started, time.perf_counter() - prefilled)

    def _prefill(self, ids: list[int], go_on: GoOn) -> tuple[M, Floats, int]:
        # The last token is always read, for its logits.
        earlier, cached = self._prefixes.longest(ids[:-1])
        if cached and isinstance(self._decoder, Forgetful):
            cached = self._decoder.reusable(earlier, cached, len(ids))
        memory = self._decoder.remember(earlier, cached, len(ids))
        for start in range(cached, len(ids), self._decoder.chunk):
            go_on()
            end = start + self._decoder.chunk
            logits = self._decoder.read(memory, start, ids[start:end], "last" if end >= len(ids) else "none")
        self._prefixes.add(ids, memory)
        return memory, logits, cached

    def _decode(self, job: Job, memory: M, logits: Floats, go_on: GoOn) -> list[Candidate]:
        limit = job.params.max_output_tokens
        reader = job.reader(self._tokenizer, self._end_tokens)
        enders = [*self._end_tokens, *reader.stop_tokens()] if job.min_tokens else []
        samplers = [Sampler(job, number, enders) for number in range(job.count)]
        step = self._decoder.branch(memory, len(job.prompt), job.count, limit - 1)
        running = list(range(job.count))
        logits = np.broadcast_to(logits, (job.count, logits.shape[1]))
        for length in range(1, limit + 1):
            for number, row in zip(running, logits, strict=True):
                samplers[number].draw(row)
            running = [number for number in running if not reader.has_ended(samplers[number].ids)]
            if not running or length == limit:
                break
            if job.on_text:
                job.on_text(reader.settled(reader.read(samplers[0].ids)))
            go_on()
            logits = step(running, [samplers[number].ids[-1] for number in running])
        return [Candidate(reader.read(one.ids), one.logprob / len(one.ids), one.ids, one.places) for one in samplers]

    def _likeliest(self, ids: list[int], count: int, go_on: GoOn) -> list[Place]:
        memory = self._decoder.remember(None, 0, len(ids))
        values = []
        for start in range(0, len(ids) - 1, _SCORED_AT_ONCE):
            go_on()
            following = ids[start + 1 : start + 1 + _SCORED_AT_ONCE]
            logits = self._decoder.read(memory, start, ids[start : start + len(following)], "all")
            values += [logprobs_of(row, token, count) for row, token in zip(logits, following, strict=True)]
        return values
