"""Changes live InferenceServices during an update: stops and resumes revisions, and carries replica counts over."""

import time
from collections import Counter
from collections.abc import Iterable

from stack_state.site import Site
from targets.kubernetes.client import conditions
from targets.kubernetes.client.api import Api
from targets.kubernetes.manifests import scaling
from targets.kubernetes.naming import ENGINE, PART, Manifest, Owner
from targets.kubernetes.rollout import diagnosis
from targets.kubernetes.rollout.engines import workload as engine_workload
from targets.kubernetes.rollout.workloads import Workload
from targets.leases import engines as leases
from targets.reporter import Reporter

# This annotation of an InferenceService names the revision or engine that it was stopped to make room for.
_STOPPED_FOR = "slipway/stopped-for"


def restart_failed_pods(service: Workload) -> None:
    """Deletes failed pods. Their cause may be fixed by now, and the kubelet backs off for up to five minutes."""
    for pod in service.pods():
        if not conditions.is_ready(pod) and diagnosis.diagnose_pod(pod, []).state == "failed":
            service.api.delete(pod)


def resume(service: Workload) -> bool:
    """Restarts a stopped InferenceService. Returns whether it had been stopped to make room for another revision."""
    found = service.get()
    if found is None or not conditions.is_stopped(found):
        return False
    service.api.annotate(service.kind, service.name, {conditions.STOP_ANNOTATION: None, _STOPPED_FOR: None})
    return _STOPPED_FOR in found["metadata"]["annotations"]


def make_room(api: Api, site: Site, newcomer: str) -> list[str]:
    """Stops whatever holds weights for this stack alone, but for the revision or engine `newcomer`. Returns the names.

    Their objects stay, so that a failed update can go back.
    """
    sole = [name for name, each in leases.held_by(site).items() if len(each.holders) == 1]
    others = [each["metadata"]["name"] for each in weight_holders(api, site, newcomer, sole)]
    for name in others:
        api.annotate("InferenceService", name, {conditions.STOP_ANNOTATION: "true", _STOPPED_FOR: newcomer})
    return others


def stopped_for(api: Api, site: Site, newcomer: str) -> list[Workload]:
    return [
        Workload(api, "InferenceService", each["metadata"]["name"])
        for each in weight_holders(api, site, newcomer)
        if each["metadata"].get("annotations", {}).get(_STOPPED_FOR) == newcomer
    ]


def weight_holders(api: Api, site: Site, newcomer: str, engines: Iterable[str] | None = None) -> list[Manifest]:
    """Lists the stack's engines, or these of them, and its revisions that have none. It leaves `newcomer` out."""
    names = [name for name in (leases.held_by(site) if engines is None else engines) if name != newcomer]
    found = [each for name in names if (each := engine_workload(api, name).get())]
    revisions = other_revisions(api, Owner.from_site(site), newcomer)
    return found + [each for each in revisions if ENGINE not in each["metadata"]["labels"]]


def most_ready_replicas(api: Api, services: list[Manifest]) -> int:
    pods = (Workload(api, "InferenceService", each["metadata"]["name"]).pods() for each in services)
    return max((sum(map(conditions.is_ready, each)) for each in pods), default=0)


def serving_replicas(api: Api, owner: Owner, revision: str) -> int:
    """Returns the largest number of ready replicas that any other revision of the stack has."""
    found = api.find("Pod", f"{owner.selector(component='predictor')},{PART}!={revision}")
    ready = Counter(pod["metadata"]["labels"][PART] for pod in found if conditions.is_ready(pod))
    return max(ready.values(), default=0)


def raise_min_replicas(service: Workload, replicas: int) -> int | None:
    """Raises minReplicas to `replicas` until `restore_min_replicas`. Returns the new minimum, if it was raised.

    Scaling the Deployment would not last: the autoscaler sees no load until the route moves to this revision.
    """
    found = service.get()
    if found is None or scaling.is_knative(found):
        return None
    predictor = found["spec"]["predictor"]
    if (wanted := min(replicas, int(predictor["maxReplicas"]))) <= predictor["minReplicas"]:
        return None
    _set_minimum(service, wanted)
    return wanted


def restore_min_replicas(service: Workload, minimum: int, delay: float, reporter: Reporter) -> None:
    """Lowers minReplicas again, once the autoscaler's metrics have had time to show the traffic."""
    found = service.get()
    if found is None or (held := found["spec"]["predictor"]["minReplicas"]) <= minimum:
        return
    reporter.report(f"keeping {held} replicas for {delay:g} s, until the autoscaler has seen the traffic")
    until = time.monotonic() + delay
    while time.monotonic() < until:
        reporter.pause(0.2)
    _set_minimum(service, minimum)


def _set_minimum(service: Workload, replicas: int) -> None:
    service.api.patch(service.kind, service.name, {"spec": {"predictor": {"minReplicas": replicas}}})


def replica_counts(api: Api, owner: Owner, revision: str) -> tuple[int, int] | None:
    """Returns how many of the revision's replicas are ready, and how many its settings or its autoscaler want."""
    for service in api.find("InferenceService", owner.selector(part=revision)):
        pods = Workload(api, "InferenceService", service["metadata"]["name"]).pods()
        active = [pod for pod in pods if conditions.is_active(pod)]
        return sum(map(conditions.is_ready, active)), max(service["spec"]["predictor"]["minReplicas"], len(active))
    return None


def other_revisions(api: Api, owner: Owner, revision: str) -> list[Manifest]:
    found = api.find("InferenceService", f"{owner.selector()},{PART}!={revision}")
    return [each for each in found if not each["metadata"].get("deletionTimestamp")]
