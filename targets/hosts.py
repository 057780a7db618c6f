"""The one place where a host is chosen."""

from submission.platform import Platform
from targets.host import Host
from targets.site import Site


def host_of(place: Platform | Site) -> Host:
    """Only the chosen one is imported, since a cluster's clients are slow to load."""
    if place.target == "kubernetes":
        from targets.kubernetes.host import KubernetesHost

        return KubernetesHost()
    from targets.local.host import LocalHost

    return LocalHost()
