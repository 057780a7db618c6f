"""A local stack's stable address: a reverse proxy, and the file that names its upstream."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from stack_state.site import Site
from storage.folder_store import FolderStore
from submission.errors import SlipwayError
from submission.settings.serving import REVISION_HEADER
from targets import processes
from targets.http_client import local_status, send
from targets.local import supervised

PROXY_MODULE = "targets.local.proxy"
_START_TIMEOUT_SECONDS = 60


def set_upstream(site: Site, upstream: str) -> int:
    """Sends new requests to the server of `upstream`, and returns the route's port, which is kept where possible."""
    files, tag = FolderStore(site.folder), site.folder / "route"
    files.put(upstream_file(site).name, origin(upstream))
    port = int(files.get("route.port") or 0)
    if not processes.tagged(tag):
        with processes.listen(port) as listener:
            port = listener.getsockname()[1]
            files.put("route.port", str(port).encode())
            arguments = [str(listener.fileno()), str(upstream_file(site))]
            supervised.start(tag, [sys.executable, "-m", PROXY_MODULE, *arguments], {}, listener)
    wait_until_answering(tag, port)
    return port


def wait_until_answering(tag: Path, port: int) -> None:
    """Waits for a proxy or a router, and then lets its supervisor restart it."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while local_status(port, "/healthz", timeout=10) != 200:
        if time.monotonic() > deadline or not processes.tagged(tag):
            raise SlipwayError(f"The route on port {port} does not answer. {processes.log_tail(tag, 1000)}")
        time.sleep(0.05)
    supervised.enable_restarts(tag)


def upstream_file(site: Site) -> Path:
    return site.folder / "route.upstream"


def was_published(folder: Path) -> bool:
    """Returns whether the stack in this folder has ever had an address, which only a checked version gets."""
    return (folder / "route.port").exists()


def current_revision(site: Site) -> str | None:
    """Returns the revision that a submission's route leads to, or None if it has no route."""
    revisions = sorted(site.folder.glob("endpoints/*"))
    if not (upstream := FolderStore(site.folder).get(upstream_file(site).name)) or not revisions:
        return None
    if len(revisions) > 1:  # an update is running, or has failed
        with suppress(OSError):
            return send(f"{upstream.decode()}/healthz", 2).headers.get(REVISION_HEADER, revisions[0].name)
    return revisions[0].name


def points_at(site: Site, upstream: bytes) -> bool:
    running = bool(processes.tagged(site.folder / "route"))
    return running and FolderStore(site.folder).get(upstream_file(site).name) == upstream


def stop(site: Site) -> None:
    processes.stop(site.folder / "route")
    FolderStore(site.folder).delete([upstream_file(site).name])


def origin(url: str) -> bytes:
    return f"http://{urlsplit(url).netloc}".encode()
