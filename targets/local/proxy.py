"""The reverse proxy behind a submission's local route: `python -m targets.local.proxy FD UPSTREAM_FILE`.

The file holds an origin. It is read for each request, not each connection, so clients that keep a connection open move
too. Bodies and replies are passed on as they come.
"""

import asyncio
import os
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

from http_support import reverse_proxy
from http_support.request_limits import IncomingRequest, RequestLimiter, raise_open_file_limit
from http_support.reverse_proxy import error_response, forwarded_headers

# About this much of a request's body is buffered here while the predictor is not reading it.
_BODY_BYTES = 2**17
_DRAIN_SECONDS = 5


async def _chunks(request: web.BaseRequest, incoming: IncomingRequest) -> AsyncIterator[bytes]:
    async for chunk in request.content.iter_any():
        yield chunk
    incoming.close()


class Proxy:
    def __init__(self, upstream: Path, session: aiohttp.ClientSession) -> None:
        self._upstream, self._session, self.limiter = upstream, session, RequestLimiter()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            reply = await self._send_upstream(request)
        except (aiohttp.ClientError, FileNotFoundError):
            return error_response(request, 502, "The predictor does not answer. `slipway logs` may say why.")
        async with reply:
            response = web.StreamResponse(status=reply.status, headers=forwarded_headers(reply.headers, {}))
            if not request.content.is_eof():
                response.force_close()
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
            return response

    async def _send_upstream(self, request: web.BaseRequest) -> aiohttp.ClientResponse:
        url = URL(self._upstream.read_text() + request.rel_url.raw_path_qs, encoded=True)
        headers = forwarded_headers(request.headers, {})
        reverse_proxy.accept_body(request)
        async with self.limiter.track_body() as incoming:
            if request.content.is_eof():
                incoming.close()
            incoming.add(_BODY_BYTES)
            body = _chunks(request, incoming) if request.body_exists else None
            return await self._session.request(request.method, url, headers=headers, data=body, allow_redirects=False)


async def serve(listener: socket.socket, upstream: Path, stop: asyncio.Event) -> None:
    # A new connection each time: one that an idle predictor has just closed would lose a request.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(), auto_decompress=False
    ) as session:
        proxy = Proxy(upstream, session)
        await reverse_proxy.serve(proxy.handle, proxy.limiter, listener, stop, _DRAIN_SECONDS)


async def _main(descriptor: str, upstream: Path) -> None:
    # The supervisor of an earlier release's channel starts this module too, with a routing table in the file.
    if upstream.read_text().startswith("{"):
        os.execv(sys.executable, [sys.executable, "-m", "router", str(upstream), "--fd", descriptor])
    await serve(socket.socket(fileno=int(descriptor)), upstream, reverse_proxy.stop_on_signals())


if __name__ == "__main__":
    raise_open_file_limit()
    asyncio.run(_main(sys.argv[1], Path(sys.argv[2])))
