"""A quick stand-in for a channel's member, as a process. A request to /set changes its behaviour."""

import asyncio
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import uvloop
from aiohttp import web

_REPLY = b'{"predictions": ["There is soup on the stove, and the bread is still warm."]}'


class Member:
    """Keeps its port while its process is killed and started again, as a supervisor or a Service does."""

    def __init__(self, *prefix, ports=1):
        self.prefix, self.ports = prefix, [0] * ports
        self.start()
        self.origins = [f"http://127.0.0.1:{port}" for port in self.ports]
        self.origin = self.origins[0]

    def start(self):
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", port))) for port in self.ports]
            self.ports, descriptors = [each.getsockname()[1] for each in sockets], [each.fileno() for each in sockets]
            command = [*self.prefix, sys.executable, "-I", Path(__file__), *map(str, descriptors)]
            self.process = subprocess.Popen(command, pass_fds=descriptors, stdout=subprocess.PIPE)
        with self.process.stdout:
            self.process.stdout.readline()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


async def _serve(listeners):
    settings, released = {"status": 200, "ready": 200, "seconds": 0, "every": 1, "count": 0}, asyncio.Event()

    async def handle(request):
        body = await request.read()
        if request.path == "/set":
            settings.update({key: float(value) for key, value in request.query.items()})
            (released.set if "release" in request.query else released.clear)()
            return web.json_response(settings)
        if request.method == "GET":
            return web.Response(status=int(settings["ready"]))
        settings["count"] += 1
        if request.path == "/echo":
            echo = {"headers": dict(request.headers), "body": body.decode(), "target": request.raw_path}
            return web.json_response(echo, headers={"Set-Cookie": "user=first"})
        if request.path in ("/stream", "/flood", "/late-error"):
            return await stream(request)
        if settings["seconds"]:
            await asyncio.sleep(settings["seconds"])
        status = 200 if settings["count"] % settings["every"] else int(settings["status"])
        called = {"Called": request.headers.get("X-Slipway-Channel", "")}
        return web.Response(body=_REPLY, status=status, content_type="application/json", headers=called)

    async def stream(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await asyncio.sleep(settings["seconds"])
        await response.write(b"data: first\n\n")
        with suppress(ConnectionError):
            while request.path == "/flood":
                await response.write(b"x" * 2**16)
            if request.path == "/stream":
                await released.wait()
            await response.write(b'data: {"error":{}}\n\n' if request.path == "/late-error" else b"data: last\n\n")
        return response

    server = web.Server(handle, access_log=None, handler_cancellation=True)
    for listener in listeners:
        await asyncio.get_running_loop().create_server(server, sock=listener, backlog=1024)
    print("ready", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve([socket.socket(fileno=int(each)) for each in sys.argv[1:]]))
