"""The locks in a ledger or on a promotion, and the rule for when another process may take one over."""

import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from pydantic import BaseModel, Field

from targets import processes

# A lock's holder renews it this often. Others take it over once they have seen no renewal for `TAKEOVER_SECONDS`, and
# its holder stops working well before that if it cannot renew. No two clocks need to agree.
RENEWAL_SECONDS = 5.0
TAKEOVER_SECONDS = 60.0


def _pid_space() -> str:
    """Identifies the machine, boot and container within which a process id has a meaning."""
    namespace = ""
    with suppress(OSError):
        namespace = (
            f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}:{Path('/proc/self/ns/pid').readlink()}"
        )
    return f"{socket.gethostname()}:{namespace or round(psutil.boot_time())}"


class Lock(BaseModel):
    # The key of the stack on whose behalf it is held.
    holder: str
    token: str = Field(default_factory=lambda: uuid.uuid4().hex)
    renewals: int = 0
    pid_space: str = Field(default_factory=_pid_space)
    pid: int = Field(default_factory=os.getpid)
    # True once its work has failed, so that nobody needs to wait for it.
    given_up: bool = False

    def is_process_alive(self) -> bool | None:
        """Returns None if the holder's process is on another machine."""
        if self.pid_space != _pid_space():
            return None
        try:
            return processes.is_alive(psutil.Process(self.pid))
        except psutil.NoSuchProcess:
            return False


@dataclass
class LockObserver:
    """Judges locks on behalf of one stack, remembering when it first saw each renewal."""

    holder: str
    _first_seen: dict[tuple[str, int], float] = field(default_factory=dict)

    def is_abandoned(self, lock: Lock) -> bool:
        first_seen = self._first_seen.setdefault((lock.token, lock.renewals), time.monotonic())
        if lock.given_up or time.monotonic() - first_seen > TAKEOVER_SECONDS:
            return True
        if (is_alive := lock.is_process_alive()) is None:
            # Pulumi runs one operation on a stack at a time, so the stack's own earlier one has ended.
            return lock.holder == self.holder
        return not is_alive
