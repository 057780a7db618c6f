"""What a stack's owners do, on whichever host it lives."""

import os

from submission.errors import RefusedError
from submission.spec import Role
from targets import capacity, ownership
from targets.channels import must_be_free
from targets.hosts import host_of
from targets.local.s3_server import S3Server
from targets.site import Site

# Set for an update of a stack whose checkpoint was restored from an earlier copy.
RESTORED_VARIABLE = "SLIPWAY_STATE_RESTORED"


def claim_stack(site: Site) -> None:
    """A new stack takes over nothing: what is there may be serving for a stack that was moved or renamed."""
    # A restored checkpoint can be older than the stack's own claim.
    if not os.environ.get(RESTORED_VARIABLE) and host_of(site).is_occupied(site):
        raise RefusedError(
            f"{site.submission_id} is already here, made by a stack that was moved to another backend, renamed or "
            f"lost. Use that stack. If there is none, `slipway gc --remove {site.submission_id}` clears it."
        )


def claim_prefix(site: Site, role: Role) -> None:
    host_of(site).prepare(site, role)
    ownership.claim(site, role)


def remove_artifact(site: Site, role: Role, digest: str) -> None:
    host_of(site).sweep_artifact(site, digest)
    ownership.clear_artifact(site, role, digest)
    _reclaim_space(site)


def remove_stack(site: Site) -> None:
    """Removes everything of the stack's but its journal: first what might still write, then what was written."""
    host = host_of(site)
    must_be_free(site, host.tables(site), "destroyed")
    host.sweep(site)
    for role in ownership.ROLES:
        ownership.release(site, role)
    _reclaim_space(site)
    capacity.release(site)
    site.journal().tear_down(site.submission_id)
    host.release(site)


def _reclaim_space(site: Site) -> None:
    if site.has_own_s3_server:
        S3Server(site.local_home).empty_trash()
