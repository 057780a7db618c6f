"""Watches the disks that Pulumi's operations use, and keeps a reserve of space in a folder backend."""

import os
from contextlib import suppress
from pathlib import Path

from fleet.automation.checkpoint_repair import OWN_FOLDER
from stack_state.backends import PROJECT, backend_folder
from stack_state.site import Site
from storage.folder_store import FolderStore
from submission.disk import (
    MIN_FREE_BYTES,
    disk_full_error,
    has_disk_full_error,
    is_full,
    preferred_temp_folder,
    require_free_space,
)
from submission.errors import BusyError, CheckFailedError, DiskFullError, RefusedError, SlipwayError
from targets.hosts import host_for

_RESERVE = f".pulumi/{OWN_FOLDER}/reserve"
_RESERVE_BYTES = 4 * MIN_FREE_BYTES
# Enough to read a stack, and too little for an update to start.
_WORKSPACE_BYTES = MIN_FREE_BYTES // 4


class DiskSpace:
    """Watches one stack's disks, and manages the reserve: a filler file that is deleted when the backend's disk fills.

    The freed space lets Pulumi finish its checkpoints, a failed update be undone, and `destroy` run.
    """

    def __init__(self, backend_url: str, site: Site, scratch: Path) -> None:
        folder, home = backend_folder(backend_url), site.local_home
        self._backend = folder if folder and folder.is_absolute() else None
        local = host_for(site).updates.local_folders(site)
        self._needed = [*filter(None, [self._backend]), *local, home.locks, scratch]
        self._watched = [*self._needed, *([home.s3] if site.uses_builtin_s3 else [])]
        self._seen_full: Path | None = None

    def require_for_update(self) -> None:
        """Refuses to start an update on a full disk, where it could only fail part-way."""
        require_free_space(*self._needed)

    def begin(self) -> None:
        """Creates the reserve, or releases it on a full disk. Call it before Pulumi changes the backend."""
        self._seen_full = None
        if self._backend is None:
            return
        if is_full(self._backend):
            self._release_reserve()
            require_free_space(self._backend)
        elif not is_full(self._backend, 2 * _RESERVE_BYTES):
            with suppress(SlipwayError):
                store = FolderStore(self._backend)
                if (reserve := store.entry(_RESERVE)) is None or reserve.size < _RESERVE_BYTES:
                    # A compressing file system would store zeros in no space.
                    store.put(_RESERVE, os.urandom(_RESERVE_BYTES))

    def watch(self) -> None:
        """Notes a full disk, and releases the reserve. Call it often: a failed writer may free its space at once."""
        full = list(filter(is_full, self._watched))
        self._seen_full = self._seen_full or next(iter(full), None)
        if self._backend in full:
            self._release_reserve()

    def explain(self, error: SlipwayError) -> SlipwayError:
        """Names the full disk as the cause of a failure. A process that cannot write its log cannot say so itself."""
        has_other_cause = isinstance(error, RefusedError | BusyError | CheckFailedError)
        if self._seen_full is None or has_other_cause:
            return error
        return error if has_disk_full_error(str(error)) else disk_full_error(self._seen_full, str(error))

    def remove_unused_reserve(self) -> None:
        if self._backend and not any(self._backend.glob(f".pulumi/stacks/{PROJECT}/*.json*")):
            self._release_reserve()

    def _release_reserve(self) -> None:
        if self._backend:
            with suppress(OSError):
                (self._backend / _RESERVE).unlink()


def with_disk_location(error: DiskFullError, backend_url: str) -> DiskFullError:
    """Adds the disk and the remedy to Pulumi's error, which names only one of its files."""
    pulumi_home = Path(os.environ.get("PULUMI_HOME") or Path.home() / ".pulumi")
    folders = filter(None, [backend_folder(backend_url), preferred_temp_folder(), pulumi_home])
    full = next(filter(is_full, folders), None)
    return disk_full_error(full, str(error)) if full and not has_disk_full_error(str(error)) else error


def is_full_store_error(error: SlipwayError) -> bool:
    """Returns whether space has run out somewhere other than on this machine, which can only be in S3."""
    return isinstance(error, DiskFullError) and not has_disk_full_error(str(error))


def make_room_for_workspace(backend_url: str) -> None:
    """Gives up a little of the reserve if the temporary folder is on the same full disk, so that Pulumi can start."""
    if (backend := backend_folder(backend_url)) and is_full(temp := preferred_temp_folder(), _WORKSPACE_BYTES // 2):
        with suppress(OSError):
            if (reserve := (backend / _RESERVE).stat()).st_dev == temp.stat().st_dev:
                os.truncate(backend / _RESERVE, max(0, reserve.st_size - _WORKSPACE_BYTES))
