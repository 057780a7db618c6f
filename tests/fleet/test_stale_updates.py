import os
import socket
import subprocess
from datetime import UTC, datetime

import pytest

from components.pulumi_errors import classify_error
from fleet.automation.stale_updates import is_stale_lock


def lock(pid, host=None, at=None):
    at = at or datetime.now(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")
    return f"\n  file://state/.pulumi/locks/x.json: created by me@{host or socket.gethostname()} (pid {pid}) at {at}"


def holders_are_dead(locks):
    error = classify_error(f"error: the stack is currently locked by 1 lock(s).{locks}", "up")
    return is_stale_lock(error)


@pytest.fixture(scope="module")
def dead():
    with subprocess.Popen(["true"]) as process:
        return process.pid


def test_a_holder_that_has_exited_or_whose_number_was_reused_is_dead(dead):
    assert holders_are_dead(lock(dead))
    assert holders_are_dead(lock(os.getpid(), at="2020-01-01T00:00:00+01:00"))


def test_nothing_else_is_proof(dead):
    assert not holders_are_dead(lock(os.getpid()))
    assert not holders_are_dead(lock(dead, host="another-machine"))
    assert not holders_are_dead(lock(dead) + lock(os.getpid()))
    assert not is_stale_lock(classify_error("error: [409] Conflict: Another update is currently in progress.", "up"))
