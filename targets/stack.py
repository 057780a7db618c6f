"""What is done to a stack as a whole, on whichever target it lives."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

from storage.folder import FolderStore
from submission.platform import Platform
from submission.spec import Role
from targets import ownership
from targets.local import processes
from targets.local.engine_watch import builds_of
from targets.local.s3_server import S3Server
from targets.site import Site


def locate(platform: Platform, submission_id: str, backend: str) -> Site:
    """As `Site.of`, and it asks a cluster who it is."""
    if platform.target == "local":
        return Site.of(platform, submission_id, backend)
    from targets.kubernetes.access import cluster_identity

    return Site.of(platform, submission_id, backend, cluster_identity(platform))


def claim_prefix(site: Site, role: Role) -> None:
    if site.target == "local":
        from storage.s3 import S3Store

        site.local_home.make(site.folder)  # while it exists, the S3 server stays up
        S3Store(f"s3://{site.bucket(role)}", site.access()).ensure_bucket()
    ownership.claim(site, role)


def remove_artifact(site: Site, role: Role, digest: str) -> None:
    if site.target == "local":
        processes.stop(builds_of(site) / digest, grace=0)
        FolderStore(site.folder / "cache" / digest).clear()
    ownership.clear_artifact(site, role, digest)


def remove_stack(site: Site) -> None:
    """Removes everything of the stack's but its journal: first what might still write, then what was written."""
    if site.target == "local":
        site.local_home.make(site.folder)
        processes.stop(site.folder, grace=2)
    else:
        from targets.kubernetes.access import sweep

        sweep(site)
    for role in ownership.ROLES:
        ownership.release(site, role)
    journal = site.journal()
    journal.tear_down(site.submission_id)
    if site.target == "local":
        FolderStore(site.folder).clear()
        S3Server(site.local_home).stop_if_unused()
        journal.expire()


def reach(site: Site, url: str) -> AbstractContextManager[str]:
    """An address for `url` that this process can call."""
    if site.target == "local":
        return nullcontext(url)
    from targets.kubernetes import access

    return access.reach(site, url)


def live_logs(site: Site, follow: bool) -> Iterator[str]:
    if site.target == "local":
        return _local_logs(site, follow)
    from targets.kubernetes import access

    return access.logs(site, follow)


def _local_logs(site: Site, follow: bool) -> Iterator[str]:
    offsets: dict[tuple[str, int], int] = {}
    while True:
        for path in [*site.folder.glob("builds/*.log"), *site.folder.glob("endpoints/*/predictor.log")]:
            label = "build" if path.parent.name == "builds" else f"predictor {path.parent.name}"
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
