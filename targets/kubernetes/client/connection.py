"""Connects to a stack's cluster and refuses any other, since there all of the stack's objects would seem gone."""

import os

from stack_state.site import Site
from submission.errors import RefusedError
from submission.platform import Platform
from targets.kubernetes.client.api import Api, ApiError, NoClusterError

# This is Pulumi's own switch for the stacks of a cluster that no longer exists.
GONE_VARIABLE = "PULUMI_K8S_DELETE_UNREACHABLE"


def platform_api(platform: Platform) -> Api:
    return Api(platform.namespace, platform.cluster.context)


def read_cluster_uid(api: Api) -> str:
    """Returns the uid of kube-system, which identifies the cluster whatever the user's kubeconfig calls it."""
    system = api.read("/api/v1/namespaces/kube-system")
    if system is None:
        raise ApiError(f"{api.configuration.host} has no kube-system namespace, so it is not a Kubernetes cluster.")
    return str(system["metadata"]["uid"])


def connect(site: Site) -> Api:
    api = Api(str(site.namespace), site.context)
    if site.cluster and (found := read_cluster_uid(api)) != site.cluster:
        raise RefusedError(
            f"{site.submission_id} lives in the cluster {site.cluster}, but the kubeconfig leads to {found} at "
            f"{api.configuration.host}. Switch to the right context. If its cluster is gone for good, destroy it with "
            f"KUBECONFIG={os.devnull} {GONE_VARIABLE}=true."
        )
    return api


def connect_unless_gone(site: Site) -> Api | None:
    """Connects, or returns None if there is no cluster and the user has said that it is gone for good.

    Another cluster is refused even with `GONE_VARIABLE`, since Pulumi's plugin would delete by name in it.
    """
    try:
        return connect(site)
    except NoClusterError:
        if os.environ.get(GONE_VARIABLE) == "true":
            return None
        raise
