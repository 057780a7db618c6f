"""A stack's stable address on one machine: a small proxy, and the file that tells it where to go."""

import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

from stack_state.site import Site
from storage.folder_store import FolderStore
from submission.errors import SlipwayError
from targets import processes
from targets.local import supervised
from targets.local.probe import status_of

_START_SECONDS = 60


def point(site: Site, upstream: str) -> int:
    """Sends new requests to the server of `upstream`, and returns the route's port, which is kept where possible."""
    tag, port = site.folder / "route", _serve(site, _origin(upstream), may_move=True)
    deadline = time.monotonic() + _START_SECONDS
    while status_of(port, "/healthz", timeout=10) != 200:
        if time.monotonic() > deadline or not processes.tagged(tag):
            raise SlipwayError(f"The route on port {port} does not answer. {processes.log_tail(tag, 1000)}")
        time.sleep(0.05)
    supervised.keep(tag)
    return port


def share_out(site: Site, table: bytes) -> int:
    """The same for a channel, whose port is kept for good. The caller knows which members have to answer."""
    port = _serve(site, table, may_move=False)
    supervised.keep(site.folder / "route")
    return port


def upstream_file(site: Site) -> Path:
    return site.folder / "route.upstream"


def _serve(site: Site, upstream: bytes, may_move: bool) -> int:
    files, tag = FolderStore(site.folder), site.folder / "route"
    files.put(upstream_file(site).name, upstream)
    port = int(files.get("route.port") or 0)
    if not processes.tagged(tag):
        with processes.listen(port) as listener:
            if port and not may_move and listener.getsockname()[1] != port:
                raise SlipwayError(f"The channel's port, {port}, is taken by another program. End that, and try again.")
            port = listener.getsockname()[1]
            files.put("route.port", str(port).encode())
            arguments = [str(listener.fileno()), str(upstream_file(site))]
            supervised.start(tag, [sys.executable, "-m", "targets.local.proxy", *arguments], {}, listener)
    return port


def was_made(folder: Path) -> bool:
    """Whether the stack with this folder has ever had an address, which only a checked version gets."""
    return (folder / "route.port").exists()


def points_at(site: Site, upstream: str) -> bool:
    return follows(site, _origin(upstream))


def follows(site: Site, upstream: bytes) -> bool:
    running = bool(processes.tagged(site.folder / "route"))
    return running and FolderStore(site.folder).get(upstream_file(site).name) == upstream


def stop(site: Site) -> None:
    processes.stop(site.folder / "route")


def _origin(url: str) -> bytes:
    return f"http://{urlsplit(url).netloc}".encode()
