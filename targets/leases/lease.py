"""The lease protocol: how a stack takes a shared resource, works on it alone, and releases it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from submission.errors import BusyError, SlipwayError
from targets import locks
from targets.leases.ledger import Holder, Ledger, Resources, SharedResource
from targets.locks import Lock, LockObserver
from targets.reporter import Reporter

_POLL_SECONDS = 0.2


@dataclass
class _FencedReporter:
    """A reporter that interrupts its work once the lock may have passed to someone else."""

    reporter: Reporter
    valid_until: float

    def report(self, text: str, fraction: float | None = None) -> None:
        self.pause(0)
        self.reporter.report(text, fraction)

    def pause(self, seconds: float) -> None:
        if time.monotonic() > self.valid_until:
            raise BusyError("This stack could not renew its lock on a shared resource, so it has stopped. Try again.")
        self.reporter.pause(seconds)


class Lease:
    """One stack's lease on one resource. Each method can be repeated after an interruption at any point."""

    def __init__(self, ledger: Ledger, key: str, holder: Holder) -> None:
        self.ledger, self.key, self.holder = ledger, key, holder
        self._observer = LockObserver(holder.key)

    def held_resource(self) -> SharedResource | None:
        resource = self.ledger.read().get(self.key)
        return resource if resource and self.holder.key in resource.holders else None

    def take(self, reporter: Reporter, admit: Callable[[Resources], None] = lambda _: None) -> None:
        """Adds or updates the lease. `admit` is called just before, within the same write, and may raise."""

        def add(resources: Resources) -> bool:
            resource = resources.setdefault(self.key, SharedResource())
            if not resource.holders and resource.lock:
                if not self._observer.is_abandoned(resource.lock):
                    return False
                # What the unfinished removal has left is repaired like any damaged resource.
                resource.lock = resource.fingerprint = None
            admit(resources)
            resource.holders[self.holder.key] = self.holder
            return True

        self._wait_for(add, reporter, "waiting until its last user has finished removing it")

    def change(self, change: Callable[[SharedResource], None]) -> None:
        """Changes the resource's entry, if the stack holds it."""

        def apply(resources: Resources) -> None:
            if (resource := resources.get(self.key)) and self.holder.key in resource.holders:
                change(resource)

        self.ledger.update(self._observer, apply)

    @contextmanager
    def exclusive(self, reporter: Reporter, waiting_text: str) -> Iterator[Reporter]:
        """Holds the resource's lock. The work must use the reporter that this yields."""
        lock = Lock(holder=self.holder.key)

        def acquire(resources: Resources) -> bool:
            resource = resources.get(self.key)
            if resource is None or self.holder.key not in resource.holders:
                raise BusyError("This stack's lease on a shared resource was released meanwhile. Try again.")
            if self._is_blocked_by(resource.lock, lock):
                return False
            resource.lock = lock
            return True

        self._wait_for(acquire, reporter, waiting_text)
        try:
            with self._renewing(lock, reporter) as fenced:
                yield fenced
        finally:
            with suppress(SlipwayError):  # a lock that stays is taken over once this process has ended
                self._if_locked(lock, lambda resources: setattr(resources[self.key], "lock", None))

    def release(self, remove: Callable[[Reporter], None], reporter: Reporter) -> bool:
        """Gives the lease up, and calls `remove` if it was the last. Returns whether others still hold the resource."""
        lock, outcome = Lock(holder=self.holder.key), ""

        def leave(resources: Resources) -> bool:
            nonlocal outcome
            resource = resources.get(self.key)
            if resource is None or self.holder.key not in resource.stack_keys:
                outcome = "held" if resource and resource.holders else "gone"
                return True
            has_lock = resource.lock is not None and resource.lock.holder == self.holder.key
            if has_lock and self._is_blocked_by(resource.lock, lock):  # the same stack is being destroyed twice
                return False
            resource.holders.pop(self.holder.key, None)
            outcome = "held" if resource.holders else "last"
            if has_lock or not resource.holders:
                resource.lock = None if resource.holders else lock
            return True

        self._wait_for(leave, reporter, "waiting for another command that works on it")
        if outcome == "last":
            try:
                with self._renewing(lock, reporter) as fenced:
                    remove(fenced)
            except BaseException:
                given_up = lock.model_copy(update={"given_up": True})
                with suppress(SlipwayError):
                    self._if_locked(lock, lambda resources: setattr(resources[self.key], "lock", given_up))
                raise
            self._if_locked(lock, lambda resources: resources.pop(self.key))
        return outcome == "held"

    def _is_blocked_by(self, found: Lock | None, own: Lock) -> bool:
        """A write whose response was lost is tried again, and then finds its own lock."""
        return found is not None and found.token != own.token and not self._observer.is_abandoned(found)

    def _wait_for(self, attempt: Callable[[Resources], bool], reporter: Reporter, text: str) -> None:
        if self.ledger.update(self._observer, attempt):
            return
        reporter.report(text)
        while not self.ledger.update(self._observer, attempt):
            reporter.pause(_POLL_SECONDS)

    def _if_locked(self, lock: Lock, change: Callable[[Resources], object]) -> bool:
        """Applies `change` if the resource still has this lock, and returns whether it had."""

        def apply(resources: Resources) -> bool:
            found = resources[self.key].lock if self.key in resources else None
            if is_ours := found is not None and found.token == lock.token:
                change(resources)
            return is_ours

        return self.ledger.update(self._observer, apply)

    @contextmanager
    def _renewing(self, lock: Lock, reporter: Reporter) -> Iterator[Reporter]:
        validity = locks.TAKEOVER_SECONDS / 2
        fenced, done = _FencedReporter(reporter, time.monotonic() + validity), threading.Event()

        def renew() -> None:
            while not done.wait(locks.RENEWAL_SECONDS):
                started, lock.renewals = time.monotonic(), lock.renewals + 1
                with suppress(SlipwayError):
                    is_ours = self._if_locked(lock, lambda resources: setattr(resources[self.key], "lock", lock))
                    fenced.valid_until = started + validity if is_ours else 0

        (thread := threading.Thread(target=renew, daemon=True)).start()
        try:
            yield fenced
        finally:
            done.set()
            thread.join()
