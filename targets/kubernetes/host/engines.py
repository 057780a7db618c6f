"""The shared engines that run on a cluster."""

from contextlib import suppress
from typing import TYPE_CHECKING

from stack_state.site import Site
from submission.errors import SlipwayError
from submission.plan import Plan
from submission.settings.spares import SparePool
from targets.host import Spare
from targets.kubernetes.client import conditions, port_forward
from targets.kubernetes.client.connection import connect, connect_unless_gone
from targets.kubernetes.manifests import scaling
from targets.kubernetes.manifests.pods import PORT
from targets.kubernetes.naming import ANY_SUBMISSION, Owner
from targets.kubernetes.rollout import engines
from targets.kubernetes.rollout import spares as cluster_spares

if TYPE_CHECKING:
    from targets.usage import EngineLoad


def names(site: Site) -> list[str]:
    return engines.names(connect(site))


def load(site: Site, name: str) -> "EngineLoad":
    from targets.usage import EngineLoad

    api, found = connect(site), EngineLoad()
    ready = list(filter(conditions.is_ready, engines.workload(api, name).pods()))
    for pod in ready:
        # A viewer may not forward ports, and sees only how many pods are ready.
        with suppress(SlipwayError), port_forward.forward_to_pod(api, pod["metadata"]["name"], PORT) as origin:
            found.add_replica(origin)
    found.ready_replicas = len(ready)
    return found


def unshared_gpus(site: Site) -> int:
    services, own = connect(site).find("InferenceService", ANY_SUBMISSION), Owner.from_site(site)
    return sum(scaling.max_gpus(each) for each in services if not (own.owns(each) or conditions.is_stopped(each)))


def resize(site: Site, name: str) -> None:
    if api := connect_unless_gone(site):
        engines.resize(api, site, name)


def remove(site: Site, name: str) -> None:
    if api := connect_unless_gone(site):
        engines.remove(api, name)


def require_room(site: Site, plan: Plan) -> None:
    """Does nothing, since a cluster may add a node for a pod that waits."""


def spares(site: Site) -> list[Spare]:
    api = connect_unless_gone(site)
    return cluster_spares.list_spares(api) if api else []


def keep_as_spare(site: Site, name: str, pool: SparePool) -> bool:
    api = connect_unless_gone(site)
    return bool(api and engines.keep_as_spare(api, name, pool))


def remove_spare(site: Site, name: str) -> None:
    cluster_spares.remove_spare(connect(site), name)
