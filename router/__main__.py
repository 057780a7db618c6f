"""The router's command line."""

import argparse
import asyncio
import gc
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvloop

from http_support import reverse_proxy
from http_support.request_limits import raise_open_file_limit
from router.app import Router

# After SIGTERM, a keep-alive connection can still send a request for this long. Its response closes the connection.
_LAME_DUCK_SECONDS = 1
_ALLOCATIONS_PER_COLLECTION = 20_000
# While S3 hangs, an arena has up to eight threads waiting for it, and its votes still need one for the disk.
_THREADS = 16


async def _serve(table: Path, listener: socket.socket, drain_seconds: float) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    router, stop = Router(table), reverse_proxy.stop_on_signals()
    async with asyncio.TaskGroup() as tasks:
        background = tasks.create_task(router.run())
        await reverse_proxy.serve(router.handle, router.limiter, listener, stop, drain_seconds, _LAME_DUCK_SECONDS)
        await router.flush()
        background.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m router", description="Routes one channel's requests.")
    parser.add_argument("table", type=Path, help="the routing table, which is read again whenever it changes")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--fd", type=int, help="an inherited listening socket, in place of --host and --port")
    parser.add_argument("--drain-seconds", type=float, default=60, help="how long requests may go on after SIGTERM")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    raise_open_file_limit()
    # Collections would otherwise take a tenth of the time, mostly to walk over modules and open connections.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    address = options.host, options.port
    listener = socket.create_server(address) if options.fd is None else socket.socket(fileno=options.fd)
    uvloop.run(_serve(options.table, listener, options.drain_seconds))


if __name__ == "__main__":
    main()
