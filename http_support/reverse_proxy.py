"""The HTTP server that a local route's proxy and a channel's router share."""

import asyncio
import signal
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import cast

from aiohttp import web

from http_support.request_limits import HeaderTimeoutProtocol, RequestAbortedError, RequestLimiter
from http_support.responses import error_body

READ_BYTES = 2**14

_HOP_BY_HOP = {"connection", "keep-alive", "transfer-encoding", "upgrade", "te", "trailer", "host", "expect"}
# This is longer than clients' pools keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 3630

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def forwarded_headers(headers: Mapping[str, str], overrides: Mapping[str, str]) -> list[tuple[str, str]]:
    dropped = _HOP_BY_HOP | {name.lower() for name in overrides}
    return [*((name, value) for name, value in headers.items() if name.lower() not in dropped), *overrides.items()]


def error_response(
    request: web.BaseRequest, status: int, text: str, headers: Mapping[str, str] | None = None
) -> web.Response:
    response = web.json_response(error_body(request.path, status, text), status=status, headers=headers)
    response.force_close()
    return response


def accept_body(request: web.BaseRequest) -> None:
    """Tells a client that waits for permission to send its body."""
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def serve(
    handler: Handler,
    limiter: RequestLimiter,
    listener: socket.socket,
    stop: asyncio.Event,
    drain_seconds: float,
    lame_duck_seconds: float = 0,
) -> None:
    """Serves until `stop` is set. Open connections may then send one more request within `lame_duck_seconds`."""

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(HeaderTimeoutProtocol, request.transport.get_protocol()) if request.transport else None
        if connection:
            connection.request_started()
        try:
            response = await handler(request)
        except RequestAbortedError as error:
            return error_response(request, error.status, str(error), error.headers)
        finally:
            # If the body is unfinished, aiohttp discards the rest for a while, and then closes the connection.
            if connection and request.content.is_eof():
                connection.request_finished()
        if stop.is_set():
            response.force_close()
        return response

    server = web.Server(
        handle,
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        read_bufsize=READ_BYTES,
        keepalive_timeout=_KEEP_ALIVE_SECONDS,
    )
    listening = await asyncio.get_running_loop().create_server(
        lambda: HeaderTimeoutProtocol(limiter, lambda _: server()), sock=listener, backlog=1024
    )
    await stop.wait()
    listening.close()
    await asyncio.sleep(lame_duck_seconds if server.connections else 0)
    server.pre_shutdown()
    await server.shutdown(drain_seconds)
