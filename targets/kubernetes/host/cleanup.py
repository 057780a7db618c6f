"""Finds and removes the objects of a cluster's stacks."""

from stack_state.site import Site
from submission.names import PLATFORM_STACK
from submission.platform import Platform
from targets import s3_prefixes
from targets.channels import require_not_member
from targets.host import Leftover
from targets.kubernetes import ownership, prerequisites
from targets.kubernetes.host.channels import routing_tables

_ADDRESS_KINDS = ("Service", "Route", "HTTPRoute")

stop_workloads = ownership.sweep


def validate_removal(site: Site) -> None:
    require_not_member(site, routing_tables(site), "destroyed")
    prerequisites.must_allow_removal(site)


def stop_builds(site: Site) -> None:
    """Does nothing, since the next update follows the Job that it finds."""


def remove_artifact(site: Site, digest: str) -> None:
    """Does nothing, since another resource of the stack owns the build's Job."""


def remove_remains(site: Site) -> None:
    """Does nothing, since `stop_workloads` removes every object."""


def stop_idle_s3_server(site: Site) -> None:
    """Does nothing, since Slipway does not run a cluster's store."""


def leftovers(platform: Platform) -> list[Leftover]:
    objects = [
        Leftover(found.submission_id, found.backend, f"{found.kind} {found.name}", found.kind in _ADDRESS_KINDS)
        for found in ownership.owned_objects(platform)
        if found.submission_id != PLATFORM_STACK
    ]
    return [*s3_prefixes.leftovers(Site.for_platform(platform)), *objects]
