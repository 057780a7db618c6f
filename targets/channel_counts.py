"""Reads what a channel's router has counted, and which members it has taken out."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from submission.errors import SlipwayError
from submission.routing import LATENCY_METRIC, OUT_METRIC, REAL, REQUESTS_METRIC
from targets.channels import TrafficRouter
from targets.usage import read_samples


@dataclass
class RequestCounts:
    # The number of requests with each HTTP status.
    statuses: Counter[int] = field(default_factory=Counter)
    # For each histogram bound, in seconds, the number of successful requests that took no longer.
    latency_buckets: Counter[float] = field(default_factory=Counter)

    def add(self, other: "RequestCounts") -> None:
        self.statuses.update(other.statuses)
        self.latency_buckets.update(other.latency_buckets)

    def since(self, earlier: "RequestCounts") -> "RequestCounts":
        """Returns what has been added. A replica that was restarted has counted from zero."""
        if earlier.statuses - self.statuses:
            return self
        buckets = self.latency_buckets.copy()
        buckets.subtract(earlier.latency_buckets)
        return RequestCounts(self.statuses - earlier.statuses, buckets)

    def percentile_bound(self, rank: float) -> float | None:
        """Returns the histogram's bound within which this percentage of the replies came."""
        replies = self.latency_buckets[math.inf]
        within = (bound for bound, count in self.latency_buckets.items() if 100 * count >= rank * replies)
        return min(within) if replies else None


@dataclass
class MemberCounts:
    """One replica's counts of a member, since the replica started or the member joined."""

    real: RequestCounts = field(default_factory=RequestCounts)
    # The number of Slipway's own requests.
    synthetic: int = 0
    # The reason why the member is out, or "".
    problem: str = ""


def read_counts(router: TrafficRouter) -> dict[str, dict[str, MemberCounts]]:
    """Returns the counts by member and replica. It raises if a ready replica does not answer, or none is ready."""
    found: dict[str, dict[str, MemberCounts]] = defaultdict(lambda: defaultdict(MemberCounts))
    with router.replicas() as origins:
        samples = [(name, sample) for name, origin in origins.items() for sample in read_samples(origin, "router")]
    for replica, (name, labels, value, *_) in samples:
        if name == OUT_METRIC:
            found[labels["member"]][replica].problem = labels["problem"]
        elif name == f"{REQUESTS_METRIC}_total" and labels["source"] != REAL:
            found[labels["member"]][replica].synthetic += int(value)
        elif name == f"{REQUESTS_METRIC}_total":
            found[labels["member"]][replica].real.statuses[int(labels["status"])] = int(value)
        elif name == f"{LATENCY_METRIC}_bucket" and labels["source"] == REAL:
            found[labels["member"]][replica].real.latency_buckets[float(labels["le"])] = int(value)
    if not found:
        raise SlipwayError("its router is not running")
    return {member: dict(replicas) for member, replicas in found.items()}
