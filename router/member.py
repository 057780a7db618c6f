"""What one replica of the router knows about a member: its address, its health and its counts."""

import asyncio
import logging
import time
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from http_support.responses import LATENCY_BUCKETS
from submission.routing import REAL, SYNTHETIC

log = logging.getLogger(__name__)

# The reasons why a member is out.
UNREACHABLE, HUNG, UNREADY, FAILING = "cannot be reached", "does not answer", "is not ready", "fails its requests"
OTHER_KEY = "does not accept the channel's API key"

_MAX_ERRORS_IN_A_ROW = 3
# A member that passes its health check but fails its requests stays out for a time that doubles.
_MIN_COOLDOWN_SECONDS, _MAX_COOLDOWN_SECONDS = 1.0, 30.0


@dataclass
class Counts:
    statuses: Counter[int] = field(default_factory=Counter)
    # The successful requests in each of `LATENCY_BUCKETS`, and beyond the last.
    buckets: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BUCKETS) + 1))
    seconds: float = 0

    def add(self, status: int, seconds: float) -> None:
        self.statuses[status] += 1
        if status == 200:
            self.buckets[bisect_left(LATENCY_BUCKETS, seconds)] += 1
            self.seconds += seconds


class Member:
    def __init__(self, name: str) -> None:
        self.name, self.share, self.address = name, 0.0, ""
        # True for an arena's entrant that is not in the channel's `traffic`.
        self.is_entrant = False
        # The revision that last answered.
        self.revision = ""
        self.counts = {REAL: Counts(), SYNTHETIC: Counts()}
        # The reason why it is out, or None.
        self.problem: str | None = None
        # The timeout of each request that has had no byte yet, and whether that request may go to another member.
        self.waiting: dict[asyncio.Timeout, bool] = {}
        # The timeouts of the router's own calls, such as a battle's, which never wait for a member that is out.
        self.fetching: set[asyncio.Timeout] = set()
        # The last time that it answered a request or was checked.
        self.last_contact = 0.0
        self.failed_checks = self.successes = 0
        self._errors, self._cooldown, self._out_until = 0, _MIN_COOLDOWN_SECONDS, 0.0

    def origin(self) -> str:
        """Raises OSError if its address is a file that cannot be read."""
        return self.address if self.address.startswith("http") else Path(self.address).read_bytes().decode()

    def record_success(self) -> None:
        self.last_contact, self._cooldown, self._out_until = time.monotonic(), _MIN_COOLDOWN_SECONDS, 0.0
        self.successes += 1
        self.failed_checks = self._errors = 0
        if self.problem:
            self.put_back()

    def record_error(self) -> None:
        """Records an answer with a 5xx status."""
        self._errors += 1
        if self._errors >= _MAX_ERRORS_IN_A_ROW and not self.problem:
            self._out_until = time.monotonic() + self._cooldown
            self._cooldown = min(2 * self._cooldown, _MAX_COOLDOWN_SECONDS)
            self.take_out(FAILING)

    def record_rejected_key(self) -> None:
        self._out_until = time.monotonic() + _MAX_COOLDOWN_SECONDS
        self.take_out(OTHER_KEY)

    def take_out(self, problem: str) -> None:
        if not self.problem:
            log.warning("%s is out: it %s.", self.name, problem)
        self.problem = problem

    def put_back(self) -> None:
        if self.problem and time.monotonic() >= self._out_until:
            self.problem = None
            log.info("%s is back.", self.name)

    def abandon_waiting(self, has_substitute: bool) -> None:
        """Interrupts the requests that may go to another member."""
        movable = (timeout for timeout, may_move in self.waiting.items() if may_move and has_substitute)
        for timeout in (*movable, *self.fetching):
            if not timeout.expired():
                timeout.reschedule(0)
