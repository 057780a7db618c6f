"""A loaded engine, which validates its callers' work and runs it in a fair order."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from serving.artifacts.tokenizer_files import round_trip_as_saved
from serving.datatypes import TextCallback
from serving.engine_api import EngineCall, EngineDescription, GenerateCall, LogprobsCall, RewardCall
from serving.engine_server.adapter_cache import AdapterCache
from serving.engine_server.fair_queue import FairQueue
from serving.engines.base import Caller, GenerationRequest, GenerationResult, ShareableEngine
from serving.engines.loader import EMBEDDED_SLOTS
from serving.engines.reward_batcher import RewardBatcher
from submission.errors import RefusedError
from submission.settings.engines import EngineConfig
from submission.spec import GenerationParams


@dataclass
class EngineService:
    config: EngineConfig
    engine: ShareableEngine
    description: EngineDescription
    # The number of the model's embeddings.
    vocabulary: int
    folder: Path
    adapters: AdapterCache
    reward: RewardBatcher | None = None

    def __post_init__(self) -> None:
        alone = self.engine.concurrency
        slots = EMBEDDED_SLOTS if self.config.serving.engine == "embedded" else alone
        self.queue = FairQueue(slots, alone, math.ceil(alone * self.config.sharing.max_share))

    @property
    def calls_in_flight(self) -> int:
        return self.queue.running + self.queue.waiting

    async def run(self, call: EngineCall, on_text: TextCallback) -> Any:
        """Returns the call's result. Its adapter must be loaded."""
        work, caller = call.work, Caller(call.caller, call.adapter, partial(self.queue.has_backlog, call.caller))
        if isinstance(work, GenerateCall):
            return await self._generate(work, caller, on_text if work.streams else None)
        if isinstance(work, LogprobsCall):
            return await self._logprobs(work, caller)
        if isinstance(work, RewardCall):
            return await self._score(work.rows, caller)
        return await asyncio.to_thread(round_trip_as_saved, self.folder, work.text)

    async def warm_up(self) -> None:
        """Generates two tokens, so that being ready means that the model works."""
        params = GenerationParams(best_of=1, max_output_tokens=min(2, self.config.context - 1), stopping_words=())
        await self.engine.generate(GenerationRequest([0], params, ignore_eos=True))

    async def _generate(self, work: GenerateCall, caller: Caller, on_text: TextCallback | None) -> GenerationResult:
        params, context = work.params, self.description.context
        _require_valid_ids(work.prompt, self.vocabulary, context - params.max_output_tokens)
        if work.stop_token_ids:
            _require_valid_ids(work.stop_token_ids, self.vocabulary, self.vocabulary)
        request = GenerationRequest(
            work.prompt,
            params,
            work.ignore_eos,
            work.reasoning,
            on_text,
            work.top_logprobs,
            work.stop_token_ids,
            caller,
            work.needs_mean_logprob,
        )
        tokens = len(work.prompt) + request.num_candidates * params.max_output_tokens
        async with self.queue.slot(caller.name, self._slots_for(tokens)) as waited:
            return replace(await self.engine.generate(request), queue_seconds=waited)

    async def _logprobs(self, work: LogprobsCall, caller: Caller) -> Any:
        _require_valid_ids(work.ids, self.vocabulary, self.description.context - 1)
        async with self.queue.slot(caller.name, self._slots_for(len(work.ids))):
            if work.top is None:
                return await self.engine.prompt_logprobs(work.ids, caller)
            return await self.engine.prompt_top_logprobs(work.ids, work.top, caller)

    async def _score(self, rows: list[list[int]], caller: Caller) -> list[float]:
        if (reward := self.reward) is None:
            raise RefusedError("This engine has no reward model.")
        rows = [row or [0] for row in rows]
        for row in rows:
            _require_valid_ids(row, reward.tokenizer.size, self.description.reward_context or 0)
        return await reward.score_rows(rows, caller)

    def _slots_for(self, tokens: int) -> int:
        """Gives a call with a large cache several slots, so that the calls under way fit in memory together."""
        return math.ceil(min(1, self.engine.memory_share(tokens)) * self.queue.slots)


def _require_valid_ids(ids: Sequence[int], vocabulary: int, max_length: int) -> None:
    """Refuses what would make a GPU kernel fail, which ends the engine for all its callers."""
    if not 0 < len(ids) <= max_length:
        raise RefusedError(f"The engine was given {len(ids):,} tokens, and has room for 1 to {max_length:,}.")
    if min(ids) < 0 or max(ids) >= vocabulary:
        raise RefusedError(f"The engine was given a token id outside its vocabulary of {vocabulary:,}.")
