"""A shared engine's HTTP server. It answers health checks while the model loads, and drains on SIGTERM."""

import asyncio
import hmac
import importlib
import json
import logging
import signal
import socket
import time
import traceback
import uuid
from concurrent.futures import Future
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest
from pydantic import ValidationError

from http_support.request_limits import raise_open_file_limit
from serving import engine_api
from serving.artifacts.shard_downloader import ShardDownloader
from serving.engine_api import EngineCall, EngineStatus
from serving.engine_server.metrics import EngineMetrics
from serving.errors import EngineDownError
from submission.errors import RefusedError, SlipwayError
from submission.settings.engines import ENGINE_READY_PATH, EngineConfig

if TYPE_CHECKING:
    from serving.engine_server.service import EngineService

log = logging.getLogger(__name__)

_OPEN_PATHS = ("/healthz", ENGINE_READY_PATH, "/metrics")
# aiohttp refuses a line of twice this, and a call's JSON is one line.
_READ_BUFFER_BYTES = 2**22


class EngineServer:
    def __init__(self, token: str) -> None:
        self._token, self._replica = token, uuid.uuid4().hex
        self._service: EngineService | None = None
        self._description = b""
        self._metrics = EngineMetrics(lambda: not self._unready_reason())

    def set_service(self, service: "EngineService") -> None:
        self._description = json.dumps(asdict(service.description)).encode()
        self._metrics.watch(service)
        self._service = service

    def runner(self, drain_seconds: float) -> web.AppRunner:
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/healthz", self._health)
        app.router.add_get(ENGINE_READY_PATH, self._ready)
        app.router.add_get("/metrics", self._scrape)
        app.router.add_get(engine_api.DESCRIPTION_PATH, self._describe)
        app.router.add_get(engine_api.STATUS_PATH, self._status)
        app.router.add_post(engine_api.CALL_PATH, self._call)
        options: dict[str, Any] = {"shutdown_timeout": drain_seconds, "read_bufsize": _READ_BUFFER_BYTES}
        return web.AppRunner(app, access_log=None, handler_cancellation=True, **options)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path not in _OPEN_PATHS and not hmac.compare_digest(given, f"Bearer {self._token}".encode()):
            return web.json_response({"error": "An engine answers only Slipway's predictors."}, status=401)
        try:
            return await handler(request)
        except SlipwayError as error:
            return web.json_response(body := _error_body(error), status=body["status"])

    def _unready_reason(self) -> str | None:
        return self._service.engine.failure_reason() if self._service else "The engine is still loading."

    def _require_ready(self) -> "EngineService":
        if reason := self._unready_reason():
            raise EngineDownError(reason)
        assert self._service
        return self._service

    async def _health(self, request: web.Request) -> web.Response:
        return await self._ready(request) if self._service else web.json_response({"status": "loading"})

    async def _ready(self, request: web.Request) -> web.Response:
        self._require_ready()
        return web.json_response({"status": "ready"})

    async def _scrape(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics.registry), content_type="text/plain")

    async def _describe(self, request: web.Request) -> web.Response:
        self._require_ready()
        return web.Response(body=self._description, content_type="application/json")

    async def _status(self, request: web.Request) -> web.Response:
        service = self._require_ready()
        service.adapters.mention(request.query.get("adapter", ""))
        status = EngineStatus(self._replica, service.queue.limit_for(request.query.get("caller", "")))
        return web.json_response(asdict(status))

    async def _call(self, request: web.Request) -> web.StreamResponse:
        service = self._require_ready()
        try:
            call = EngineCall.model_validate_json(line := await request.content.readline())
        except (ValidationError, ValueError, HttpProcessingError):
            raise RefusedError("The engine cannot read the call. Its predictor may be of another release.") from None
        if call.adapter and (size := (request.content_length or 0) - len(line)) > 0:
            await service.adapters.load(call.adapter, size, request.content.read)
        if call.adapter and call.adapter not in service.adapters:
            return web.json_response({"error": "The adapter is not loaded."}, status=engine_api.ADAPTER_MISSING)
        with service.adapters.in_use(call.adapter) if call.adapter else nullcontext():
            response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
            with suppress(ConnectionError):
                await response.prepare(request)
                await self._answer(service, call, response)
        return response

    async def _answer(self, service: "EngineService", call: EngineCall, response: web.StreamResponse) -> None:
        texts: asyncio.Queue[str | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def on_text(text: str | None) -> None:
            loop.call_soon_threadsafe(texts.put_nowait, text)

        work = asyncio.ensure_future(service.run(call, on_text))
        work.add_done_callback(lambda _: on_text(None))
        try:
            while (text := await texts.get()) is not None:
                await response.write(_line({"text": text}))
        finally:
            work.cancel()
        outcome = _error_body(error) if (error := work.exception()) else {"result": work.result()}
        self._metrics.calls.labels(outcome.get("status", 200)).inc()
        await response.write_eof(_line(outcome))


async def serve(
    config: EngineConfig,
    token: str,
    listener: socket.socket,
    model: Future[Path],
    reward: Future[Path] | None,
    adapter_folder: Path,
    downloader: ShardDownloader | None,
) -> None:
    """Serves until a signal arrives and accepted calls are answered. Raises if loading fails or vLLM dies."""
    raise_open_file_limit()
    server, stopping = EngineServer(token), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    async def run(cleanup: AsyncExitStack) -> None:
        started = time.perf_counter()
        # The import runs in a thread, so that the event loop can answer health checks meanwhile.
        module = await asyncio.to_thread(importlib.import_module, "serving.engine_server.service")
        folders = asyncio.wrap_future(model), asyncio.wrap_future(reward) if reward else None
        service = await module.load_service(config, *folders, adapter_folder, cleanup, downloader)
        server.set_service(service)
        log.info(
            "%s is ready on %s, after %.1f s.", config.name, service.engine.description, time.perf_counter() - started
        )
        # If its own vLLM dies the engine exits, so that its supervisor starts both again.
        while not (failure := config.serving.starts_vllm and service.engine.failure_reason()):
            with suppress(SlipwayError):
                await service.adapters.drop_abandoned()
            await asyncio.sleep(1)
        raise EngineDownError(failure)

    async with AsyncExitStack() as cleanup:
        await (runner := server.runner(config.serving.max_drain_seconds)).setup()
        await web.SockSite(runner, listener, backlog=1024).start()
        running = asyncio.create_task(run(cleanup))
        await asyncio.wait([running, asyncio.create_task(stopping.wait())], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()
        running.cancel()
        await asyncio.wait([running])
        await runner.cleanup()


def _line(document: dict[str, Any]) -> bytes:
    return json.dumps(document).encode() + b"\n"


def _error_body(error: BaseException) -> dict[str, Any]:
    if isinstance(error, SlipwayError):
        status = 400 if isinstance(error, RefusedError) else 503 if isinstance(error, EngineDownError) else 500
        return {"error": str(error), "status": status}
    # The exception's message is left out, since it might quote a chat message.
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return {"error": f"The engine failed with {type(error).__name__}. Its log says where.", "status": 500}
