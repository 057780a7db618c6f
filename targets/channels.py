"""A channel's routing table, and the interface to whatever routes requests by it."""

import hashlib
import json
from collections.abc import Iterable
from typing import Protocol

from stack_state.site import Site
from submission.base_model import FrozenModel
from submission.channel import ReplicaBounds, Shares
from submission.errors import RefusedError
from submission.settings.cluster import RouteSettings
from targets.reporter import Reporter


class RouteMember(FrozenModel):
    share: int
    # The owner id of the member's stack.
    backend: str
    # The replicas that the member has outside any channel.
    own: ReplicaBounds = ReplicaBounds()


class RoutingTable(FrozenModel):
    """A channel's members and shares. It is stored with the route, where a member's teardown looks for it."""

    channel: str
    members: dict[str, RouteMember]
    replicas: ReplicaBounds | None = None
    # Only a cluster has route settings.
    route: RouteSettings | None = None

    @property
    def shares(self) -> Shares:
        return {name: member.share for name, member in self.members.items()}

    @property
    def routing_hash(self) -> str:
        settings = self.route and self.route.model_dump(mode="json", include={"gateway", "timeout_seconds"})
        return hashlib.sha256(json.dumps([self.shares, settings], sort_keys=True).encode()).hexdigest()[:8]

    @property
    def path(self) -> str:
        return f"/v1/models/{self.channel}:predict"

    def has_member(self, submission_id: str, owner_id: str) -> bool:
        return submission_id in self.members and self.members[submission_id].backend == owner_id

    def staged_for(self, other: "RoutingTable") -> "RoutingTable":
        """Returns a step towards `other` in which its new members can be addressed by name, and get no traffic yet."""
        newcomers = {name: member.model_copy(update={"share": 0}) for name, member in other.members.items()}
        staying = {name: member for name, member in self.members.items() if member.share or name in newcomers}
        return other.model_copy(update={"members": newcomers | staying})


class TrafficRouter(Protocol):
    """One channel's route. A write is atomic, and loses no request."""

    def read(self) -> RoutingTable | None: ...

    def matches(self, table: RoutingTable) -> bool:
        """Returns True if the route exists and is exactly what `table` asks for."""

    def write(self, table: RoutingTable, reporter: Reporter) -> str:
        """Applies the table, and returns the channel's `url` once the route has accepted it."""

    def remove(self) -> None: ...

    def resize(self, members: dict[str, RouteMember], reporter: Reporter | None) -> None:
        """Gives each member the replicas that its channels set, or else its own. With a `reporter`, it waits."""


def channels_with_member(tables: Iterable[RoutingTable], site: Site) -> list[str]:
    return sorted(table.channel for table in tables if table.has_member(site.submission_id, site.owner_id))


def describe_membership(names: list[str]) -> str:
    return f"a member of the channel{'s' * (len(names) > 1)} {' and '.join(names)}"


def require_not_member(site: Site, tables: Iterable[RoutingTable], action: str) -> None:
    if names := channels_with_member(tables, site):
        raise RefusedError(
            f"{site.submission_id} cannot be {action}: it is {describe_membership(names)}. "
            f"Take it out of the traffic of {names[0]} first, or destroy that channel."
        )
