"""The seam between the targets and all that is above them. `targets.hosts` chooses one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from submission.errors import SlipwayError
from submission.plan import Plan
from submission.platform import Platform
from submission.spec import Role
from targets.channels import Board, Table
from targets.home import Home
from targets.site import Site

if TYPE_CHECKING:
    from targets.usage import Usage

# A check's name, whether it passed, and what was found or what to do.
Diagnosis = tuple[str, bool, str]


@dataclass(frozen=True)
class Leftover:
    """Something that carries a stack's mark, whether or not that stack still exists."""

    submission_id: str
    backend: str
    description: str
    # Only a version that has passed its check gets one.
    is_address: bool = False


class Host(Protocol):
    # For how many seconds a living update may write nothing to the journal, and show no other sign of life.
    silence: float

    def default_backend(self, home: Home) -> str:
        """Where state goes if the user has not chosen."""

    def log_in(self, platform: Platform, home: Home, backend: str) -> dict[str, str]:
        """What else Pulumi's environment needs."""

    def locate(self, platform: Platform, submission_id: str, backend: str) -> Site:
        """As `Site.of`, and it asks a cluster who it is."""

    def is_occupied(self, site: Site) -> bool:
        """Whether a stack of this id and mark has made something here."""

    def must_allow_update(self, site: Site, plan: Plan, previous: Plan | None, active: bool, dry_run: bool) -> None:
        """Raises what can already be known to stop it. `previous` is the plan of the last good update."""

    def must_allow_removal(self, site: Site) -> None:
        """The same for a teardown."""

    def cost(self, site: Site, plan: Plan, previous: Plan | None) -> str | None:
        """What starting this revision asks for, where `previous` is serving. It needs no credentials."""

    def prepare(self, site: Site, role: Role) -> None:
        """Before the stack first writes to the bucket of `role`."""

    def end_builds(self, site: Site) -> None:
        """Ends those that a killed update has left, unless the next update would take them over."""

    def sweep_artifact(self, site: Site, digest: str) -> None:
        """Removes what there is of one artifact outside S3."""

    def sweep(self, site: Site) -> None:
        """Ends everything of the stack's that runs, so that nothing can write any more."""

    def release(self, site: Site) -> None:
        """Gives up what is left, once the stack's objects are gone from S3."""

    def rest(self, site: Site) -> None:
        """After a look into the store: stops what that has started, if no stack needs it."""

    def reach(self, site: Site, url: str) -> AbstractContextManager[str]:
        """An address for `url` that this process can call."""

    def probe(self, site: Site, url: str, revision: str) -> str | None:
        """Why `url` is not ready to answer, or None. It generates nothing, and needs no API key."""

    def replicas(self, site: Site, revision: str) -> tuple[int, int] | None:
        """How many are ready and how many are wanted, where an endpoint has replicas."""

    def board(self, site: Site) -> Board:
        """The route of the channel at `site`."""

    def channel_url(self, site: Site, table: Table) -> str | None:
        """Where that follows from the settings."""

    def tables(self, site: Site) -> list[Table]:
        """Of every channel in the same place."""

    def occupants(self, site: Site) -> list[str]:
        """The submissions that have an endpoint in the same place."""

    def usage(self, site: Site, revision: str) -> dict[str, "Usage"]:
        """Of each of the revision's processes. It raises if one cannot be asked, and wakes none."""

    def logs(self, site: Site, follow: bool) -> Iterator[str]: ...

    def leftovers(self, platform: Platform) -> list[Leftover]:
        """Of every stack and backend, in S3 too."""

    def diagnose(self, platform: Platform) -> list[Diagnosis]: ...

    def rehearse(self, platform: Platform, backend: str, tell: Callable[[str], None]) -> list[Diagnosis]:
        """Proves by doing what `diagnose` cannot see, and leaves nothing."""


def outcome(name: str, check: Callable[[], str]) -> Diagnosis:
    try:
        return name, True, check()
    except SlipwayError as error:
        return name, False, str(error).partition(" `slipway doctor`")[0]
