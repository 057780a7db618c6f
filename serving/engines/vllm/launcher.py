"""The launcher of an engine's vLLM. It starts one early, gives it a model, and later perhaps swaps that for another."""

import asyncio
import json
import logging
import os
import re
import secrets
import socket
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from quantize.architectures import shape
from serving.artifacts.checkpoint import ArtifactCheckpoint
from serving.engines.end_tokens import declared_end_tokens, end_tokens
from serving.engines.gpu_check import compute_capabilities
from serving.engines.hardware import gpu_count
from serving.engines.lora import linear_shapes, null_lora
from serving.engines.vllm import arguments, exercises, plugin
from serving.engines.vllm.arguments import MODEL_FOLDER, GpuInfo
from serving.engines.vllm.client import VllmClient, VllmExitedError
from serving.engines.vllm.compile_cache import CompileCache, archive_name
from serving.engines.vllm.engine import VllmEngine
from serving.engines.vllm.process import VllmProcess
from serving.phases import StartupRecord
from serving.tokenizer import ModelTokenizer
from storage.folder_store import FolderStore
from submission.errors import SlipwayError
from submission.gpus import nvidia_gpus
from submission.settings.engines import EngineConfig
from submission.settings.serving import ENGINE_KEY_VARIABLE, VllmSettings

log = logging.getLogger(__name__)

# vLLM says this if a model with recurrent layers has too little memory for --max-num-seqs.
_TOO_MANY_SEQUENCES = re.compile(r"lower max_num_seqs to at most ([1-9]\d*)")


@dataclass(frozen=True)
class VllmModel:
    """What vLLM is to serve. Its tokenizer may still be loading."""

    config: EngineConfig
    checkpoint: ArtifactCheckpoint
    tokenizer: "asyncio.Future[ModelTokenizer]"
    reward_share: float = 0.0

    @property
    def weights_digest(self) -> str | None:
        return shape.weights_digest(self.checkpoint.config, self.checkpoint.headers())

    async def tokenizer_digest(self) -> str:
        tokenizer = await self.tokenizer
        return await asyncio.to_thread(
            lambda: shape.tokenizer_digest(tokenizer.to_json(), dict(tokenizer.named_tokens))
        )


class VllmLauncher:
    def __init__(self, settings: VllmSettings, cache: CompileCache | None, folder: Path | None = None) -> None:
        """Begins to import vLLM at once. It runs in `folder`, which is emptied."""
        self._settings, self._cache = settings, cache
        self._folder = (folder or Path(tempfile.gettempdir(), f"slipway-vllm-{uuid.uuid4().hex}")).absolute()
        self._caches, self._key = self._folder / "caches", secrets.token_urlsafe()
        self._process = None if settings.url else self._spawn()
        self._client: VllmClient | None = None
        self._gpus = GpuInfo()
        # The model in the running vLLM, and its engine.
        self._loaded: tuple[VllmModel, VllmEngine] | None = None
        # The digests of the weights and the tokenizer that can be swapped in, once that has been proved.
        self._swappable: tuple[str, str] | None = None

    async def load(self, model: VllmModel, record: StartupRecord) -> VllmEngine:
        """Returns a warm engine. Any earlier model must have been unloaded."""
        if self._settings.url:
            self._client = VllmClient(self._settings.url, os.environ.get(ENGINE_KEY_VARIABLE))
            await self._client.connect(self._settings.model, self._settings.start_seconds)
            return await self._engine_for(model)
        engine = await self._swap(model, record) if self._swappable else None
        self._loaded = model, engine or await self._start(model, record)
        return self._loaded[1]

    async def unload(self) -> None:
        """Readies vLLM for another model. It keeps running only if a rehearsal shows that swaps are sound."""
        assert self._loaded and self._client
        (model, engine), self._loaded = self._loaded, None
        sizes = model.config.context, (await model.tokenizer).size
        try:
            if not (weights := model.weights_digest):
                raise SlipwayError("that is not supported for this model.")
            await engine.unload_adapters()
            before = await exercises.probe(engine, *sizes)
            await self._client.post(plugin.MIRROR_PATH, {})
            if not exercises.probes_agree(before, await exercises.probe(engine, *sizes)):
                raise SlipwayError("its kernels keep some of the old weights, or damage the new ones.")
        except SlipwayError as error:
            log.warning("vLLM is started anew for the next model, since its weights cannot be swapped: %s", error)
            await self._reset()
        else:
            self._swappable = weights, await model.tokenizer_digest()

    def failure_reason(self) -> str | None:
        return self._client.failure_reason() if self._client else None

    async def close(self) -> None:
        client, self._client, self._swappable = self._client, None, None
        if client:
            await client.close()
        if self._process:
            await asyncio.to_thread(self._process.stop)

    async def _swap(self, model: VllmModel, record: StartupRecord) -> VllmEngine | None:
        """Returns None if the model needs a new vLLM after all."""
        assert self._swappable and self._client
        (weights, tokenizer), self._swappable = self._swappable, None
        try:
            if model.weights_digest != weights:
                raise SlipwayError("its config or its tensors differ from the last model's.")
            self._link(model.checkpoint)
            await record.time("swap", self._client.post(plugin.SWAP_PATH, {}))
            if await model.tokenizer_digest() != tokenizer:
                raise SlipwayError("its tokenizer differs from the last model's.")
        except SlipwayError as error:
            log.warning("vLLM is started anew, since this model cannot be swapped in: %s", error)
            await self._reset()
            return None
        record.start = "swapped"
        return await self._engine_for(model)

    async def _start(self, model: VllmModel, record: StartupRecord) -> VllmEngine:
        assert self._process
        await self._wait_for_imports(record)
        self._gpus = await asyncio.to_thread(_detect_gpus, model.reward_share, self._process.versions() or {})
        variables = arguments.model_environment(os.environ, model.config, self._gpus)
        was_cached, port = False, _free_port()
        try:
            if not self._process.exit_reason():  # its folder goes with it
                if self._cache:
                    was_cached = await asyncio.to_thread(self._cache.restore, self._archive_name(model), self._caches)
                self._link(model.checkpoint)
                self._process.serve(self._command(model, port), variables)
            await record.time("vLLM", self._connect(port))
        except VllmExitedError as error:
            log.warning("%s It is tried once more, with no cache and no fork.", error)
            await self.close()
            was_cached = False
            if found := _TOO_MANY_SEQUENCES.search(str(error)):
                fewer = model.config.model_copy(update={"max_sequences": int(found[1])})
            command = self._command(replace(model, config=fewer) if found else model, port)
            self._process = self._spawn(model.checkpoint, command, variables)
            await record.time("vLLM", self._connect(port))
        assert self._process
        record.phases += self._process.phases.values()
        engine = await self._engine_for(model)
        sizes = model.config.context, (await model.tokenizer).size
        await record.time("warm-up", exercises.warm_up(engine, *sizes, on_gpu=bool(self._gpus.count)))
        if was_cached:
            record.start = "cached" if record.start == "cold" else record.start
        elif self._cache:
            name = self._archive_name(model)
            if await asyncio.to_thread(self._cache.save, name, self._caches):
                record.compiled = name
        return engine

    async def _wait_for_imports(self, record: StartupRecord) -> None:
        """Returns once vLLM is imported, has exited or is overdue. `_connect` reports the last two."""
        process, deadline = self._process, time.monotonic() + self._settings.start_seconds
        assert process
        while not (process.versions() or process.exit_reason()) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        with suppress(OSError):
            record.add("imports", process.started, (self._folder / plugin.VERSIONS_FILE).stat().st_mtime)

    async def _connect(self, port: int) -> None:
        self._client = VllmClient(f"http://127.0.0.1:{port}", self._key, self._process)
        await self._client.connect(None, self._settings.start_seconds)

    async def _engine_for(self, model: VllmModel) -> VllmEngine:
        assert self._client
        checkpoint, tokenizer, settings = model.checkpoint, await model.tokenizer, self._settings
        usable, declared = end_tokens(checkpoint, tokenizer), declared_end_tokens(checkpoint, tokenizer)
        limits = settings.concurrency, arguments.max_logprobs(settings)
        engine = VllmEngine(self._client, tokenizer, usable, *limits, declared, self._folder / "adapters")
        # On a CPU, vLLM applies its last slot's adapter to a request without one, if others in the batch have one.
        if model.config.sharing.max_adapter_rank and not (self._gpus.count or settings.url):
            await engine.set_default_adapter(null_lora(linear_shapes(checkpoint.config)))
        return engine

    def _command(self, model: VllmModel, port: int) -> list[str]:
        own = arguments.model_arguments(model.config, model.checkpoint, self._gpus)
        own += [*arguments.memory_arguments(model.config, self._gpus), "--host", "127.0.0.1", "--port", str(port)]
        log.info("Starting vllm %s", " ".join(own))
        return [*own, *self._settings.arguments]

    def _archive_name(self, model: VllmModel) -> str:
        assert self._process
        own = arguments.model_arguments(model.config, model.checkpoint, self._gpus)
        config = shape.config_digest(model.checkpoint.config)
        return archive_name(
            config, own, self._settings.arguments, self._gpus.name, self._gpus.capability, self._process.versions()
        )

    def _spawn(
        self,
        checkpoint: ArtifactCheckpoint | None = None,
        command: list[str] | None = None,
        variables: dict[str, str] | None = None,
    ) -> VllmProcess:
        """Starts a vLLM that waits for its model or, given one, a vLLM that takes no short cut."""
        FolderStore(self._folder).clear()
        self._folder.mkdir(mode=0o700, parents=True)
        self._caches.mkdir()
        if checkpoint:
            self._link(checkpoint)
        python = Path(self._settings.python or sys.executable).expanduser()
        environment = arguments.base_environment(os.environ, self._key, self._caches, forks=not command)
        program = str(python.absolute() if len(python.parts) > 1 else python)
        return VllmProcess(program, self._folder, environment | (variables or {}), command or ())

    async def _reset(self) -> None:
        await self.close()
        self._process = self._spawn()

    def _link(self, checkpoint: ArtifactCheckpoint) -> None:
        """Makes the folder that vLLM reads: links to the artifact's files, and the config of its shape."""
        (files := FolderStore(self._folder / MODEL_FOLDER)).clear()
        files.put("config.json", json.dumps(shape.vllm_config(checkpoint.config)).encode())
        left_out = {"config.json", *(["generation_config.json"] if shape.is_normalized(checkpoint.config) else [])}
        for path in checkpoint.folder.absolute().iterdir():
            if path.name not in left_out:
                (files.root / path.name).symlink_to(path)


def _detect_gpus(reward_share: float, versions: dict[str, str]) -> GpuInfo:
    """vLLM may have a Python of its own, and use GPUs that this process's torch cannot."""
    if versions.get("vllm", "").endswith("+cpu"):
        return GpuInfo()
    listed = nvidia_gpus()
    capability = max([*compute_capabilities(), *(gpu.capability for gpu in listed)], default=0)
    return GpuInfo(
        gpu_count() or len(listed), reward_share, capability, ", ".join(sorted({gpu.name for gpu in listed}))
    )


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
