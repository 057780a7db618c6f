"""The router's request handler, and its tasks in the background."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ConfigDict, ValidationError

from http_support.headers import SUBMISSION_HEADER, TABLE_HEADER, USER_HEADER
from http_support.request_limits import MAX_BUFFERED_BYTES, RequestAbortedError, RequestLimiter
from http_support.reverse_proxy import accept_body
from router.arena_service import ArenaService
from router.feedback import MAX_FEEDBACK_BYTES
from router.forwarding import Call, Forwarder
from router.health import HealthChecker
from router.metrics import Metrics
from router.reply_ids import id_prefix
from router.roster import Roster
from submission.routing import RouterTable

log = logging.getLogger(__name__)

_TABLE_POLL_SECONDS = 0.05
_MAX_HEAD_BYTES = 2**15
_MODELS_PATH = "/v1/models/"
_BATTLES_PATH, _FEEDBACK_PATH = "/v1/battles", "/v1/feedback"
_FLUSH_SECONDS = 5
# A request holds its body, for a retry, and about this much besides. Beyond the total, requests get 429.
_REQUEST_BYTES, _MAX_HELD_BYTES = 2**15, 2**28


class _RoutedFields(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    model: str | None = None
    user: str | None = None


_NO_FIELDS = _RoutedFields()


class Router:
    def __init__(self, table_file: Path) -> None:
        self._file, self._version = table_file, _version_of(table_file)
        self._roster = Roster(RouterTable.model_validate_json(table_file.read_bytes()), {})
        self.limiter = RequestLimiter(max(MAX_BUFFERED_BYTES, 2 * self._roster.table.max_body_bytes))
        self._forwarder, self._health = Forwarder(lambda: self._roster), HealthChecker(lambda: self._roster)
        self._metrics, self._held_bytes = Metrics(lambda: self._roster, lambda: self._forwarder.retries), 0
        self._arena: ArenaService | None = None
        self._has_arena = asyncio.Event()
        self._table_changed()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for work in (
                self._follow_table,
                self._run_arena,
                self._health.run,
                self._forwarder.connections.run,
                self._metrics.log_counts,
            ):
                tasks.create_task(work())

    async def flush(self) -> None:
        """Sends the arena's last events, before the router exits."""
        if self._arena:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._arena.flush(), _FLUSH_SECONDS)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path
        if request.method in ("GET", "HEAD") and path in ("/", "/healthz"):
            return web.json_response({"status": "alive"}, headers={TABLE_HEADER: self._roster.table.routing_hash})
        if request.method == "GET" and path == "/metrics":
            return web.Response(body=self._metrics.text(), headers={"Content-Type": CONTENT_TYPE_LATEST})
        if not path.startswith("/"):
            raise RequestAbortedError(400, "The request's path must begin with a slash.")
        # A predictor would break the connection off, and so be taken out.
        if len(request.raw_path) + sum(len(name) + len(value) for name, value in request.raw_headers) > _MAX_HEAD_BYTES:
            raise RequestAbortedError(431, f"The request's headers are larger than {_MAX_HEAD_BYTES:,} bytes.")
        limit = MAX_FEEDBACK_BYTES if path == _FEEDBACK_PATH else self._roster.table.max_body_bytes
        body = await self._read_body(request, limit)
        if self._held_bytes + (size := len(body) + _REQUEST_BYTES) > _MAX_HELD_BYTES:
            raise RequestAbortedError(429, "The router holds too many requests. Try again in 1 s.")
        self._held_bytes += size
        try:
            is_arena_route = path in (_BATTLES_PATH, _FEEDBACK_PATH)
            return await (self._route_to_arena if is_arena_route else self._route)(request, body)
        finally:
            self._held_bytes -= size

    async def _route(self, request: web.BaseRequest, body: bytes) -> web.StreamResponse:
        roster, fields, path = self._roster, _NO_FIELDS, request.path
        if body:
            with suppress(ValidationError):  # the member says what is wrong with it
                fields = _RoutedFields.model_validate_json(body)
        model = path.removeprefix(_MODELS_PATH).partition(":")[0] if path.startswith(_MODELS_PATH) else fields.model
        user = request.headers.get(USER_HEADER) or fields.user
        call = Call(request, body, roster.table.channel, None)
        arena = self._arena if roster.table.arena and request.method == "POST" and id_prefix(path) else None
        call.issue_id = arena.id_issuer(user) if arena else None
        if model and model.isascii() and (member := roster.named(model)):
            call.model = model
        elif not (member := roster.named(request.headers.get(SUBMISSION_HEADER))):
            call.draw = roster.draw(user)
            member = roster.choose(call.draw)
            if arena and (entrant := roster.entrant_for(call.draw)):
                with suppress(RequestAbortedError):  # an entrant may have no key, so a member refuses such a request
                    await arena.keys.require_key(request)
                    member = entrant
        return await self._forwarder.forward(call, member)

    async def _route_to_arena(self, request: web.BaseRequest, body: bytes) -> web.StreamResponse:
        if not (self._arena and self._roster.table.arena):
            raise RequestAbortedError(404, "This channel has no arena. Add `arena` to its file, and run `slipway up`.")
        if request.method != "POST":
            raise RequestAbortedError(405, f"{request.path} takes only POST.")
        return await (self._arena.battle if request.path == _BATTLES_PATH else self._arena.feedback)(request, body)

    async def _read_body(self, request: web.BaseRequest, limit: int) -> bytes:
        content = request.content
        _require_within(limit, request.content_length or 0)
        if content.is_eof():
            _require_within(limit, len(whole := content.read_nowait()))
            return whole
        accept_body(request)
        body = bytearray()
        try:
            async with self.limiter.track_body() as incoming:
                async for chunk in content.iter_any():
                    body += chunk
                    _require_within(limit, len(body))
                    incoming.add(len(chunk))
            return bytes(body)
        finally:
            body.clear()  # a traceback would keep it in memory while the rest of the request is drained

    async def _follow_table(self) -> None:
        while True:
            await asyncio.sleep(_TABLE_POLL_SECONDS)
            if (version := _version_of(self._file)) == self._version:
                continue
            self._version = version
            try:
                table = RouterTable.model_validate_json(self._file.read_bytes())
                if table != self._roster.table:
                    self._roster = Roster(table, self._roster.members)
                    self._table_changed()
            except (OSError, ValueError) as error:
                log.warning("The routing table cannot be read (%s), so the last one stays.", type(error).__name__)

    def _table_changed(self) -> None:
        table = self._roster.table
        shares = ", ".join(f"{name} {share:g}%" for name, (share, _) in table.members.items())
        if table.arena:
            self._arena = self._arena or ArenaService(table.arena, lambda: self._roster, self._forwarder.connections)
            self._arena.table = table.arena
            self._has_arena.set()
            shares += f"; other entrants: {len(table.arena.entrants)}"
        log.info("The table %s is in force: %s.", table.routing_hash, shares)

    async def _run_arena(self) -> None:
        await self._has_arena.wait()
        assert self._arena
        await self._arena.run()


def _version_of(file: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        stat = file.stat()
        return stat.st_ino, stat.st_mtime_ns, stat.st_size
    return None


def _require_within(limit: int, size: int) -> None:
    if size > limit:
        advice = "" if limit == MAX_FEEDBACK_BYTES else " Send less history."
        raise RequestAbortedError(413, f"The request is larger than {limit:,} bytes.{advice}")
