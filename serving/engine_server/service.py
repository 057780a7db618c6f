"""A loaded engine, which validates its callers' work and runs it in a fair order."""

import asyncio
import math
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from serving.artifacts.shard_downloader import ShardDownloader
from serving.artifacts.tokenizer_files import describe_tokenizer, round_trip_as_saved
from serving.datatypes import TextCallback
from serving.engine_api import EngineCall, EngineDescription, GenerateCall, LogprobsCall, RewardCall
from serving.engine_server.adapter_cache import AdapterCache
from serving.engine_server.fair_queue import FairQueue
from serving.engines import loader
from serving.engines.base import Caller, GenerationRequest, ShareableEngine
from serving.engines.lora import linear_shapes
from serving.engines.time_slicer import TimeSlicer
from serving.tokenizer import ModelTokenizer, TokenizerDescription
from submission.errors import RefusedError
from submission.settings.engines import EngineConfig
from submission.spec import GenerationParams

if TYPE_CHECKING:
    from serving.engines.reward import RewardModel

# The embedded engine interleaves the calls of this many submissions.
_EMBEDDED_SLOTS = 4


@dataclass
class EngineService:
    config: EngineConfig
    engine: ShareableEngine
    description: EngineDescription
    # The number of the model's embeddings.
    vocabulary: int
    folder: Path
    adapters: AdapterCache
    slicer: TimeSlicer
    reward: "RewardModel | None" = None

    def __post_init__(self) -> None:
        alone = self.engine.concurrency
        slots = _EMBEDDED_SLOTS if self.config.serving.engine == "embedded" else alone
        self.queue = FairQueue(slots, alone, math.ceil(alone * self.config.sharing.max_share))
        self.reward_queue = FairQueue(1, 1, 1)

    async def run(self, call: EngineCall, on_text: TextCallback) -> Any:
        """Returns the call's result as JSON data. Its adapter must be loaded."""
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

    async def _generate(self, work: GenerateCall, caller: Caller, on_text: TextCallback | None) -> dict[str, Any]:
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
        )
        tokens = len(work.prompt) + request.num_candidates * params.max_output_tokens
        async with self.queue.slot(caller.name, self._slots_for(tokens)) as waited:
            return asdict(replace(await self.engine.generate(request), queue_seconds=waited))

    async def _logprobs(self, work: LogprobsCall, caller: Caller) -> Any:
        _require_valid_ids(work.ids, self.vocabulary, self.description.context - 1)
        async with self.queue.slot(caller.name, self._slots_for(len(work.ids))):
            if work.top is None:
                return await self.engine.prompt_logprobs(work.ids, caller)
            return await self.engine.prompt_top_logprobs(work.ids, work.top, caller)

    async def _score(self, rows: list[list[int]], caller: Caller) -> list[float]:
        """Scores in batches no larger than the one for which the reward model's memory was measured."""
        if (reward := self.reward) is None:
            raise RefusedError("This engine has no reward model.")
        rows = [row or [0] for row in rows]
        for row in rows:
            _require_valid_ids(row, reward.tokenizer.size, self.description.reward_context or 0)
        batch_rows, scores = self.config.reward_batch_tokens // max(map(len, rows), default=1), []

        def score(batch: list[list[int]], _checkpoint: object) -> list[float]:
            return reward.score(batch)

        for start in range(0, len(rows), batch_rows):
            async with self.reward_queue.slot(caller.name):
                scores += await self.slicer.run(partial(score, rows[start : start + batch_rows]), caller)
        return scores

    def _slots_for(self, tokens: int) -> int:
        """Gives a call with a large cache several slots, so that the calls under way fit in memory together."""
        return math.ceil(min(1, self.engine.memory_share(tokens)) * self.queue.slots)


async def load_service(
    config: EngineConfig,
    model: Awaitable[Path],
    reward: Awaitable[Path] | None,
    adapter_folder: Path,
    cleanup: AsyncExitStack,
    downloader: ShardDownloader | None = None,
) -> EngineService:
    """Returns a ready engine. `model` and `reward` may still be downloading. `cleanup` closes what was opened."""
    folder, reward_folder = asyncio.ensure_future(model), reward and asyncio.ensure_future(reward)
    reward_model = await loader.load_reward(reward_folder, config.serving)
    checkpoint = await loader.open_checkpoint(folder, config.serving, downloader)
    config = config.model_copy(update={"context": min(config.context, checkpoint.context or config.context)})
    describing = asyncio.ensure_future(_describe(folder))
    # Beside the embedded engine the reward model takes turns with it. A cancelled job keeps its thread for one turn.
    slicer = TimeSlicer(2 * _EMBEDDED_SLOTS if config.serving.engine == "embedded" else 1)
    engine, tokenizer = await loader.start_engine(
        config, checkpoint, _tokenizer(describing), reward_model, slicer, adapter_folder
    )
    cleanup.push_async_callback(engine.close)
    row_tokens = config.reward_row_tokens
    description = EngineDescription(
        f"{config.name}: {engine.description}",
        await describing,
        config.context,
        await _describe(reward_folder) if reward_folder else None,
        min(row_tokens, reward_model.context or row_tokens) if reward_model else None,
    )
    shapes = linear_shapes(checkpoint.config) if config.sharing.max_adapter_rank else {}
    adapters = AdapterCache(engine, config.sharing, shapes)
    service = EngineService(config, engine, description, tokenizer.size, await folder, adapters, slicer, reward_model)
    await service.warm_up()
    return service


async def _describe(folder: Awaitable[Path]) -> TokenizerDescription:
    return await asyncio.to_thread(describe_tokenizer, await folder)


async def _tokenizer(description: Awaitable[TokenizerDescription]) -> ModelTokenizer:
    return await asyncio.to_thread(ModelTokenizer.from_description, await description)


def _require_valid_ids(ids: Sequence[int], vocabulary: int, max_length: int) -> None:
    """Refuses what would make a GPU kernel fail, which ends the engine for all its callers."""
    if not 0 < len(ids) <= max_length:
        raise RefusedError(f"The engine was given {len(ids):,} tokens, and has room for 1 to {max_length:,}.")
    if min(ids) < 0 or max(ids) >= vocabulary:
        raise RefusedError(f"The engine was given a token id outside its vocabulary of {vocabulary:,}.")
