"""The predictor's life: listen, load, serve, drain."""

import asyncio
import importlib
import logging
import socket
import time
from concurrent.futures import Future
from contextlib import AsyncExitStack
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from http_support.request_limits import Connection, allow_many_connections
from serving.following import Following
from serving.web.app import create_app
from serving.web.exchange import CONNECTION
from serving.web.service import Service
from submission.settings.serving import PredictorConfig

log = logging.getLogger(__name__)

# Longer than common proxies and client pools keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75
# After SIGTERM, kept connections still get a request answered for this long, which tells their clients to leave.
_PARTING_SECONDS = 1


class _Server(uvicorn.Server):
    service: Service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, it does not raise the signal again afterwards: a drained predictor exits with 0."""
        self.force_exit = self.should_exit
        self.should_exit = self.service.draining = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.connections and self.config.timeout_graceful_shutdown:
            self.config.timeout_lame_duck = _PARTING_SECONDS
        await super().shutdown(sockets)


def server_of(service: Service, api_key: str | None) -> uvicorn.Server:
    def connection(app_state: dict[str, Any], **others: Any) -> Connection:
        # h11, unlike httptools, limits the size of headers.
        return Connection(service.intake, lambda own: H11Protocol(app_state=app_state | {CONNECTION: own}, **others))

    options = uvicorn.Config(
        create_app(service, api_key),
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        http=connection,  # type: ignore[arg-type]
        ws="none",
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=service.config.serving.longest_drain,  # type: ignore[arg-type]
    )
    server = _Server(options)
    server.service = service
    return server


async def serve(
    config: PredictorConfig,
    api_key: str | None,
    listener: socket.socket,
    model: Future[Path],
    reward: Future[Path] | None,
    following: Following | None = None,
) -> None:
    """Returns after a signal, once accepted requests are answered. Raises if the model cannot be loaded."""
    allow_many_connections()
    service = Service(config)
    server = server_of(service, api_key)
    async with AsyncExitStack() as cleanup:
        serving = asyncio.create_task(server.serve([listener]))
        loading = asyncio.create_task(_load(service, model, reward, cleanup, following))
        await asyncio.wait([serving, loading], return_when=asyncio.FIRST_COMPLETED)
        if loading.done():
            loading.result()
        else:
            loading.cancel()
            await asyncio.wait([loading])
        await serving


async def _load(
    service: Service,
    model: Future[Path],
    reward: Future[Path] | None,
    cleanup: AsyncExitStack,
    following: Following | None,
) -> None:
    started = time.perf_counter()
    # Imported off the event loop, which answers health meanwhile.
    loading = await asyncio.to_thread(importlib.import_module, "serving.loading")
    folders = asyncio.wrap_future(model), asyncio.wrap_future(reward) if reward else None
    predictor = await loading.load(service.config, *folders, cleanup, following)
    service.config, service.predictor = predictor.config, predictor
    seconds = time.perf_counter() - started
    log.info("%s is ready on %s, after %.1f s.", service.config.name, predictor.engine.description, seconds)
