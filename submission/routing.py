"""The file that a channel's router reads, and the assignment of users to members that it holds.

Each user is hashed to one of `SLOTS` slots, and each slot belongs to one member.
"""

from collections.abc import Mapping

from pydantic import BaseModel, Field

from submission.base_model import omitted_if

SLOTS = 10_000
# The half-open ranges of slots that each member has, in the order in which it got them.
Slots = dict[str, list[tuple[int, int]]]

# The router's metrics. Each has the label `member`.
REQUESTS_METRIC = "slipway_channel_requests"
LATENCY_METRIC = "slipway_channel_request_seconds"
OUT_METRIC = "slipway_channel_member_out"
# The values of the label `source`.
REAL, SYNTHETIC = "real", "slipway"


class ArenaTable(BaseModel):
    # The address of each entrant that is not a member, and the percentage of ordinary traffic that they divide.
    entrants: dict[str, str] = {}
    share: float = 0
    events_uri: str
    retention_seconds: int
    stores_text: bool = False
    # The path of a file that holds an `ArenaSecret`.
    secret_file: str
    # The folder where events wait for S3, and whether it outlives the router. A pod's does not.
    spool: str
    is_spool_durable: bool = False


class ArenaSecret(BaseModel):
    # It encrypts the ids that the channel gives out, and keys the hashes of users' ids.
    key: str = Field(repr=False)
    # The fields of an `S3Access`. Those that are missing come from the router's environment.
    s3: dict[str, str | None] = Field({}, repr=False)


class RouterTable(BaseModel):
    """A stored format, since a running router reads what a later release writes."""

    channel: str
    routing_hash: str = Field(alias="mark")
    # Each member's share and address. An address is an origin, or the path of a file that holds one.
    members: dict[str, tuple[float, str]]
    slots: Slots = {}
    # False where a health check would wake a member that has scaled to zero.
    checks_idle_members: bool = True
    max_body_bytes: int = 2**24
    arena: ArenaTable | None = omitted_if(None)


def assign_slots(shares: Mapping[str, float], earlier: Slots) -> Slots:
    """Gives each member its part of the slots. Only those that a member must give up change hands.

    A member gives up its newest slots first, so undoing a move between two members returns every user.
    """
    counts, slots = _slot_counts(shares), {name: list(ranges) for name, ranges in earlier.items()}
    free = [] if earlier else [(0, SLOTS)]
    for name in sorted(slots):
        _move(slots[name], free, _size(slots[name]) - counts.get(name, 0))
    for name in sorted(counts):
        own = slots.setdefault(name, [])
        _move(free, own, counts[name] - _size(own))
    return {name: ranges for name, ranges in slots.items() if ranges}


def _slot_counts(shares: Mapping[str, float]) -> dict[str, int]:
    """Rounds the shares to whole slots, by the largest remainders."""
    total = sum(shares.values())
    exact = {name: round(share * SLOTS / total, 6) for name, share in shares.items()}
    counts = {name: int(count) for name, count in exact.items()}
    by_remainder = sorted(exact, key=lambda name: (counts[name] - exact[name], name))
    for name in by_remainder[: SLOTS - sum(counts.values())]:
        counts[name] += 1
    return counts


def _size(ranges: list[tuple[int, int]]) -> int:
    return sum(end - start for start, end in ranges)


def _move(source: list[tuple[int, int]], target: list[tuple[int, int]], count: int) -> None:
    """Moves the last `count` slots of `source` to the end of `target`, keeping their order."""
    moved = []
    while count > 0:
        start, end = source.pop()
        if end - start > count:
            source.append((start, start := end - count))
        moved.append((start, end))
        count -= end - start
    for start, end in reversed(moved):
        target.append((target.pop()[0] if target and target[-1][1] == start else start, end))
