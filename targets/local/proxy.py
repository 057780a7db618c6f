"""The reverse proxy behind a local route: `python -m targets.local.proxy FD UPSTREAM_FILE`.

The upstream is chosen for each request, not each connection, so clients that keep a connection open move too. Bodies
and replies are passed on as they come. The file holds a predictor's origin or, for a channel, its members as JSON.
"""

import asyncio
import json
import random
import signal
import socket
import sys
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import aiohttp
from aiohttp import web
from yarl import URL

from http_support.headers import CHANNEL_HEADER, SUBMISSION_HEADER, TABLE_HEADER
from http_support.request_limits import (
    HeaderTimeoutProtocol,
    IncomingRequest,
    RequestAbortedError,
    RequestLimiter,
    raise_open_file_limit,
)
from submission.names import find_spelling

_HOP_BY_HOP = {"connection", "keep-alive", "transfer-encoding", "upgrade", "te", "trailer", "host", "expect"}
# About this much of a request's body is buffered here while the predictor is not reading it.
_BODY_BYTES = 2**17
_READ_BYTES = 2**14
# This is longer than clients' pools keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 3630
_SHUTDOWN_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class _Destination:
    # The file with the predictor's origin.
    upstream: Path
    request_headers: dict[str, str]
    response_headers: dict[str, str]


def _choose_destination(upstream: Path, wanted: str | None) -> _Destination:
    if not (text := upstream.read_text()).startswith("{"):
        return _Destination(upstream, {}, {})
    table = json.loads(text)
    members = table["members"]  # each member's share and upstream file; "mark" is the routing table's hash
    name = find_spelling(wanted or "", members)
    if name not in members:
        name = random.choices(list(members), [share for share, _ in members.values()])[0]
    response_headers = {SUBMISSION_HEADER: name, TABLE_HEADER: table["mark"]}
    return _Destination(Path(members[name][1]), {CHANNEL_HEADER: table["channel"]}, response_headers)


def _forwarded_headers(headers: Mapping[str, str], overrides: dict[str, str]) -> list[tuple[str, str]]:
    dropped = _HOP_BY_HOP | {name.lower() for name in overrides}
    return [*((name, value) for name, value in headers.items() if name.lower() not in dropped), *overrides.items()]


async def _chunks(request: web.BaseRequest, incoming: IncomingRequest) -> AsyncIterator[bytes]:
    async for chunk in request.content.iter_any():
        yield chunk
    incoming.close()


class Proxy:
    def __init__(self, upstream: Path, session: aiohttp.ClientSession) -> None:
        self._upstream, self._session, self.limiter = upstream, session, RequestLimiter()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(HeaderTimeoutProtocol, request.transport.get_protocol()) if request.transport else None
        if connection:
            connection.request_started()
        try:
            destination = _choose_destination(self._upstream, request.headers.get(SUBMISSION_HEADER))
            return await self._forward(request, destination)
        except RequestAbortedError as error:
            headers = error.headers | destination.response_headers
            return _with_close(web.json_response({"error": str(error)}, status=error.status, headers=headers))
        finally:
            # If the body is unfinished, aiohttp discards the rest for a while, and then closes the connection.
            if connection and request.content.is_eof():
                connection.request_finished()

    async def _forward(self, request: web.BaseRequest, destination: _Destination) -> web.StreamResponse:
        try:
            reply = await self._send_upstream(request, destination)
        except (aiohttp.ClientError, FileNotFoundError):
            text = "The predictor does not answer. `slipway logs` may say why."
            return _with_close(web.json_response({"error": text}, status=502, headers=destination.response_headers))
        async with reply:
            headers = _forwarded_headers(reply.headers, destination.response_headers)
            response = web.StreamResponse(status=reply.status, headers=headers)
            if not request.content.is_eof():
                response.force_close()
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
            return response

    async def _send_upstream(self, request: web.BaseRequest, destination: _Destination) -> aiohttp.ClientResponse:
        url = URL(destination.upstream.read_text() + request.rel_url.raw_path_qs, encoded=True)
        headers = _forwarded_headers(request.headers, destination.request_headers)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async with self.limiter.track_body() as incoming:
            if request.content.is_eof():
                incoming.close()
            incoming.add(_BODY_BYTES)
            body = _chunks(request, incoming) if request.body_exists else None
            return await self._session.request(request.method, url, headers=headers, data=body, allow_redirects=False)


def _with_close(response: web.Response) -> web.Response:
    response.force_close()
    return response


async def serve(listener: socket.socket, upstream: Path, stop: asyncio.Event) -> None:
    # A new connection each time: one that an idle predictor has just closed would lose a request.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(), auto_decompress=False
    ) as session:
        proxy = Proxy(upstream, session)
        server = web.Server(
            proxy.handle,
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,
            read_bufsize=_READ_BYTES,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
        )
        listening = await asyncio.get_running_loop().create_server(
            lambda: HeaderTimeoutProtocol(proxy.limiter, lambda _: server()), sock=listener, backlog=1024
        )
        await stop.wait()
        listening.close()
        server.pre_shutdown()
        await server.shutdown(_SHUTDOWN_TIMEOUT_SECONDS)


async def _main() -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await serve(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2]), stop)


if __name__ == "__main__":
    raise_open_file_limit()
    asyncio.run(_main())
