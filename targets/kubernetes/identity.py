"""Which cluster a kubeconfig leads to. In another cluster everything would seem to be gone, so that is refused."""

import os

from stack_state.site import Site
from submission.errors import RefusedError
from submission.platform import Platform
from targets.kubernetes.api import Api, ApiError, NoClusterError

# Pulumi's own switch for the stacks of a cluster that no longer exists.
GONE_VARIABLE = "PULUMI_K8S_DELETE_UNREACHABLE"


def api_of(platform: Platform) -> Api:
    return Api(platform.namespace, platform.cluster.context)


def cluster_identity(platform: Platform) -> str:
    """The same for everyone, whatever their kubeconfig calls the cluster and however it reaches it."""
    return identity_of(api_of(platform))


def identity_of(api: Api) -> str:
    system = api.read("/api/v1/namespaces/kube-system")
    if system is None:
        raise ApiError(f"{api.configuration.host} has no kube-system namespace, so it is not a Kubernetes cluster.")
    return str(system["metadata"]["uid"])


def connect(site: Site) -> Api:
    api = Api(str(site.namespace), site.context)
    if site.cluster and (found := identity_of(api)) != site.cluster:
        raise RefusedError(
            f"{site.submission_id} lives in the cluster {site.cluster}, but the kubeconfig leads to {found} at "
            f"{api.configuration.host}. Switch to the right context. If its cluster is gone for good, destroy it with "
            f"KUBECONFIG={os.devnull} {GONE_VARIABLE}=true."
        )
    return api


def connect_to_remove(site: Site) -> Api | None:
    """None where no cluster can be had, and the user has said that the stack's is gone.

    Pulumi's plugin deletes by name in whichever cluster answers, whatever that variable says.
    """
    try:
        return connect(site)
    except NoClusterError:
        if os.environ.get(GONE_VARIABLE) == "true":
            return None
        raise
