"""Claims and removes a stack's name, prefixes and artifacts, on either target."""

import os
from contextlib import suppress

from stack_state.journal import stack_journal
from stack_state.site import Site
from submission.errors import RefusedError, SlipwayError
from submission.spec import Role
from targets import capacity, s3_prefixes, shared_resources
from targets.buckets import events_store
from targets.channels import require_not_member
from targets.entrants import leave_arenas
from targets.hosts import host_for
from targets.leases.artifacts import SharedArtifact
from targets.local.s3_server import S3Server
from targets.reporter import SILENT, Reporter

# Set for an update of a stack whose checkpoint was restored from an earlier copy.
RESTORED_VARIABLE = "SLIPWAY_STATE_RESTORED"


def require_unclaimed(site: Site) -> None:
    """Refuses a new stack if its resources exist, since they may be serving for a stack that was moved or renamed."""
    # A restored checkpoint can be older than the stack's own claim.
    if not os.environ.get(RESTORED_VARIABLE) and host_for(site).updates.is_claimed(site):
        raise RefusedError(
            f"{site.submission_id} is already here, made by a stack that was moved to another backend, renamed or "
            f"lost. Use that stack. If there is none, `slipway gc --remove {site.submission_id}` clears it."
        )


def claim_prefix(site: Site, role: Role) -> None:
    host_for(site).updates.prepare_bucket(site, role)
    s3_prefixes.claim(site, role)


def lease_artifact(artifact: SharedArtifact, reporter: Reporter) -> None:
    """Leases a shared artifact. The stack's prefix then holds only its marker, which keeps its name its own."""
    claim_prefix(artifact.site, "model")
    host_for(artifact.site).updates.prepare_bucket(artifact.site, artifact.role)
    artifact.lease.take(reporter)


def release_artifact(artifact: SharedArtifact, reporter: Reporter) -> None:
    host_for(artifact.site).cleanup.stop_shared_build(artifact.site, artifact.digest)
    artifact.release(reporter)
    reclaim_space(artifact.site)


def remove_artifact(site: Site, role: Role, digest: str) -> None:
    host_for(site).cleanup.remove_artifact(site, digest)
    s3_prefixes.clear_artifact(site, role, digest)
    reclaim_space(site)


def remove_stack(site: Site) -> None:
    """Removes all of the stack except its journal. Its workloads stop first, so that none writes to S3 afterwards."""
    host = host_for(site)
    require_not_member(site, host.channels.states(site), "destroyed")
    host.cleanup.stop_workloads(site)
    with suppress(SlipwayError):  # another stack's update may have listed it again while its route was still there
        leave_arenas(site)
    if next((events := events_store(site)).entries(), None):
        events.clear()
    shared_resources.release_all(site, SILENT)
    for role in s3_prefixes.ROLES:
        s3_prefixes.release(site, role)
    reclaim_space(site)
    capacity.release(site)
    stack_journal(site).record_teardown()
    host.cleanup.remove_remains(site)


def reclaim_space(site: Site) -> None:
    if site.uses_builtin_s3:
        S3Server(site.local_home).empty_trash()
