"""What is done to declared objects between one `up` and the next: repairs, and taking turns on a full cluster."""

import time
from collections import Counter
from http import HTTPStatus

from http_support.headers import CHANNEL_HEADER
from stack_state.site import Site
from storage.manifest import find_damage
from storage.store import Store
from submission.channel import ReplicaBounds
from submission.errors import SlipwayError
from submission.settings.serving import REVISION_HEADER
from targets.builds import artifact_fingerprint
from targets.kubernetes import diagnosis, scaling
from targets.kubernetes.api import Api, ApiError
from targets.kubernetes.naming import PART, Manifest, Owner
from targets.kubernetes.ownership import remove_object
from targets.kubernetes.reach import reach
from targets.kubernetes.waiting import Watched, await_job
from targets.reporter import Reporter

# On a Job: the fingerprint of what it built.
_BUILT = "slipway/built"
# On an InferenceService: the revision that it was stopped to make room for.
_MADE_ROOM_FOR = "slipway/stopped-for"
# Each node and each replica of an ingress learns of a switch by itself.
_ANSWERS_IN_A_ROW = 5


def finish_build(job: Watched, manifest: Manifest, store: Store, reporter: Reporter) -> str:
    """Follows the Job, which is run again if what it built has changed since. Returns the artifact's fingerprint."""
    found = job.get()
    if found and _is_outdated(found, store):
        reporter.report("the artifact is not as it was built, so the Job runs again")
        remove_object(job.api, found)
        found = None
    if found is None:
        job.api.create(manifest)
    await_job(job, reporter)
    if problem := find_damage(store):
        raise SlipwayError(
            f"The build {job.name} succeeded, but in {store.uri} {problem}. "
            "Check that cluster.s3_endpoint and s3.endpoint lead to the same store."
        )
    built = artifact_fingerprint(store)
    job.api.annotate("Job", job.name, {_BUILT: built})
    return built


def make_way_for(api: Api, job: Manifest) -> None:
    """A killed `up` can leave a Job that state does not know, and its pod cannot be changed by taking it over."""
    found = api.get("Job", job["metadata"]["name"])
    if found is None or _BUILT in found["metadata"].get("annotations", {}):
        return
    try:
        api.patch("Job", job["metadata"]["name"], {"spec": job["spec"]}, dry_run=True)
    except ApiError as error:
        if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
            raise
        remove_object(api, found)


def _is_outdated(job: Manifest, store: Store) -> bool:
    if diagnosis.condition(job, "Complete").get("status") != "True":
        return False
    built = job["metadata"].get("annotations", {}).get(_BUILT)
    return built != artifact_fingerprint(store) if built else find_damage(store) is not None


def restart_failed_pods(service: Watched) -> None:
    """Their cause may have been mended since, and the kubelet would wait up to five minutes to find out."""
    for pod in service.pods():
        if not diagnosis.is_ready(pod) and diagnosis.of_pod(pod, []).state == "failed":
            service.api.delete(pod)


def resume(service: Watched) -> bool:
    """Whether it had been stopped to make room for another revision."""
    found = service.get()
    if found is None or not diagnosis.is_stopped(found):
        return False
    service.api.annotate(service.kind, service.name, {diagnosis.STOP: None, _MADE_ROOM_FOR: None})
    return _MADE_ROOM_FOR in found["metadata"]["annotations"]


def stop_others(api: Api, owner: Owner, revision: str) -> list[str]:
    """Frees the GPUs of the stack's other revisions. Their objects stay, so that a failed update can go back."""
    others = [each["metadata"]["name"] for each in other_revisions(api, owner, revision)]
    for name in others:
        api.annotate("InferenceService", name, {diagnosis.STOP: "true", _MADE_ROOM_FOR: revision})
    return others


def stopped_for(api: Api, owner: Owner, revision: str) -> list[Watched]:
    return [
        Watched(api, "InferenceService", each["metadata"]["name"])
        for each in other_revisions(api, owner, revision)
        if each["metadata"].get("annotations", {}).get(_MADE_ROOM_FOR) == revision
    ]


def ready_elsewhere(api: Api, owner: Owner, revision: str) -> int:
    """How many replicas serve, of the largest of the stack's other revisions."""
    found = api.find("Pod", f"{owner.selector(component='predictor')},{PART}!={revision}")
    return max(Counter(pod["metadata"]["labels"][PART] for pod in found if diagnosis.is_ready(pod)).values(), default=0)


def start_as_large(service: Watched, replicas: int) -> int | None:
    """Raises its minimum to that of the revision it replaces, until `settle`. Returns the new one, if it was raised.

    Scaling its Deployment would not last: the autoscaler sees no load until the switch.
    """
    found = service.get()
    if found is None or scaling.is_knative(found):
        return None
    predictor = found["spec"]["predictor"]
    if (wanted := min(replicas, int(predictor["maxReplicas"]))) <= predictor["minReplicas"]:
        return None
    _set_minimum(service, wanted)
    return wanted


def settle(service: Watched, minimum: int, seconds: float, reporter: Reporter) -> None:
    """Hands a raised minimum back to the autoscaler, once its metrics have had time to show the traffic."""
    found = service.get()
    if found is None or (held := found["spec"]["predictor"]["minReplicas"]) <= minimum:
        return
    reporter.report(f"keeping {held} replicas for {seconds:g} s, until the autoscaler has seen the traffic")
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        reporter.pause(0.2)
    _set_minimum(service, minimum)


def set_bounds(service: Watched, bounds: ReplicaBounds) -> None:
    predictor = {"minReplicas": bounds.min, "maxReplicas": bounds.effective_max}
    service.api.patch(service.kind, service.name, {"spec": {"predictor": predictor}})


def _set_minimum(service: Watched, replicas: int) -> None:
    service.api.patch(service.kind, service.name, {"spec": {"predictor": {"minReplicas": replicas}}})


def replicas(api: Api, owner: Owner, revision: str) -> tuple[int, int] | None:
    """How many of the revision's are ready, and how many its settings or its autoscaler want."""
    for service in api.find("InferenceService", owner.selector(part=revision)):
        pods = Watched(api, "InferenceService", service["metadata"]["name"]).pods()
        living = [pod for pod in pods if diagnosis.is_living(pod)]
        return sum(map(diagnosis.is_ready, living)), max(service["spec"]["predictor"]["minReplicas"], len(living))
    return None


def other_revisions(api: Api, owner: Owner, revision: str) -> list[Manifest]:
    found = api.find("InferenceService", f"{owner.selector()},{PART}!={revision}")
    return [each for each in found if not each["metadata"].get("deletionTimestamp")]


def await_switch(site: Site, url: str, revision: str, seconds: float, reporter: Reporter) -> None:
    """Waits until `url` leads to `revision`. The readiness route needs no API key, and generates nothing."""
    deadline, good, last = time.monotonic() + seconds, 0, None
    while good < _ANSWERS_IN_A_ROW:
        problem = probe(site, url, revision)
        good = 0 if problem else good + 1
        if problem and time.monotonic() > deadline:
            raise SlipwayError(
                f"{url} did not lead to revision {revision} within {seconds:g} s (route.probe_seconds): {problem}. "
                "Check the host's DNS, certificate and ingress class. If only the cluster can reach it, set "
                "cluster.reach: port-forward."
            )
        if problem and problem != last:
            reporter.report(f"waiting: {(last := problem)}")
        reporter.pause(0.5 if problem else 0.1)


def probe(site: Site, url: str, revision: str, seconds: float = 30) -> str | None:
    """What is wrong with the answer, over a new connection. A channel has no `revision`."""
    import requests  # every command on a cluster loads this module, and few need it

    try:
        with reach(site, url) as address, requests.Session() as session:
            session.trust_env = address == url  # a proxy of the user's cannot reach our end of a tunnel
            headers = {} if revision else {CHANNEL_HEADER: site.submission_id}
            ready = address.removesuffix(":predict")
            response = session.get(ready, headers=headers, timeout=seconds, allow_redirects=False)
    except requests.RequestException as error:
        return f"it cannot be reached ({type(error).__name__})"
    except SlipwayError as error:
        if isinstance(error, ApiError) and not error.may_pass:
            raise
        return str(error).rstrip(".")
    if response.status_code != HTTPStatus.OK:
        return f"it answers {response.status_code}"
    found = response.headers.get(REVISION_HEADER)
    return None if revision in (found, "") else f"it is answered by revision {found or 'none'}"
