"""The embedded engine: prefills a prompt once, then decodes its candidates together. Requests run one at a time."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Generic, TypeVar

import numpy as np

from serving.artifacts.checkpoint import Floats
from serving.datatypes import TokenLogprobs
from serving.engines.base import Candidate, GenerationRequest, GenerationResult
from serving.engines.embedded.decoder import CacheT, Decoder, LimitedPrefixReuse
from serving.engines.embedded.prefix_cache import PrefixCache
from serving.engines.embedded.sampling import Sampler, token_logprobs
from serving.tokenizer import ModelTokenizer

T = TypeVar("T")
# Raises if the caller has cancelled the call.
CancelCheck = Callable[[], None]

_SCORING_CHUNK = 64  # tokens scored at a time, each with a whole row of logits


class EmbeddedEngine(Generic[CacheT]):
    concurrency = 1

    def __init__(
        self, decoder: Decoder[CacheT], tokenizer: ModelTokenizer, end_tokens: Collection[int], cache_bytes: int
    ) -> None:
        self.description = f"the embedded engine ({decoder.description})"
        self._decoder, self._tokenizer, self._end_tokens = decoder, tokenizer, end_tokens
        self._prefixes = PrefixCache[CacheT](cache_bytes // decoder.bytes_per_token)
        self._thread = ThreadPoolExecutor(1, "engine")

    async def generate(self, request: GenerationRequest) -> GenerationResult:
        return await self._run(lambda check_cancel: self._generate(request, check_cancel))

    async def prompt_logprobs(self, ids: list[int]) -> list[float]:
        return [top[token] for top, token in zip(await self.prompt_top_logprobs(ids, 0), ids[1:], strict=True)]

    async def prompt_top_logprobs(self, ids: list[int], count: int) -> list[TokenLogprobs]:
        return await self._run(lambda check_cancel: self._top_logprobs(ids, count, check_cancel))

    def failure_reason(self) -> str | None:
        return None

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _run(self, work: Callable[[CancelCheck], T]) -> T:
        cancelled = threading.Event()

        def check_cancel() -> None:
            if cancelled.is_set():
                raise CancelledError

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, check_cancel)
        finally:
            cancelled.set()

    def _generate(self, request: GenerationRequest, check_cancel: CancelCheck) -> GenerationResult:
        started = time.perf_counter()
        cache, logits, cached = self._prefill(request.prompt, check_cancel)
        prefilled = time.perf_counter()
        candidates = self._decode(request, cache, logits, check_cancel)
        return GenerationResult(candidates, cached, prefilled - started, time.perf_counter() - prefilled)

    def _prefill(self, ids: list[int], check_cancel: CancelCheck) -> tuple[CacheT, Floats, int]:
        # The last token is always computed, because its logits are needed.
        prefix, cached = self._prefixes.longest(ids[:-1])
        if cached and isinstance(self._decoder, LimitedPrefixReuse):
            cached = self._decoder.reusable_tokens(prefix, cached, len(ids))
        cache = self._decoder.new_cache(prefix, cached, len(ids))
        for start in range(cached, len(ids), self._decoder.prefill_chunk):
            check_cancel()
            end = start + self._decoder.prefill_chunk
            logits = self._decoder.prefill(cache, start, ids[start:end], "last" if end >= len(ids) else "none")
        self._prefixes.add(ids, cache)
        return cache, logits, cached

    def _decode(
        self, request: GenerationRequest, cache: CacheT, logits: Floats, check_cancel: CancelCheck
    ) -> list[Candidate]:
        limit = request.params.max_output_tokens
        parser = request.reply_parser(self._tokenizer, self._end_tokens)
        stop_ids = [*self._end_tokens, *parser.stop_tokens()] if request.min_tokens else []
        samplers = [Sampler(request, index, stop_ids) for index in range(request.num_candidates)]
        step = self._decoder.start_decoding(cache, len(request.prompt), request.num_candidates, limit - 1)
        running = list(range(request.num_candidates))
        logits = np.broadcast_to(logits, (request.num_candidates, logits.shape[1]))
        for length in range(1, limit + 1):
            for index, row in zip(running, logits, strict=True):
                samplers[index].sample(row)
            running = [index for index in running if not parser.has_ended(samplers[index].ids)]
            if not running or length == limit:
                break
            if request.on_text:
                request.on_text(parser.streamable_text(parser.parse(samplers[0].ids)))
            check_cancel()
            logits = step(running, [samplers[index].ids[-1] for index in running])
        return [Candidate(parser.parse(s.ids), s.cumulative_logprob / len(s.ids), s.ids, s.logprobs) for s in samplers]

    def _top_logprobs(self, ids: list[int], count: int, check_cancel: CancelCheck) -> list[TokenLogprobs]:
        cache = self._decoder.new_cache(None, 0, len(ids))
        values = []
        for start in range(0, len(ids) - 1, _SCORING_CHUNK):
            check_cancel()
            next_ids = ids[start + 1 : start + 1 + _SCORING_CHUNK]
            logits = self._decoder.prefill(cache, start, ids[start : start + len(next_ids)], "all")
            values += [token_logprobs(row, token, count) for row, token in zip(logits, next_ids, strict=True)]
        return values
