"""The process behind a local route: `python -m targets.local.proxy FD UPSTREAM_FILE`.

The upstream is chosen for each request, not each connection, so clients that keep a connection open move too.
"""

import socket
import sys
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

_PER_HOP = {"connection", "keep-alive", "transfer-encoding", "upgrade", "te", "trailer", "host", "expect"}
_SESSION = web.AppKey("session", aiohttp.ClientSession)
_UPSTREAM = web.AppKey("upstream", Path)


def _passed_on(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _PER_HOP]


async def _forward(request: web.Request) -> web.StreamResponse:
    url = URL(request.app[_UPSTREAM].read_text() + request.rel_url.raw_path_qs, encoded=True)
    body = request.content if request.body_exists else None
    try:
        reply = await request.app[_SESSION].request(
            request.method, url, headers=_passed_on(request.headers), data=body, allow_redirects=False
        )
    except aiohttp.ClientError:
        return web.json_response({"error": "The predictor does not answer. `slipway logs` may say why."}, status=502)
    async with reply:
        response = web.StreamResponse(status=reply.status, headers=_passed_on(reply.headers))
        await response.prepare(request)
        async for chunk in reply.content.iter_any():
            await response.write(chunk)
        return response


async def _session(app: web.Application) -> AsyncIterator[None]:
    # A new connection each time: one that an idle predictor has just closed would lose a request.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(), auto_decompress=False
    ) as app[_SESSION]:
        yield


def main() -> None:
    app = web.Application(handler_args={"auto_decompress": False})
    app[_UPSTREAM] = Path(sys.argv[2])
    app.cleanup_ctx.append(_session)
    app.router.add_route("*", "/{path:.*}", _forward)
    listener = socket.socket(fileno=int(sys.argv[1]))
    web.run_app(app, sock=listener, access_log=None, print=None, handler_cancellation=True, shutdown_timeout=5)


if __name__ == "__main__":
    main()
