"""Clearing what a killed update leaves in the backend, once its processes are provably dead."""

import socket
from datetime import datetime

import psutil

from components.prose import LockHolder, StackBusyError, lock_holders
from targets import processes
from targets.engine_watch import end_strays, providers_are_gone
from targets.hosts import host_of
from targets.site import Site

_PROVIDER_PATIENCE = 10
_CLOCK_SLACK = 2


def holders_are_dead(lock_message: str) -> bool:
    holders = lock_holders(lock_message)
    return bool(holders) and all(map(is_dead, holders))


def is_dead(holder: LockHolder) -> bool:
    """Nothing can be proved of a process on another machine."""
    return holder.host == socket.gethostname() and not _still_runs(holder.pid, holder.since)


def _still_runs(pid: int, locked_at: str) -> bool:
    """A process that is younger than the lock has only inherited the number."""
    try:
        process = psutil.Process(pid)
        is_older = process.create_time() <= datetime.fromisoformat(locked_at).timestamp() + _CLOCK_SLACK
        return is_older and processes.is_alive(process)
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, ValueError):
        return True


def end_leftover_work(site: Site) -> None:
    """Returns only when no provider or build of an earlier update can still write."""
    if not providers_are_gone(site, _PROVIDER_PATIENCE):
        raise StackBusyError(
            f"Another update of {site.submission_id} is still running: its provider (`python -m pulumi.dynamic`) "
            "is alive. Try again when it has ended."
        )
    end_strays(site.local_home)
    host_of(site).end_builds(site)
