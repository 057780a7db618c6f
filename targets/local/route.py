"""A local stack's stable address: a reverse proxy, and the file that names its upstream."""

import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

from stack_state.site import Site
from storage.folder_store import FolderStore
from submission.errors import SlipwayError
from targets import processes
from targets.http_client import local_status
from targets.local import supervised

_START_TIMEOUT_SECONDS = 60


def set_upstream(site: Site, upstream: str) -> int:
    """Sends new requests to the server of `upstream`, and returns the route's port, which is kept where possible."""
    tag, port = site.folder / "route", _ensure_proxy(site, origin(upstream), may_change_port=True)
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while local_status(port, "/healthz", timeout=10) != 200:
        if time.monotonic() > deadline or not processes.tagged(tag):
            raise SlipwayError(f"The route on port {port} does not answer. {processes.log_tail(tag, 1000)}")
        time.sleep(0.05)
    supervised.enable_restarts(tag)
    return port


def set_channel_table(site: Site, table: bytes) -> int:
    """Routes a channel by `table`, and returns its port, which never changes. The caller probes the members."""
    port = _ensure_proxy(site, table, may_change_port=False)
    supervised.enable_restarts(site.folder / "route")
    return port


def upstream_file(site: Site) -> Path:
    return site.folder / "route.upstream"


def _ensure_proxy(site: Site, upstream: bytes, may_change_port: bool) -> int:
    files, tag = FolderStore(site.folder), site.folder / "route"
    files.put(upstream_file(site).name, upstream)
    port = int(files.get("route.port") or 0)
    if not processes.tagged(tag):
        with processes.listen(port) as listener:
            if port and not may_change_port and listener.getsockname()[1] != port:
                raise SlipwayError(f"The channel's port, {port}, is taken by another program. End that, and try again.")
            port = listener.getsockname()[1]
            files.put("route.port", str(port).encode())
            arguments = [str(listener.fileno()), str(upstream_file(site))]
            supervised.start(tag, [sys.executable, "-m", "targets.local.proxy", *arguments], {}, listener)
    return port


def was_published(folder: Path) -> bool:
    """Returns whether the stack in this folder has ever had an address, which only a checked version gets."""
    return (folder / "route.port").exists()


def points_at(site: Site, upstream: bytes) -> bool:
    running = bool(processes.tagged(site.folder / "route"))
    return running and FolderStore(site.folder).get(upstream_file(site).name) == upstream


def stop(site: Site) -> None:
    processes.stop(site.folder / "route")


def origin(url: str) -> bytes:
    return f"http://{urlsplit(url).netloc}".encode()
