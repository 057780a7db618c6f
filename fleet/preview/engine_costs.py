"""Says what a submission's engine would cost, for commands that must also work without access to the platform."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from stack_state.site import Site
from submission.errors import CapacityError, SlipwayError
from submission.plan import Plan
from submission.settings.lifetimes import Capacity
from submission.spec import Role
from targets import shared_resources
from targets.leases.artifacts import built_digests
from targets.leases.engines import engines_at
from targets.leases.ledger import Resources

T = TypeVar("T")

# A store that cannot be reached takes much longer to fail, after its client's retries.
_TIMEOUT_SECONDS = 5


def read_engines(site: Site) -> Resources | None:
    """Returns the site's engines, or None if they cannot be read soon."""
    return _if_readable(lambda: engines_at(site))


def read_artifacts(site: Site, role: Role) -> set[str]:
    """Returns the digests of the shared artifacts that are known to be built."""
    return _if_readable(lambda: built_digests(site, role)) or set()


def _if_readable(read: Callable[[], T]) -> T | None:
    found: list[T] = []

    def attempt() -> None:
        with suppress(SlipwayError):
            found.append(read())

    (thread := threading.Thread(target=attempt, daemon=True)).start()
    thread.join(_TIMEOUT_SECONDS)
    return next(iter(found), None)


def describe_cost(site: Site, plan: Plan, previous: Plan | None, known: Resources | None) -> str:
    """Raises a `CapacityError` if there is no room. The plan's lease is added to `known`, for the next plan to see."""
    try:
        lines = shared_resources.admit(site, plan, previous, known)
    except CapacityError:
        raise
    except SlipwayError:  # counting GPUs needs the cluster
        uncapped = plan.platform.model_copy(update={"capacity": Capacity()})
        lines = shared_resources.admit(site, plan.model_copy(update={"platform": uncapped}), previous, known)
    return ". ".join(lines)
