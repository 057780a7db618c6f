"""The adapters that one replica of an engine holds. Predictors send them on demand, so any may be dropped."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from quantize.formats.tensors import Shape
from serving.engines.base import ShareableEngine
from serving.engines.lora import parse_lora
from serving.errors import EngineDownError
from submission.errors import RefusedError
from submission.settings.engines import EngineSettings

log = logging.getLogger(__name__)

# An adapter is dropped after this long without a status poll that names it. A live predictor polls every second.
_IDLE_SECONDS = 300
_UPLOAD_TIMEOUT_SECONDS = 120


@dataclass
class _Loaded:
    size: int
    calls: int = 0
    last_call: float = field(default_factory=time.monotonic)
    last_mention: float = field(default_factory=time.monotonic)


class AdapterCache:
    def __init__(self, engine: ShareableEngine, limits: EngineSettings, shapes: dict[str, Shape]) -> None:
        self._engine, self._limits, self._shapes = engine, limits, shapes
        self._loaded: dict[str, _Loaded] = {}
        # Adapters are received one at a time, which bounds the memory that they take meanwhile.
        self._lock = asyncio.Lock()

    def __contains__(self, name: str) -> bool:
        return name in self._loaded

    def __len__(self) -> int:
        return len(self._loaded)

    async def load(self, name: str, size: int, receive: Callable[[], Awaitable[bytes]]) -> None:
        """Loads the file of `size` bytes that `receive` returns. Raises if it is invalid or beyond the limits."""
        if not self._limits.max_adapter_rank:
            raise RefusedError("This engine was started without room for adapters.")
        if size > (limit := self._limits.max_adapter_bytes):
            raise RefusedError(f"The adapter has {size:,} bytes, and this engine takes at most {limit:,}.")
        # A load that stopped halfway would leave the engine with an adapter that this cache does not know.
        await asyncio.shield(self._load(name, size, receive))

    @contextmanager
    def in_use(self, name: str) -> Iterator[None]:
        adapter = self._loaded[name]
        adapter.calls += 1
        try:
            yield
        finally:
            adapter.calls -= 1
            adapter.last_call = adapter.last_mention = time.monotonic()

    def mention(self, name: str) -> None:
        if adapter := self._loaded.get(name):
            adapter.last_mention = time.monotonic()

    async def drop_abandoned(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        """Drops the adapters whose predictors have gone."""
        async with self._lock:
            for name, adapter in list(self._loaded.items()):
                if not adapter.calls and time.monotonic() - adapter.last_mention >= idle_seconds:
                    await self._unload(name)

    async def _load(self, name: str, size: int, receive: Callable[[], Awaitable[bytes]]) -> None:
        async with self._lock:
            file = await asyncio.wait_for(receive(), _UPLOAD_TIMEOUT_SECONDS)
            if name in self._loaded:
                return
            weights = await asyncio.to_thread(parse_lora, file, self._shapes, self._limits.max_adapter_rank)
            await self._make_room(size)
            await self._engine.load_adapter(name, weights)
            self._loaded[name] = _Loaded(size)
            log.info("Loaded the adapter %s: rank %d, %d bytes.", name, weights.rank, size)

    async def _make_room(self, size: int) -> None:
        room = self._limits.adapter_memory_bytes - size
        while len(self) >= self._limits.max_adapters or sum(each.size for each in self._loaded.values()) > room:
            if not (idle := [name for name, adapter in self._loaded.items() if not adapter.calls]):
                raise EngineDownError("The engine has no room for another adapter, since all that it holds are in use.")
            await self._unload(min(idle, key=lambda name: self._loaded[name].last_call))

    async def _unload(self, name: str) -> None:
        del self._loaded[name]
        await self._engine.unload_adapter(name)
        log.info("Dropped the adapter %s.", name)
