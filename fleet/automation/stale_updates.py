"""Detects an update that was killed, and stops the work that it left running."""

import socket
from datetime import datetime

import psutil

from components.pulumi_errors import LockHolder, StackBusyError
from stack_state.site import Site
from targets import processes
from targets.engine_watchdog import kill_orphaned_plugins, providers_are_gone
from targets.hosts import host_for

_PROVIDER_WAIT_SECONDS = 10
_CLOCK_SLACK_SECONDS = 2


def is_stale_lock(error: StackBusyError) -> bool:
    return bool(error.holders) and all(map(is_dead, error.holders))


def is_dead(holder: LockHolder) -> bool:
    """Returns True if the process that took a lock has ended. One on another machine counts as alive."""
    if holder.host != socket.gethostname():
        return False
    try:
        process = psutil.Process(holder.pid)
        reuses_pid = process.create_time() > datetime.fromisoformat(holder.since).timestamp() + _CLOCK_SLACK_SECONDS
        return reuses_pid or not processes.is_alive(process)
    except psutil.NoSuchProcess:
        return True
    except (psutil.Error, ValueError):
        return False


def stop_leftover_work(site: Site) -> None:
    """Returns once no provider or build of an earlier update can still write."""
    if not providers_are_gone(site, _PROVIDER_WAIT_SECONDS):
        raise StackBusyError(
            f"Another update of {site.submission_id} is still running: its provider (`python -m pulumi.dynamic`) "
            "is alive. Try again when it has ended."
        )
    kill_orphaned_plugins(site.local_home)
    host_for(site).cleanup.stop_builds(site)
