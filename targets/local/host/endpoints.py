"""Inspects the endpoints that run on this machine. It implements `targets.host.Endpoints`."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from urllib.parse import urlsplit

from stack_state.site import Site
from storage.folder_store import FolderStore
from targets import processes
from targets.channels import Published, RouteMember
from targets.http_client import local_status
from targets.leases import engines
from targets.local import route
from targets.local.engine import LocalEngine
from targets.local.router import STATE_FILE


def connect(site: Site, url: str) -> AbstractContextManager[str]:
    return nullcontext(url)


def probe(site: Site, url: str, revision: str) -> str | None:
    address = urlsplit(url)
    status = local_status(address.port or 0, address.path.removesuffix(":predict"), timeout=5)
    return None if status == 200 else f"it answers {status}" if status else "it cannot be reached"


def replicas(site: Site, revision: str) -> tuple[int, int] | None:
    """Returns None, since a local endpoint has no counts of ready and wanted replicas."""
    return None


def submission_ids(site: Site) -> list[str]:
    return sorted({path.parents[1].stem for path in site.local_home.stacks.glob("*/endpoints/*")})


def published(site: Site) -> dict[str, Published]:
    found = {}
    for folder in site.local_home.stacks.glob("*"):
        name, _, owner_id = folder.name.rpartition(".")
        if revision := route.current_revision(site.with_stack(name, owner_id)):
            found[name] = Published(member=RouteMember(share=0, backend=owner_id), revision=revision)
    return found


def last_requests(site: Site, revision: str) -> list[float | None]:
    from targets.usage import last_request_time

    origin = FolderStore(site.folder).get(route.upstream_file(site).name)
    # If the process has ended, its port may belong to another program by now.
    is_running = bool(processes.tagged(site.folder / "endpoints" / revision))
    return [last_request_time(origin.decode())] if origin and is_running else []


def logs(site: Site, follow: bool) -> Iterator[str]:
    offsets: dict[tuple[str, int], int] = {}
    while True:
        labels = dict.fromkeys(site.folder.glob("builds/*.log"), "build")
        labels |= {
            processes.log_path(LocalEngine(site, name).server.tag): f"engine {name}" for name in engines.held_by(site)
        }
        labels |= {path: f"predictor {path.parent.name}" for path in site.folder.glob("endpoints/*/predictor.log")}
        labels |= dict.fromkeys(site.folder.glob("route*.log"), "router") if (site.folder / STATE_FILE).exists() else {}
        for path, label in labels.items():
            try:
                with path.open("rb") as log:
                    key = (str(path), path.stat().st_ino)
                    log.seek(offsets.get(key, 0))
                    lines = [line for line in log if line.endswith(b"\n") or not follow]
            except FileNotFoundError:
                continue
            offsets[key] = offsets.get(key, 0) + sum(map(len, lines))
            yield from (f"[{label}] {line.decode(errors='replace').rstrip()}" for line in lines)
        if not follow or not site.folder.exists():
            return
        time.sleep(0.2)
