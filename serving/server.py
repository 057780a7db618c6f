"""The uvicorn server's lifecycle: it answers health checks while the model loads, and drains on SIGTERM."""

import asyncio
import ctypes
import importlib
import logging
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from http_support.request_limits import HeaderTimeoutProtocol, raise_open_file_limit
from serving.web.app import create_app
from serving.web.exchange import CONNECTION_KEY
from serving.web.service import PredictorService
from submission.settings.serving import PredictorConfig

if TYPE_CHECKING:
    from serving.predictor.best_of_n import Predictor

log = logging.getLogger(__name__)

# Common proxies and client pools drop an idle connection sooner than this, so they close it before the server does.
_KEEP_ALIVE_SECONDS = 75
# After SIGTERM, a keep-alive connection can still send a request for this long. Its response closes the connection.
_LAME_DUCK_SECONDS = 1


class _DrainingServer(uvicorn.Server):
    service: PredictorService

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts draining. Unlike uvicorn's handler it does not re-raise the signal, so the process exits with 0."""
        self.force_exit = self.should_exit
        self.should_exit = self.service.draining = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.connections and self.config.timeout_graceful_shutdown:
            self.config.timeout_lame_duck = _LAME_DUCK_SECONDS
        await super().shutdown(sockets)


def create_server(service: PredictorService, api_key: str | None) -> uvicorn.Server:
    def make_protocol(app_state: dict[str, Any], **kwargs: Any) -> HeaderTimeoutProtocol:
        def h11(outer: HeaderTimeoutProtocol) -> H11Protocol:  # unlike httptools, h11 limits the size of headers
            return H11Protocol(app_state=app_state | {CONNECTION_KEY: outer}, **kwargs)

        return HeaderTimeoutProtocol(service.limiter, h11)

    options = uvicorn.Config(
        create_app(service, api_key),
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        http=make_protocol,  # type: ignore[arg-type]
        ws="none",
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=service.config.serving.max_drain_seconds,  # type: ignore[arg-type]
    )
    server = _DrainingServer(options)
    server.service = service
    return server


def _release_free_memory() -> None:
    """Gives back what parsing the tokenizers has left in glibc's heap. One machine may run dozens of predictors."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


# Takes `serving.startup` and a stack of what to close at exit, and returns a ready predictor.
Start = Callable[[ModuleType, AsyncExitStack], Awaitable["Predictor"]]


async def serve(
    config: PredictorConfig,
    api_key: str | None,
    listener: socket.socket,
    start: Start,
    watch: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Serves until a signal arrives and accepted requests are answered. Raises if `start` or then `watch` does."""
    raise_open_file_limit()
    service = PredictorService(config)
    server = create_server(service, api_key)

    async def load(cleanup: AsyncExitStack) -> None:
        started = time.perf_counter()
        # The import runs in a thread, so that the event loop can answer health checks meanwhile.
        predictor = await start(await asyncio.to_thread(importlib.import_module, "serving.startup"), cleanup)
        service.config, service.predictor = predictor.config, predictor
        _release_free_memory()
        seconds = time.perf_counter() - started
        log.info("%s is ready on %s, after %.1f s.", config.name, predictor.engine.description, seconds)
        if watch:
            await watch()

    async with AsyncExitStack() as cleanup:
        serving = asyncio.create_task(server.serve([listener]))
        loading = asyncio.create_task(load(cleanup))
        await asyncio.wait([serving, loading], return_when=asyncio.FIRST_COMPLETED)
        if loading.done():
            loading.result()
        else:
            loading.cancel()
            await asyncio.wait([loading])
        await serving
