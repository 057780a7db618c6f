"""Describes a running channel: the shares in force, each member's health and counts, and a promotion."""

import math
import time
from typing import Any

from checks.stress.live_traffic import failed_requests
from stack_state.site import Site
from submission.errors import SlipwayError
from targets.channel_counts import MemberCounts, RequestCounts, read_counts
from targets.channels import Promotion, shares_of
from targets.hosts import host_for


def describe_channel(site: Site) -> dict[str, Any]:
    """Returns the fields that `status --json` adds. `counts_problem` says why some could not be read."""
    router, document = host_for(site).channels.router(site), dict[str, Any]()
    try:
        if (live := router.read()) is None:
            raise SlipwayError("its router is missing")
        document = {
            "traffic": live.shares,
            "promotion": live.promotion and _describe_promotion(live.promotion, live.shares),
            "rollback": shares_of(live.promotion.original if live.promotion else live.previous) or None,
            "spared_until": {name: until for name, until in live.spared.items() if until > time.time()},
            "rolled_back": list(live.rolled_back),
        }
        counts = read_counts(router)
    except SlipwayError as error:
        return document | {"members": None, "counts_problem": str(error).rstrip(".")}
    members = {name: _describe_member(share, counts.get(name, {})) for name, share in live.shares.items()}
    if live.arena:
        names = live.entrants.keys() - live.members.keys()
        document["entrants"] = {name: _describe_member(0, counts.get(name, {})) for name in sorted(names)}
    return document | {"members": members}


def _describe_promotion(promotion: Promotion, shares: dict[str, float]) -> dict[str, Any]:
    return {
        "member": promotion.member,
        "share": shares.get(promotion.member, 0),
        "steps": promotion.model_dump(mode="json")["steps"],
        "started": promotion.started,
        "running": promotion.is_running,
    }


def _describe_member(share: float, replicas: dict[str, MemberCounts]) -> dict[str, Any]:
    real = RequestCounts()
    for each in replicas.values():
        real.add(each.real)
    problem = next((each.problem for each in replicas.values() if each.problem), None)
    bounds = {f"p{rank}": real.percentile_bound(rank) for rank in (50, 90)}
    return {
        "share": share,
        "healthy": problem is None,
        "problem": problem,
        "requests": real.statuses.total(),
        "errors": failed_requests(real.statuses),
        # Each is the bound of a histogram's bucket, and None beyond the last.
        **{f"{name}_within": None if bound == math.inf else bound for name, bound in bounds.items()},
        "own_requests": sum(each.synthetic for each in replicas.values()),
    }
