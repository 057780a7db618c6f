"""The embedded engine: prefills a prompt once, then decodes its candidates together. Callers take turns."""

import asyncio
import time
from collections.abc import Collection
from typing import Generic

import numpy as np

from serving.artifacts.checkpoint import Floats
from serving.datatypes import TokenLogprobs
from serving.engines.base import SOLE_CALLER, Caller, Candidate, GenerationRequest, GenerationResult
from serving.engines.embedded.decoder import CacheT, Decoder, LimitedPrefixReuse
from serving.engines.embedded.prefix_cache import PrefixCache
from serving.engines.embedded.sampling import Sampler, token_logprobs
from serving.engines.hardware import free_memory
from serving.engines.lora import LoraWeights
from serving.engines.time_slicer import Checkpoint, TimeSlicer
from serving.tokenizer import ModelTokenizer

_SCORING_CHUNK = 64  # tokens scored at a time, each with a whole row of logits


class EmbeddedEngine(Generic[CacheT]):
    concurrency = 1

    def __init__(
        self,
        decoder: Decoder[CacheT],
        tokenizer: ModelTokenizer,
        end_tokens: Collection[int],
        cache_bytes: int,
        slicer: TimeSlicer | None = None,
    ) -> None:
        self.description = f"the embedded engine ({decoder.description})"
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        # The decoders by adapter. They all share the base's weights.
        self._decoders: dict[str | None, Decoder[CacheT]] = {None: decoder}
        self._prefixes = PrefixCache[CacheT](cache_bytes // decoder.bytes_per_token)
        self._slicer = slicer or TimeSlicer()

    async def generate(self, request: GenerationRequest) -> GenerationResult:
        decoder = self._decoders[request.caller.adapter]
        return await self._slicer.run(lambda checkpoint: self._generate(decoder, request, checkpoint), request.caller)

    async def prompt_logprobs(self, ids: list[int], caller: Caller = SOLE_CALLER) -> list[float]:
        tops = await self.prompt_top_logprobs(ids, 0, caller)
        return [top[token] for top, token in zip(tops, ids[1:], strict=True)]

    async def prompt_top_logprobs(
        self, ids: list[int], count: int, caller: Caller = SOLE_CALLER
    ) -> list[TokenLogprobs]:
        decoder = self._decoders[caller.adapter]
        return await self._slicer.run(lambda checkpoint: _top_logprobs(decoder, ids, count, checkpoint), caller)

    def memory_share(self, tokens: int) -> float:
        # Half of the free memory is left for activations, the prefix cache and adapters.
        return 2 * tokens * self._decoders[None].bytes_per_token / free_memory()

    async def load_adapter(self, name: str, weights: LoraWeights) -> None:
        self._decoders[name] = await asyncio.to_thread(self._decoders[None].with_adapter, weights)

    async def unload_adapter(self, name: str) -> None:
        del self._decoders[name]

    def failure_reason(self) -> str | None:
        return None

    def _generate(
        self, decoder: Decoder[CacheT], request: GenerationRequest, checkpoint: Checkpoint
    ) -> GenerationResult:
        started = time.perf_counter()
        cache, logits, cached = self._prefill(decoder, request, checkpoint)
        prefilled = time.perf_counter()
        candidates = self._decode(decoder, request, cache, logits, checkpoint)
        return GenerationResult(candidates, cached, prefilled - started, time.perf_counter() - prefilled)

    def _prefill(
        self, decoder: Decoder[CacheT], request: GenerationRequest, checkpoint: Checkpoint
    ) -> tuple[CacheT, Floats, int]:
        ids, owner = request.prompt, (request.caller.name, request.caller.adapter)
        # The last token is always computed, because its logits are needed.
        prefix, cached = self._prefixes.longest(ids[:-1], owner)
        if cached and isinstance(decoder, LimitedPrefixReuse):
            cached = decoder.reusable_tokens(prefix, cached, len(ids))
        cache = decoder.new_cache(prefix, cached, len(ids))
        for start in range(cached, len(ids), decoder.prefill_chunk):
            checkpoint()
            end = start + decoder.prefill_chunk
            logits = decoder.prefill(cache, start, ids[start:end], "last" if end >= len(ids) else "none")
        self._prefixes.add(ids, cache, owner)
        return cache, logits, cached

    def _decode(
        self,
        decoder: Decoder[CacheT],
        request: GenerationRequest,
        cache: CacheT,
        logits: Floats,
        checkpoint: Checkpoint,
    ) -> list[Candidate]:
        limit = request.params.max_output_tokens
        parser = request.reply_parser(self._tokenizer, self._end_tokens)
        stop_ids = [*self._end_tokens, *parser.stop_tokens()] if request.min_tokens else []
        samplers = [Sampler(request, index, stop_ids) for index in range(request.num_candidates)]
        step = decoder.start_decoding(cache, len(request.prompt), request.num_candidates, limit - 1)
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
            checkpoint()
            logits = step(running, [samplers[index].ids[-1] for index in running])
        return [Candidate(parser.parse(s.ids), s.cumulative_logprob / len(s.ids), s.ids, s.logprobs) for s in samplers]


def _top_logprobs(decoder: Decoder[CacheT], ids: list[int], count: int, checkpoint: Checkpoint) -> list[TokenLogprobs]:
    cache = decoder.new_cache(None, 0, len(ids))
    values = []
    for start in range(0, len(ids) - 1, _SCORING_CHUNK):
        checkpoint()
        next_ids = ids[start + 1 : start + 1 + _SCORING_CHUNK]
        logits = decoder.prefill(cache, start, ids[start : start + len(next_ids)], "all")
        values += [token_logprobs(row, token, count) for row, token in zip(logits, next_ids, strict=True)]
    return values
