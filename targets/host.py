"""The interface between a target, which is this machine or a cluster, and the packages above it.

A host has six parts. Each target implements each part as a module of its `host` package.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from stack_state.home import Home
from stack_state.site import Site
from storage.store import Store
from submission.errors import SlipwayError
from submission.plan import Plan
from submission.platform import Platform
from submission.settings.spares import EXPIRY_MARGIN_SECONDS, SparePool
from submission.spec import Role
from targets.channels import ChannelState, Published, RoutingTable, TrafficRouter

if TYPE_CHECKING:
    from targets.usage import EngineLoad


class Diagnosis(NamedTuple):
    """The result of one of `slipway doctor`'s checks."""

    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Leftover:
    """Something that is labeled with a stack's owner id, whether or not that stack still exists."""

    submission_id: str
    owner_id: str
    description: str
    # True for a route, which shows that a version of the stack once passed its stress check.
    is_address: bool = False


@dataclass(frozen=True)
class Spare:
    """An idle engine's server, which a model of its pool can take over."""

    name: str
    pool: SparePool
    # The Unix time at which it ends by itself.
    expires: float

    def can_serve(self, pool: SparePool) -> bool:
        return self.pool.key == pool.key and self.expires - time.time() > EXPIRY_MARGIN_SECONDS


class Updates(Protocol):
    """The steps that come before an update creates anything."""

    # The longest that a running update may go without writing to the journal or showing another sign of life.
    MAX_SILENCE_SECONDS: int
    # False where endpoints listen only on loopback.
    REQUIRES_API_KEY: bool

    def default_backend(self, home: Home) -> str:
        """Returns the URL of the Pulumi backend to use if the user has not chosen one."""

    def pulumi_environment(self, platform: Platform, home: Home, backend: str) -> dict[str, str]:
        """Returns the additional variables that Pulumi needs on this target."""

    def locate(self, platform: Platform, submission_id: str, owner_id: str) -> Site:
        """Returns a stack's site, including the identity of its cluster."""

    def is_claimed(self, site: Site) -> bool:
        """Returns True if a stack with this submission id and owner id has created something here."""

    def validate(self, site: Site, plan: Plan, previous: Plan | None, active: bool, dry_run: bool) -> None:
        """Raises if the update is already known to fail. `previous` is the plan of the last good update."""

    def describe_cost(self, site: Site, plan: Plan, previous: Plan | None) -> str | None:
        """Says what the plan's new engine needs to start while `previous` serves. It needs no credentials."""

    def local_folders(self, site: Site) -> list[Path]:
        """Lists the folders of this machine that an update writes to, apart from Pulumi's own."""

    def baseline_store(self, site: Site) -> Store:
        """Opens the store for the baselines of deploy workflows."""

    def prepare_bucket(self, site: Site, role: Role) -> None: ...


class Cleanup(Protocol):
    def validate_removal(self, site: Site) -> None:
        """Raises if a teardown is already known to fail."""

    def stop_builds(self, site: Site) -> None:
        """Stops the builds of a killed update, unless the next update would take them over."""

    def remove_artifact(self, site: Site, digest: str) -> None:
        """Removes an artifact's build process and cached copy."""

    def stop_shared_build(self, site: Site, digest: str) -> None:
        """Stops the stack's own build of a shared artifact, unless another of its resources does that."""

    def stop_workloads(self, site: Site) -> None:
        """Stops everything that the stack runs, so that nothing can write to S3 any more."""

    def remove_remains(self, site: Site) -> None:
        """Removes what is left of a stack once its S3 objects are gone."""

    def stop_idle_s3_server(self, site: Site) -> None: ...

    def leftovers(self, platform: Platform) -> list[Leftover]:
        """Lists what every stack of every backend has created, in S3 too."""


class Endpoints(Protocol):
    def connect(self, site: Site, url: str) -> AbstractContextManager[str]:
        """Gives an address for `url` that this process can call."""

    def probe(self, site: Site, url: str, revision: str) -> str | None:
        """Returns the reason why `url` does not answer, or None. It generates nothing, and needs no API key."""

    def replicas(self, site: Site, revision: str) -> tuple[int, int] | None:
        """Returns the numbers of ready and desired replicas, if the target has replicas."""

    def submission_ids(self, site: Site) -> list[str]:
        """Lists the submissions that have an endpoint in the same home or namespace."""

    def published(self, site: Site) -> dict[str, Published]:
        """Returns, by id, the submissions of the same home or namespace that have a route."""

    def last_requests(self, site: Site, revision: str) -> list[float | None]:
        """Asks each of the revision's processes for its last request's time. It raises if one does not answer."""

    def logs(self, site: Site, follow: bool) -> Iterator[str]: ...


class Engines(Protocol):
    """Shared engines. Whoever changes one holds a lease on it."""

    def names(self, site: Site) -> list[str]:
        """Lists the engines that exist in the same home or namespace, leased or not."""

    def load(self, site: Site, name: str) -> "EngineLoad": ...

    def unshared_gpus(self, site: Site) -> int:
        """Counts the GPUs that other stacks of earlier releases can scale to, outside any engine."""

    def resize(self, site: Site, name: str) -> None:
        """Gives the engine the replica bounds that its holders ask for."""

    def remove(self, site: Site, name: str) -> None: ...

    def require_room(self, site: Site, plan: Plan) -> None:
        """Raises a `CapacityError` if the plan's new engine is known to find no GPU. It needs no credentials."""

    def spares(self, site: Site) -> list[Spare]:
        """Lists the spares in the same home or namespace, the one that ends soonest first."""

    def keep_as_spare(self, site: Site, name: str, pool: SparePool) -> bool:
        """Makes a spare of an engine that nobody holds, and returns whether it could."""

    def remove_spare(self, site: Site, name: str) -> None:
        """Removes a spare, unless a model has taken it meanwhile."""


class ChannelRoutes(Protocol):
    def router(self, site: Site) -> TrafficRouter: ...

    def validate(self, site: Site, table: RoutingTable) -> None:
        """Raises if the channel's router is already known to lack something."""

    def url(self, site: Site, table: RoutingTable) -> str | None:
        """Returns the channel's address, if the settings alone determine it."""

    def states(self, site: Site) -> list[ChannelState]:
        """Reads the state of every channel in the same home or namespace."""


class Doctor(Protocol):
    def diagnose(self, platform: Platform) -> list[Diagnosis]: ...

    def diagnose_deep(self, platform: Platform, owner_id: str, log: Callable[[str], None]) -> list[Diagnosis]:
        """Runs a trial deployment to test what `diagnose` cannot see, and removes it."""


@dataclass(frozen=True)
class Host:
    updates: Updates
    cleanup: Cleanup
    endpoints: Endpoints
    engines: Engines
    channels: ChannelRoutes
    doctor: Doctor


def run_diagnosis(name: str, check: Callable[[], str]) -> Diagnosis:
    try:
        return Diagnosis(name, True, check())
    except SlipwayError as error:
        return Diagnosis(name, False, error.cause)
