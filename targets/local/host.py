"""This machine as a host."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from storage.folder import FolderStore
from submission.errors import SlipwayError
from submission.plan import Plan
from submission.platform import Platform
from submission.spec import Role
from targets import ownership, processes
from targets.backend import PASSPHRASE, PASSPHRASE_FILE
from targets.channels import Board, Table, must_be_free
from targets.home import Home
from targets.host import Diagnosis, Leftover, outcome
from targets.local import channel, route
from targets.local.build import builds_of
from targets.local.probe import status_of
from targets.local.s3_server import S3Server
from targets.site import Site

if TYPE_CHECKING:
    from targets.usage import Usage

_LEAST_DISK = 2 * 2**30


class LocalHost:
    # Until its provider has started, whose lock then shows that it lives.
    silence: float = 60

    def default_backend(self, home: Home) -> str:
        return home.backend

    def log_in(self, platform: Platform, home: Home, backend: str) -> dict[str, str]:
        environment = {"PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true"}
        if backend == home.backend:
            home.make(home.state)
            environment["PULUMI_DIY_BACKEND_DISABLE_CHECKPOINT_BACKUPS"] = "true"
        if PASSPHRASE not in os.environ and PASSPHRASE_FILE not in os.environ:
            environment[PASSPHRASE_FILE] = str(home.secret("passphrase"))
        return environment

    def locate(self, platform: Platform, submission_id: str, backend: str) -> Site:
        return Site.of(platform, submission_id, backend)

    def is_occupied(self, site: Site) -> bool:
        return site.folder.exists()

    def must_allow_update(self, site: Site, plan: Plan, previous: Plan | None, active: bool, dry_run: bool) -> None:
        """Preflight has judged this machine."""

    def must_allow_removal(self, site: Site) -> None:
        must_be_free(site, self.tables(site), "destroyed")

    def cost(self, site: Site, plan: Plan, previous: Plan | None) -> str | None:
        return None

    def prepare(self, site: Site, role: Role) -> None:
        site.local_home.make(site.folder)  # while it exists, the S3 server stays up
        site.store(site.bucket(role)).ensure_bucket()

    def end_builds(self, site: Site) -> None:
        processes.stop(builds_of(site), grace=0)

    def sweep_artifact(self, site: Site, digest: str) -> None:
        processes.stop(builds_of(site) / digest, grace=0)
        FolderStore(site.folder / "cache" / digest).clear()

    def sweep(self, site: Site) -> None:
        site.local_home.make(site.folder)
        processes.stop(site.folder, grace=2)

    def release(self, site: Site) -> None:
        FolderStore(site.folder).clear()
        self.rest(site)
        site.journal().expire()

    def rest(self, site: Site) -> None:
        if site.local_home.s3.exists():
            S3Server(site.local_home).stop_if_unused()

    def reach(self, site: Site, url: str) -> AbstractContextManager[str]:
        return nullcontext(url)

    def probe(self, site: Site, url: str, revision: str) -> str | None:
        address = urlsplit(url)
        status = status_of(address.port or 0, address.path.removesuffix(":predict"), timeout=5)
        return None if status == 200 else f"it answers {status}" if status else "it cannot be reached"

    def replicas(self, site: Site, revision: str) -> tuple[int, int] | None:
        return None

    def board(self, site: Site) -> Board:
        return channel.LocalBoard(site)

    def channel_url(self, site: Site, table: Table) -> str | None:
        return None

    def tables(self, site: Site) -> list[Table]:
        return channel.tables(site.local_home)

    def occupants(self, site: Site) -> list[str]:
        return sorted({_in(path.parents[1], "").submission_id for path in site.local_home.stacks.glob("*/endpoints/*")})

    def usage(self, site: Site, revision: str) -> "dict[str, Usage]":
        from targets.usage import scrape

        origin = FolderStore(site.folder).get(route.upstream_file(site).name)
        # Without its process, the port may be another's by now.
        is_running = bool(processes.tagged(site.folder / "endpoints" / revision))
        return {revision: scrape(origin.decode())} if origin and is_running else {}

    def logs(self, site: Site, follow: bool) -> Iterator[str]:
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

    def leftovers(self, platform: Platform) -> list[Leftover]:
        site, home = Site.shared(platform), Home.default()
        is_empty = site.has_own_s3_server and not (home.s3 / "data").exists()
        found = [] if is_empty else ownership.leftovers(site)
        found += [_in(folder, str(folder), route.was_made(folder)) for folder in home.stacks.glob("*")]
        for process, tag in processes.tagged(home.stacks).items():
            found.append(
                _in(home.stacks / tag.relative_to(home.stacks).parts[0], f"process {process.pid} ({tag.name})")
            )
        return found

    def diagnose(self, platform: Platform) -> list[Diagnosis]:
        site = Site.shared(platform)
        checks = {"s3": lambda: _buckets(site), "disk": lambda: _disk(site.local_home), "native kernels": _kernels}
        try:
            return [outcome(name, check) for name, check in checks.items()]
        finally:
            self.rest(site)

    def rehearse(self, platform: Platform, backend: str, tell: Callable[[str], None]) -> list[Diagnosis]:
        """What runs here has the rights and the network that `diagnose` had."""
        return []


def _in(folder: Path, description: str, is_address: bool = False) -> Leftover:
    identifier, _, backend = folder.name.rpartition(".")
    return Leftover(identifier, backend, description, is_address)


def _buckets(site: Site) -> str:
    if missing := site.missing_buckets():
        return f"{' and '.join(missing)} will be made on first use"
    return f"{' and '.join(site.buckets)} can be read"


def _disk(home: Home) -> str:
    free = shutil.disk_usage(home.make(home.root)).free
    if free < _LEAST_DISK:
        raise SlipwayError(f"Only {free / 2**30:.1f} GiB are free in {home.root}. Make room, or move SLIPWAY_HOME.")
    return f"{free / 2**30:.0f} GiB free in {home.root}"


def _kernels() -> str:
    missing = [package for package in ("quantize", "serving") if find_spec(f"{package}._kernels") is None]
    if missing:
        return f"not built for {' and '.join(missing)}, which only costs speed; reinstall with a C compiler on PATH"
    return "built"
