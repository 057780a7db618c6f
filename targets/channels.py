"""A channel's routing table and live state, and the interface to its router on either target."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, Self

from pydantic import Field

from arena.events import events_prefix
from stack_state.site import Site
from submission.ages import format_duration, parse_duration
from submission.base_model import FrozenModel, omitted_if
from submission.channel import ChannelSpec, Percent, Shares, rounded_share, without_zeros
from submission.errors import RefusedError
from submission.platform import Platform
from submission.routing import ArenaTable, RouterTable, Slots, assign_slots
from submission.settings.arena import ArenaSettings
from submission.settings.cluster import ClusterSettings, ReplicaBounds, RouteSettings
from targets.buckets import pod_s3_access
from targets.locks import TAKEOVER_SECONDS, Lock
from targets.reporter import Reporter


class RouteMember(FrozenModel):
    share: Percent
    # The owner id of the member's stack.
    backend: str
    # The replicas that the member has outside any channel.
    own: ReplicaBounds = ReplicaBounds()
    is_knative: bool = omitted_if(False)


Members = dict[str, RouteMember]


class Published(FrozenModel):
    """A submission whose route leads to a revision that has passed its gate."""

    member: RouteMember
    revision: str


class RouterPods(FrozenModel):
    """What a router needs on a cluster. Of `cluster`, only the settings that concern it are filled in."""

    image: str
    cluster: ClusterSettings
    drain_seconds: float
    # For an arena: the variables that name the S3 store, and whether the keys come from a Secret, not from a role.
    s3_variables: dict[str, str] = omitted_if({})
    has_s3_keys: bool = omitted_if(False)


class ArenaFiles(NamedTuple):
    """The fields of an `ArenaTable` that depend on the target."""

    secret_file: str
    spool: str
    is_spool_durable: bool


class RoutingTable(FrozenModel):
    """What a channel's stack declares."""

    channel: str
    members: Members
    replicas: ReplicaBounds | None = None
    # Only a cluster has these two. A route that an earlier release made has no `pods`.
    route: RouteSettings | None = None
    pods: RouterPods | None = None
    max_body_bytes: int = 2**24
    rollback_seconds: float = 86_400
    # The shares that rollbacks have left, without zeros. They are refused until someone confirms them.
    rolled_back: tuple[Shares, ...] = ()
    arena: ArenaSettings | None = omitted_if(None)
    events_bucket: str = omitted_if("")

    @property
    def shares(self) -> Shares:
        return shares_of(self.members)

    @property
    def path(self) -> str:
        return f"/v1/models/{self.channel}:predict"

    def has_member(self, submission_id: str, owner_id: str) -> bool:
        return submission_id in self.members and self.members[submission_id].backend == owner_id


class Promotion(FrozenModel):
    member: str
    steps: tuple[Percent, ...]
    # The members as they were when it began.
    original: Members
    lock: Lock
    started: float
    renewed: float

    @property
    def is_running(self) -> bool:
        is_alive = self.lock.is_process_alive()
        return time.time() - self.renewed < TAKEOVER_SECONDS if is_alive is None else is_alive


class ChannelState(RoutingTable):
    """The table in force. It is stored with the route, where a member's teardown looks for it.

    A promotion's steps and a rollback change it without Pulumi, so it can be ahead of the stack's record.
    """

    # The owner id of the channel's stack.
    owner_id: str = ""
    # Counts the changes of the table, so that one command notices another's.
    version: int = 0
    slots: Slots = Field(default_factory=dict)
    # The members that a rollback restores, and the time until which each that has left is kept for that.
    previous: Members = Field(default_factory=dict)
    spared: dict[str, float] = Field(default_factory=dict)
    promotion: Promotion | None = None
    # The submissions that the arena admits. They come and go with their own stacks, which is no new version.
    entrants: Members = omitted_if({})

    @property
    def table(self) -> RoutingTable:
        return RoutingTable.model_construct(**{name: getattr(self, name) for name in RoutingTable.model_fields})

    @property
    def routing_hash(self) -> str:
        routed = [self.shares, self.slots, self.max_body_bytes]
        if self.arena:
            routed.append(f"{self.arena.share:g} {self.arena.store_text} {self.arena.retention_seconds}")
        return hashlib.sha256(json.dumps(routed, sort_keys=True).encode()).hexdigest()[:8]

    def changed(self, **changes: object) -> Self:
        """Returns the next version, in which as few users as possible have another member."""
        after = self.model_copy(update={"version": self.version + 1, **changes})
        return after.model_copy(update={"slots": assign_slots(after.shares, self.slots)})

    def replacing(self, earlier: Members) -> Self:
        """Returns a copy in which a rollback restores `earlier`, unless the shares are still the same."""
        if shares_of(earlier) == self.shares:
            return self
        spared = dict.fromkeys(earlier.keys() - self.members.keys(), time.time() + self.rollback_seconds)
        return self.model_copy(update={"previous": earlier, "spared": spared})

    def has_entrant(self, site: Site) -> bool:
        return site.submission_id in self.entrants and self.entrants[site.submission_id].backend == site.owner_id

    def spares(self, site: Site) -> float:
        """Returns for how many more seconds the submission is kept for a rollback."""
        name = site.submission_id
        is_own = name in self.spared and name not in self.members and self.previous[name].backend == site.owner_id
        return max(0, self.spared[name] - time.time()) if is_own else 0

    def router_file(self, address: Callable[[str, RouteMember], str], files: ArenaFiles) -> bytes:
        arena, entrants = None, {name: each for name, each in self.entrants.items() if name not in self.members}
        if self.arena:
            arena = ArenaTable(
                entrants={name: address(name, each) for name, each in entrants.items()},
                share=self.arena.share,
                events_uri=f"s3://{self.events_bucket}/{events_prefix(self.channel, self.owner_id)}",
                retention_seconds=self.arena.retention_seconds,
                stores_text=self.arena.store_text,
                **files._asdict(),
            )
        table = RouterTable(
            channel=self.channel,
            mark=self.routing_hash,
            members={name: (member.share, address(name, member)) for name, member in self.members.items()},
            slots=self.slots,
            checks_idle_members=not any(each.is_knative for each in (self.members | entrants).values()),
            max_body_bytes=self.max_body_bytes,
            arena=arena,
        )
        return table.model_dump_json(by_alias=True).encode()


class TrafficRouter(Protocol):
    """One channel's router. No call loses a request."""

    def read(self) -> ChannelState | None: ...

    def update(self, change: Callable[[ChannelState | None], ChannelState]) -> ChannelState:
        """Replaces the state atomically, and returns the new one. `change` may be called more than once."""

    def start(self, state: ChannelState, reporter: Reporter) -> str:
        """Runs and publishes the router with the stored state's settings, and returns the channel's `url`."""

    def is_started(self, state: ChannelState) -> bool:
        """Returns True if `start` would change nothing."""

    def notify(self, state: ChannelState) -> None:
        """Hastens the arrival of the stored state at the replicas."""

    def replicas(self) -> AbstractContextManager[dict[str, str]]:
        """Gives an origin that this process can call for each ready replica, by its name."""

    def remove(self) -> None: ...

    def resize(self, members: Members, reporter: Reporter | None) -> None:
        """Gives each member the replicas that its channels set, or else its own. With a `reporter`, it waits."""


def route_member(platform: Platform, owner_id: str, share: float) -> RouteMember:
    """Describes a member that was deployed with this platform."""
    own = platform.cluster.replicas
    return RouteMember(
        share=share,
        backend=owner_id,
        own=ReplicaBounds(min=own.initial_count, max=own.effective_max),
        is_knative=platform.cluster.mode == "knative" and not platform.is_local,
    )


def routing_table(spec: ChannelSpec, platform: Platform, members: Members) -> RoutingTable:
    table = RoutingTable(
        channel=spec.channel,
        members=members,
        max_body_bytes=platform.serving.max_body_bytes,
        rollback_seconds=parse_duration(spec.rollback_window),
        arena=spec.arena,
        events_bucket=platform.models_bucket if spec.arena else "",
    )
    if platform.is_local:
        return table
    used = {
        name: getattr(platform.cluster, name)
        for name in ("mode", "domain", "router", "deadlines", "image_pull_secrets")
    }
    image, drain = str(platform.predictor_image or platform.image), platform.serving.max_drain_seconds
    pods = RouterPods(image=image, cluster=ClusterSettings(**used), drain_seconds=drain)
    if spec.arena:
        variables, has_keys = pod_s3_access(platform).environment(), not platform.cluster.oidc_provider_arn
        pods = pods.model_copy(update={"s3_variables": variables, "has_s3_keys": has_keys})
    return table.model_copy(update={"replicas": spec.replicas, "route": platform.route, "pods": pods})


def shares_of(members: Members) -> Shares:
    return {name: rounded_share(member.share) for name, member in members.items()}


def with_shares(members: Members, shares: Shares) -> Members:
    return {name: members[name].model_copy(update={"share": share}) for name, share in shares.items()}


def confirmed(rolled_back: Iterable[Shares], shares: Shares) -> tuple[Shares, ...]:
    """Returns `rolled_back` without these shares."""
    return tuple(each for each in rolled_back if each != without_zeros(shares))


def channels_with_member(tables: Iterable[RoutingTable], site: Site) -> list[str]:
    return sorted(table.channel for table in tables if table.has_member(site.submission_id, site.owner_id))


def describe_membership(names: list[str]) -> str:
    return f"a member of the channel{'s' * (len(names) > 1)} {' and '.join(names)}"


def reason_to_spare(states: Iterable[ChannelState], site: Site) -> str | None:
    """Says which channel's rollback would restore the submission, if one would."""
    seconds, channel = max(((state.spares(site), state.channel) for state in states), default=(0, ""))
    return f"a rollback of {channel} would restore it, for {format_duration(seconds)} more" if seconds else None


def reason_to_keep(states: list[ChannelState], site: Site) -> str | None:
    names = channels_with_member(states, site)
    return f"it is {describe_membership(names)}" if names else reason_to_spare(states, site)


def require_not_member(site: Site, tables: Iterable[RoutingTable], action: str) -> None:
    if names := channels_with_member(tables, site):
        raise RefusedError(
            f"{site.submission_id} cannot be {action}: it is {describe_membership(names)}. "
            f"Take it out of the traffic of {names[0]} first, or destroy that channel."
        )


def require_removable(site: Site, states: list[ChannelState]) -> None:
    require_not_member(site, states, "destroyed")
    if reason := reason_to_spare(states, site):
        name = site.submission_id
        raise RefusedError(f"{name} is kept: {reason}. `slipway destroy {name} --force` destroys it now.")
