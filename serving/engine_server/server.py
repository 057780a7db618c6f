"""A shared engine's HTTP server. It answers health checks while a model loads, and while it has none."""

import asyncio
import hmac
import json
import logging
import traceback
import uuid
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest
from pydantic import ValidationError
from pydantic_core import to_json

from serving import engine_api
from serving.engine_api import EngineCall, EngineStatus
from serving.engine_server.metrics import EngineMetrics
from serving.engine_server.usage_meter import UsageMeter
from serving.errors import EngineDownError
from submission.assignment import COMPILED_PATH, STATE_PATH, EngineState
from submission.errors import RefusedError, SlipwayError
from submission.settings.engines import ENGINE_READY_PATH

if TYPE_CHECKING:
    from serving.engine_server.service import EngineService

log = logging.getLogger(__name__)

_OPEN_PATHS = ("/healthz", ENGINE_READY_PATH, "/metrics", STATE_PATH)
# aiohttp refuses a line of twice this, and a call's JSON is one line.
_READ_BUFFER_BYTES = 2**22


class EngineServer:
    def __init__(self, compiled: Path | None, meter: UsageMeter) -> None:
        """`compiled` is the folder of the archives of what vLLM has compiled."""
        self.service: EngineService | None = None
        self.meter = meter
        # Its `assignment` is None until the server has finished its first.
        self.state = EngineState()
        self._token, self._replica, self._description, self._compiled = "", "", b"", compiled
        self._metrics = EngineMetrics(lambda: self._is_idle or not self._unready_reason(), lambda: self.service)

    def open(self, service: "EngineService", token: str) -> None:
        self._description = json.dumps(asdict(service.description)).encode()
        self.service, self._token, self._replica = service, token, uuid.uuid4().hex

    async def close(self) -> None:
        """Stops taking calls, and waits for those that it has taken."""
        service, self.service, self._description = self.service, None, b""
        self.state = EngineState(assignment=self.state.assignment)
        while service and service.calls_in_flight:
            await asyncio.sleep(0.05)

    def runner(self, drain_seconds: float) -> web.AppRunner:
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/healthz", self._health)
        app.router.add_get(ENGINE_READY_PATH, self._ready)
        app.router.add_get("/metrics", self._scrape)
        app.router.add_get(STATE_PATH, self._report_state)
        app.router.add_get(COMPILED_PATH, self._send_compiled)
        app.router.add_get(engine_api.DESCRIPTION_PATH, self._describe)
        app.router.add_get(engine_api.STATUS_PATH, self._status)
        app.router.add_post(engine_api.CALL_PATH, self._call)
        options: dict[str, Any] = {"shutdown_timeout": drain_seconds, "read_bufsize": _READ_BUFFER_BYTES}
        return web.AppRunner(app, access_log=None, handler_cancellation=True, **options)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        try:
            if request.path not in _OPEN_PATHS:
                self._require_ready()
                if not hmac.compare_digest(given, f"Bearer {self._token}".encode()):
                    return web.json_response({"error": "An engine answers only Slipway's predictors."}, status=401)
            return await handler(request)
        except SlipwayError as error:
            return web.json_response(body := _error_body(error), status=body["status"])

    @property
    def _is_idle(self) -> bool:
        """True for a spare, and for one that is loading the model which has taken it."""
        return bool(self.state.assignment and not self.service)

    def _unready_reason(self) -> str | None:
        return self.service.engine.failure_reason() if self.service else "The engine is still loading."

    def _require_ready(self) -> "EngineService":
        if reason := self._unready_reason():
            raise EngineDownError(reason)
        assert self.service
        return self.service

    async def _health(self, request: web.Request) -> web.Response:
        return await self._ready(request) if self.service else web.json_response({"status": "loading"})

    async def _ready(self, request: web.Request) -> web.Response:
        """A spare stays ready, so that its pod is in a Service at once. `?engine=` asks whether it serves that one."""
        if (name := request.query.get("engine")) and name != self.state.engine:
            raise EngineDownError(f"The engine {name} is still loading.")
        if not self._is_idle:
            self._require_ready()
        return web.json_response({"status": "ready"})

    async def _report_state(self, request: web.Request) -> web.Response:
        return web.json_response(text=self.state.model_dump_json())

    async def _send_compiled(self, request: web.Request) -> web.StreamResponse:
        if not (self._compiled and self.state.compiled):
            raise web.HTTPNotFound
        return web.FileResponse(self._compiled / self.state.compiled)

    async def _scrape(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics.registry), content_type="text/plain")

    async def _describe(self, request: web.Request) -> web.Response:
        return web.Response(body=self._description, content_type="application/json")

    async def _status(self, request: web.Request) -> web.Response:
        service = self._require_ready()
        service.adapters.mention(request.query.get("adapter", ""))
        self.meter.note_caller(caller := request.query.get("caller", ""))
        status = EngineStatus(self._replica, service.queue.limit_for(caller))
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
        if call.is_real and not error:
            self.meter.count(call.caller, call.starts_request, *_tokens(call.work, work.result()))
        await response.write_eof(_line(outcome))


def _tokens(work: engine_api.Work, result: Any) -> tuple[int, int]:
    """Returns the numbers of tokens that the model has read and written."""
    if isinstance(work, engine_api.GenerateCall):
        return len(work.prompt), sum(candidate.reply.tokens for candidate in result.candidates)
    return len(work.ids) if isinstance(work, engine_api.LogprobsCall) else 0, 0


def _line(document: dict[str, Any]) -> bytes:
    return to_json(document) + b"\n"


def _error_body(error: BaseException) -> dict[str, Any]:
    if isinstance(error, SlipwayError):
        status = 400 if isinstance(error, RefusedError) else 503 if isinstance(error, EngineDownError) else 500
        return {"error": str(error), "status": status}
    # The exception's message is left out, since it might quote a chat message.
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return {"error": f"The engine failed with {type(error).__name__}. Its log says where.", "status": 500}
