"""Chooses the host for a target."""

from stack_state.site import Site
from submission.platform import Platform
from targets.host import Host


def host_for(settings: Platform | Site) -> Host:
    """Imports only the chosen host, since a cluster's clients are slow to load."""
    if settings.target == "kubernetes":
        from targets.kubernetes.host import HOST
    else:
        from targets.local.host import HOST
    return HOST
