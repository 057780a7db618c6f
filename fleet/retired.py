"""Calls of format 1's release that nothing here makes any more. `submission.moved` serves them at their old paths."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleet import gc, teardown, update
from fleet.core import Fleet
from fleet.workspace import Listener
from storage.journal import Status
from submission.platform import Platform
from targets import engine_watch
from targets.hosts import host_of
from targets.site import Site


@dataclass(frozen=True)
class Operations:
    fleet: Fleet
    keep_failed: bool = False
    update_source: bool = False

    def up(self, identifier: str, file: Path, listener: Listener) -> dict[str, Any]:
        options = {"keep_failed": self.keep_failed, "update_source": self.update_source}
        return update.update(self.fleet, identifier, file, listener, **options).outputs

    def set_active(self, identifier: str, active: bool, listener: Listener) -> dict[str, Any]:
        return update.set_active(self.fleet, identifier, active, listener, keep_failed=self.keep_failed).outputs

    def destroy(self, identifier: str, if_exists: bool, listener: Listener) -> dict[str, Any]:
        status = teardown.destroy(self.fleet, identifier, listener, if_exists=if_exists).status
        return {"submission_id": identifier, "status": status}


def collect(fleet: Fleet, remove: bool) -> dict[str, list[str]]:
    orphans = gc.collect(fleet, remove)
    return {orphan.submission_id: orphan.items for orphan in orphans if orphan.submission_id and not orphan.doubt}


def all_statuses(fleet: Fleet) -> list[Status]:
    return [entry.status for entry in fleet.entries()]


def status_of(fleet: Fleet, identifier: str, resources: int) -> Status | None:
    entry = fleet.entry(identifier)
    return entry.status if entry else None


def locate(platform: Platform, submission_id: str, backend: str) -> Site:
    return host_of(platform).locate(platform, submission_id, backend)


def reach(site: Site, url: str) -> AbstractContextManager[str]:
    return host_of(site).reach(site, url)


def live_logs(site: Site, follow: bool) -> Iterator[str]:
    return host_of(site).logs(site, follow)


def note_plugins(site: Site) -> None:
    engine_watch.watch()


def end_noted_plugins(site: Site) -> None:
    engine_watch.end_strays(site.local_home)
