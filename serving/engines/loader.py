"""Loads a model into an engine, and its reward model. Each part begins as soon as what it needs is there."""

import asyncio
import importlib
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from serving.artifacts.checkpoint import ArtifactCheckpoint, DownloadingCheckpoint
from serving.artifacts.downloads import Download
from serving.engines.base import ShareableEngine
from serving.engines.gpu_check import check_gpus
from serving.engines.reward_batcher import RewardBatcher
from serving.engines.time_slicer import HUNG_SECONDS, TimeSlicer
from serving.engines.vllm.compile_cache import CompileCache
from serving.phases import StartupRecord
from serving.tokenizer import ModelTokenizer
from submission.settings.engines import EngineConfig
from submission.settings.serving import ServingSettings

if TYPE_CHECKING:
    from serving.engines.vllm.launcher import VllmLauncher

# The embedded engine interleaves the calls of this many submissions.
EMBEDDED_SLOTS = 4


class EngineLoader:
    """Holds what outlasts a model: vLLM, which it begins to import at once, and the reward model."""

    def __init__(self, serving: ServingSettings, compiled: CompileCache | None, scratch: Path | None = None) -> None:
        self._serving = serving
        self._vllm: VllmLauncher | None = None
        if serving.engine == "vllm":
            from serving.engines.vllm import launcher

            self._vllm = launcher.VllmLauncher(serving.vllm, compiled, scratch)
        # Beside the embedded engine the reward model takes turns with it. A cancelled job keeps its thread for a turn.
        self._slicer = TimeSlicer(1 if self._vllm else 2 * EMBEDDED_SLOTS)
        self.reward: RewardBatcher | None = None
        self._reward_share = 0.0

    async def load_reward(
        self, folder: Awaitable[Path] | None, config: EngineConfig, record: StartupRecord, templates: Sequence[str] = ()
    ) -> None:
        """Checks the GPUs, and loads the reward model if there is one. vLLM must know how much memory it leaves."""
        await asyncio.to_thread(check_gpus, self._serving)
        if folder is None:
            return
        module = await asyncio.to_thread(importlib.import_module, "serving.engines.reward")  # torch is slow to import

        def load(path: Path) -> None:
            model = module.RewardModel(path, self._serving.embedded.threads, templates)
            self._reward_share = model.warm_up(config.reward_batch_tokens, config.reward_row_tokens)
            self.reward = RewardBatcher(model, config.reward_batch_tokens, self._slicer)

        await record.time("reward model", asyncio.to_thread(load, await folder))

    async def open_checkpoint(self, download: Download) -> ArtifactCheckpoint:
        """Returns as soon as the engine can begin to read. vLLM reads the files itself, and needs them all."""
        shards = None if self._vllm else download.shards
        if shards and (outline := await asyncio.wrap_future(shards.outline)):
            return DownloadingCheckpoint(shards, outline)
        return ArtifactCheckpoint(await download.folder)

    async def load(
        self,
        config: EngineConfig,
        checkpoint: ArtifactCheckpoint,
        tokenizer: "asyncio.Future[ModelTokenizer]",
        record: StartupRecord,
    ) -> ShareableEngine:
        if self._vllm:
            from serving.engines.vllm.launcher import VllmModel

            return await self._vllm.load(VllmModel(config, checkpoint, tokenizer, self._reward_share), record)
        from serving.engines.embedded.factory import start_embedded

        return await record.time("weights", start_embedded(config, checkpoint, tokenizer, self._slicer))

    async def unload(self) -> None:
        """Makes room for another model. The embedded engine's memory is freed with the last reference to it."""
        if self._vllm:
            await self._vllm.unload()

    def failure_reason(self) -> str | None:
        """Returns why this process must be restarted, or None. That would not mend a vLLM that someone else runs."""
        if self._slicer.is_hung():
            return f"The engine has made no progress for {HUNG_SECONDS} s."
        return self._vllm.failure_reason() if self._vllm and self._serving.starts_vllm else None

    async def close(self) -> None:
        self._slicer.close()
        if self._vllm:
            await self._vllm.close()
