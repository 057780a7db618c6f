"""Takes a server from one assignment to the next: it loads a model, and unloads it again to become a spare."""

import asyncio
import gc
import time
from collections.abc import Awaitable
from pathlib import Path

from serving.artifacts.downloads import REWARD_FOLDER, Download, follow_downloader, start_download
from serving.artifacts.tokenizer_files import describe_tokenizer
from serving.engine_api import EngineDescription
from serving.engine_server.adapter_cache import AdapterCache
from serving.engine_server.service import EngineService
from serving.engines.loader import EngineLoader
from serving.engines.lora import linear_shapes
from serving.engines.vllm.compile_cache import CompileCache
from serving.phases import StartupRecord
from serving.tokenizer import ModelTokenizer, TokenizerDescription
from storage.folder_store import FolderStore
from submission.assignment import Assignment
from submission.settings.engines import EngineConfig
from submission.spec import Role

_VLLM_FOLDER = "vllm"


class ModelHost:
    def __init__(self, config: EngineConfig, cache: Path, compiled: CompileCache | None, has_downloader: bool) -> None:
        """With `has_downloader`, another container fills `cache`."""
        self._config, self._cache, self._has_downloader = config, cache, has_downloader
        self.loader = EngineLoader(config.serving, compiled, cache / _VLLM_FOLDER)
        self._reward_tokenizer: TokenizerDescription | None = None
        self._preparing: asyncio.Future[None] | None = None
        self._has_loaded = False
        # The folders of the models that have been downloaded, also before a restart.
        self._downloaded = {path.name for path in cache.glob("[0-9a-f]" * 12)}

    def download(self, assignment: Assignment, record: StartupRecord) -> Download:
        """Begins to fetch the model, and to load the reward model unless that has been done."""
        if self._preparing is None or (self._preparing.done() and self._preparing.exception()):
            reward = assignment.reward and self._download(assignment, assignment.reward, "reward", REWARD_FOLDER)
            self._preparing = asyncio.ensure_future(self._prepare(reward.folder if reward else None, record))
        self._downloaded.add(assignment.id)
        started, model = time.time(), self._download(assignment, assignment.model, "model", assignment.id)
        model.folder.add_done_callback(lambda _: record.add("download", started, time.time()))
        return model

    async def wait_until_loadable(self, download: Download) -> None:
        """Waits for as long as a load can still be called off. The first may read shards while they arrive."""
        assert self._preparing
        await asyncio.shield(self._preparing)
        if self._has_loaded or self._config.serving.engine == "vllm":
            await asyncio.shield(download.folder)

    async def load(self, assignment: Assignment, download: Download, record: StartupRecord) -> EngineService:
        """Returns a warm engine."""
        record.start = "spare" if self._has_loaded else record.start
        self._has_loaded, reward = True, self.loader.reward
        await self._remove_models(kept=assignment.id)
        checkpoint = await self.loader.open_checkpoint(download)
        context = min(self._config.context, checkpoint.context or self._config.context)
        config = self._config.model_copy(update={"context": context})
        describing = asyncio.ensure_future(_describe(download.folder, record))
        tokenizer = asyncio.ensure_future(_tokenizer(describing))
        engine = await self.loader.load(config, checkpoint, tokenizer, record)
        description = EngineDescription(
            f"{assignment.engine}: {engine.description}",
            await describing,
            context,
            self._reward_tokenizer,
            min(config.reward_row_tokens, reward.context or config.reward_row_tokens) if reward else None,
        )
        shapes = linear_shapes(checkpoint.config) if config.sharing.max_adapter_rank else {}
        adapters = AdapterCache(engine, config.sharing, shapes)
        vocabulary, folder = (await tokenizer).size, await download.folder
        service = EngineService(config, engine, description, vocabulary, folder, adapters, reward)
        await service.warm_up()
        return service

    async def unload(self) -> None:
        """Forgets the model, whose service must no longer be referenced."""
        await self.loader.unload()
        await self._remove_models()
        gc.collect()

    def _download(self, assignment: Assignment, source: str, role: Role, name: str) -> Download:
        if self._has_downloader:
            return follow_downloader(source, self._cache / name)
        return start_download(source, role, self._cache / name, wait_for_build=bool(assignment.engine))

    async def _prepare(self, reward: "asyncio.Future[Path] | None", record: StartupRecord) -> None:
        await self.loader.load_reward(reward, self._config, record)
        self._reward_tokenizer = await asyncio.to_thread(describe_tokenizer, await reward) if reward else None

    async def _remove_models(self, kept: str = "") -> None:
        """Removes the downloads of earlier assignments. The downloader may already be at the next one's."""
        for name in self._downloaded - {kept}:
            await asyncio.to_thread(FolderStore(self._cache / name).clear)
            self._downloaded.discard(name)


async def _describe(folder: Awaitable[Path], record: StartupRecord) -> TokenizerDescription:
    return await record.time("tokenizer", asyncio.to_thread(describe_tokenizer, await folder))


async def _tokenizer(description: Awaitable[TokenizerDescription]) -> ModelTokenizer:
    return await asyncio.to_thread(ModelTokenizer.from_description, await description)
