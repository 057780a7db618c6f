"""A channel where it takes effect: its table, and the seam to whatever routes by it."""

import hashlib
import json
from collections.abc import Iterable
from typing import Protocol

from submission.base_model import Model
from submission.channel import Bounds, Shares
from submission.errors import RefusedError
from submission.settings.cluster import RouteSettings
from targets.reporting import Reporter
from targets.site import Site


class Member(Model):
    share: int
    # The mark of its stack, and the replicas that it has outside any channel.
    backend: str
    own: Bounds = Bounds()


class Table(Model):
    """It is kept with the route itself, where a member's teardown looks for it. So it is a stored format."""

    channel: str
    members: dict[str, Member]
    replicas: Bounds | None = None
    # On a cluster.
    route: RouteSettings | None = None

    @property
    def shares(self) -> Shares:
        return {name: member.share for name, member in self.members.items()}

    @property
    def mark(self) -> str:
        decisive = [
            self.shares,
            self.route and self.route.model_dump(mode="json", include={"gateway", "timeout_seconds"}),
        ]
        return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:8]

    @property
    def path(self) -> str:
        return f"/v1/models/{self.channel}:predict"

    def holds(self, identifier: str, backend: str) -> bool:
        return identifier in self.members and self.members[identifier].backend == backend

    def on_the_way_to(self, other: "Table") -> "Table":
        """The newcomers can be asked for, and get no other traffic yet."""
        newcomers = {name: member.model_copy(update={"share": 0}) for name, member in other.members.items()}
        staying = {name: member for name, member in self.members.items() if member.share or name in newcomers}
        return other.model_copy(update={"members": newcomers | staying})


class Board(Protocol):
    """One channel's route. A write is a single step, in which no request is lost."""

    def read(self) -> Table | None: ...

    def follows(self, table: Table) -> bool:
        """Whether the route is there, and is just what `table` asks for."""

    def write(self, table: Table, reporter: Reporter) -> str:
        """Returns the channel's `url`, once the route has taken the table."""

    def remove(self) -> None: ...

    def resize(self, members: dict[str, Member], reporter: Reporter | None) -> None:
        """Gives each the replicas that its channels now set, or its own. With a `reporter`, it waits for them."""


def names_holding(tables: Iterable[Table], identifier: str, backend: str) -> list[str]:
    return sorted(table.channel for table in tables if table.holds(identifier, backend))


def membership(names: list[str]) -> str:
    return f"a member of the channel{'s' * (len(names) > 1)} {' and '.join(names)}"


def must_be_free(site: Site, tables: Iterable[Table], fate: str) -> None:
    if names := names_holding(tables, site.submission_id, site.backend):
        raise RefusedError(
            f"{site.submission_id} cannot be {fate}: it is {membership(names)}. "
            f"Take it out of the traffic of {names[0]} first, or destroy that channel."
        )
