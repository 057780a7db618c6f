"""Finds and removes the objects of a cluster's stacks."""

from stack_state.site import Site
from submission.names import PLATFORM_STACK
from submission.platform import Platform
from targets import s3_prefixes
from targets.channels import require_removable
from targets.host import Leftover
from targets.kubernetes.client import ownership
from targets.kubernetes.doctor import prerequisites
from targets.kubernetes.host import channels
from targets.kubernetes.naming import BACKEND, SUBMISSION

_ADDRESS_KINDS = ("Service", "Route", "HTTPRoute")

stop_workloads = ownership.remove_stack_objects


def validate_removal(site: Site) -> None:
    require_removable(site, channels.states(site))
    prerequisites.validate_removal(site)


def stop_builds(site: Site) -> None:
    """Does nothing, since the next update follows the Job that it finds."""


def remove_artifact(site: Site, digest: str) -> None:
    """Does nothing, since another resource of the stack owns the build's Job."""


def stop_shared_build(site: Site, digest: str) -> None:
    """Does nothing, since another resource of the stack owns the build's Job."""


def remove_remains(site: Site) -> None:
    """Does nothing, since `stop_workloads` removes every object."""


def stop_idle_s3_server(site: Site) -> None:
    """Does nothing, since Slipway does not run a cluster's store."""


def leftovers(platform: Platform) -> list[Leftover]:
    found = s3_prefixes.leftovers(Site.for_platform(platform))
    for each in ownership.owned_objects(platform):
        kind, name, labels = each["kind"], each["metadata"]["name"], each["metadata"]["labels"]
        if (submission_id := labels[SUBMISSION]) != PLATFORM_STACK:
            found.append(Leftover(submission_id, labels.get(BACKEND, ""), f"{kind} {name}", kind in _ADDRESS_KINDS))
    return found
