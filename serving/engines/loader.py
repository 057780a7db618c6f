"""Loads a model into an engine, and its reward model, while their artifacts may still be downloading."""

import asyncio
import importlib
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from serving.artifacts.checkpoint import ArtifactCheckpoint, DownloadingCheckpoint
from serving.artifacts.shard_downloader import ShardDownloader
from serving.engines.base import ShareableEngine
from serving.engines.gpu_check import check_gpus
from serving.engines.time_slicer import TimeSlicer
from serving.tokenizer import ModelTokenizer
from submission.settings.engines import EngineConfig
from submission.settings.serving import ServingSettings

if TYPE_CHECKING:
    from serving.engines.reward import RewardModel


async def load_reward(
    folder: Awaitable[Path] | None, serving: ServingSettings, templates: Sequence[str] = ()
) -> "RewardModel | None":
    """Checks the GPUs, and loads the reward model if there is one.

    This comes first: its imports overlap the downloads, and vLLM must know how much GPU memory it leaves.
    """
    await asyncio.to_thread(check_gpus, serving)
    if folder is None:
        return None
    module = await asyncio.to_thread(importlib.import_module, "serving.engines.reward")  # torch is slow to import
    model: RewardModel = await asyncio.to_thread(module.RewardModel, await folder, serving.embedded.threads, templates)
    return model


async def open_checkpoint(
    folder: Awaitable[Path], serving: ServingSettings, downloader: ShardDownloader | None
) -> ArtifactCheckpoint:
    """Returns as soon as the engine can begin to read. vLLM reads the files itself, and needs them all."""
    outline = await asyncio.wrap_future(downloader.outline) if downloader and serving.engine != "vllm" else None
    return DownloadingCheckpoint(downloader, outline) if downloader and outline else ArtifactCheckpoint(await folder)


async def start_engine(
    config: EngineConfig,
    checkpoint: ArtifactCheckpoint,
    loading: Awaitable[ModelTokenizer],
    reward: "RewardModel | None",
    slicer: TimeSlicer,
    adapter_folder: Path | None = None,
) -> tuple[ShareableEngine, ModelTokenizer]:
    if config.serving.engine == "vllm":
        from serving.engines.vllm.launcher import start_vllm

        tokenizer = await loading
        return await start_vllm(config, checkpoint, tokenizer, reward, adapter_folder), tokenizer
    from serving.engines.embedded.factory import start_embedded

    return await start_embedded(config, checkpoint, loading, slicer)
