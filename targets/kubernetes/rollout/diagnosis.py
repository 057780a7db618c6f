"""Decides from a workload, its pods and their events whether it is done, waiting or failed."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from submission.errors import RefusedError
from targets.kubernetes.client.conditions import condition, container_statuses, is_active, is_ready, is_stopped, phase
from targets.kubernetes.manifests.build import CONTAINER
from targets.kubernetes.manifests.engine import DOWNLOADER
from targets.kubernetes.naming import Manifest

INITIALIZER = "storage-initializer"
DOWNLOADERS = (INITIALIZER, DOWNLOADER)

# KServe also reports ReconcileFailed for a conflict between two of its own writes, which it resolves at once.
_RECONCILE_GRACE_SECONDS = 30
_BAD_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_BAD_SETUP = ("CreateContainerConfigError", "CreateContainerError")
_TRANSIENT = re.compile(r"toomanyrequests|QPS exceeded|timeout|timed out|deadline exceeded|connection reset", re.I)
_NEVER_ADMITTED = re.compile(r"violates PodSecurity|serviceaccount .* not found|denied the request|is invalid")


@dataclass(frozen=True)
class LogSource:
    pod: str
    container: str
    previous: bool = False
    # The container's termination message, which is shown if the log cannot be read.
    fallback: str = ""


@dataclass(frozen=True)
class Health:
    """The state of a Job, an InferenceService or a pod, with a phrase that describes it to the user."""

    state: Literal["done", "waiting", "failed"]
    text: str
    log: LogSource | None = None
    # The container exited with `RefusedError`'s code, so a retry cannot help.
    refused: bool = False
    timed_out: bool = False
    # No node or no quota has room for a pod.
    lacks_room: bool = False
    # A `waiting` state counts as a failure once it has lasted this long.
    grace_seconds: float | None = None


NOT_RECONCILED = Health("waiting", "KServe has not picked the service up yet")


def diagnose_endpoint(service: Manifest, pods: list[Manifest], events: list[Manifest]) -> Health:
    pods = [pod for pod in pods if not pod["metadata"].get("deletionTimestamp")]
    predictor = service["spec"]["predictor"]
    wanted, ready = predictor.get("minReplicas", 1), sum(map(is_ready, pods))
    # PredictorReady is enough: Ready also needs KServe's own ingress, which Slipway does not use.
    is_called_ready = any(condition(service, kind).get("status") == "True" for kind in ("PredictorReady", "Ready"))
    if is_stopped(service):
        return Health("waiting", "it is stopped")
    if is_called_ready and ready >= wanted:
        return Health("done", f"{ready} of {max(wanted, ready)} pods are ready")
    # While other pods serve, a pod that was evicted earlier does not mean that its replacement will fail.
    results = [diagnose_pod(pod, events) for pod in pods if not is_ready(pod) and (is_active(pod) or not ready)]
    if failure := _first_failure(results) or _kserve_rejection(service, events):
        return failure
    if (stuck := condition(service, "PredictorReady")).get("reason") == "ReconcileFailed":
        text = _join("KServe cannot make its objects", stuck.get("message"))
        return Health("waiting", text, grace_seconds=_RECONCILE_GRACE_SECONDS)
    if results and wanted > 1:
        return replace(results[0], text=f"{ready} of {wanted} pods are ready, and {results[0].text}")
    if results:
        return results[0]
    if not service.get("status"):
        return NOT_RECONCILED
    unready = condition(service, "PredictorReady") or condition(service, "Ready")
    detail = unready.get("message") or unready.get("reason")
    text = f"{ready} of {wanted} pods are ready" if ready < wanted else "KServe has not yet called the service ready"
    return _pod_creation_failure(service, events) or Health("waiting", _join(text, detail))


def diagnose_deployment(deployment: Manifest, pods: list[Manifest], events: list[Manifest]) -> Health:
    """Only the pods with the current image count, since one that an undone change has left may never start."""
    status, wanted = deployment.get("status", {}), deployment["spec"]["replicas"]
    counts = {status.get(key) for key in ("replicas", "updatedReplicas", "readyReplicas")}
    if status.get("observedGeneration") == deployment["metadata"]["generation"] and counts == {wanted}:
        return Health("done", f"{wanted} pods are ready")
    image = deployment["spec"]["template"]["spec"]["containers"][0]["image"]
    starting = [pod for pod in pods if is_active(pod) and not is_ready(pod)]
    results = [diagnose_pod(pod, events) for pod in starting if pod["spec"]["containers"][0]["image"] == image]
    waiting = Health("waiting", f"{status.get('updatedReplicas', 0)} of {wanted} pods are up to date")
    return _first_failure(results) or next(iter(results), None) or _pod_creation_failure(deployment, events) or waiting


def diagnose_job(job: Manifest, pods: list[Manifest], events: list[Manifest]) -> Health:
    if condition(job, "Complete").get("status") == "True":
        ran = [LogSource(pod["metadata"]["name"], CONTAINER) for pod in pods if phase(pod) == "Succeeded"]
        return Health("done", "the Job is complete", ran[0] if ran else None)
    pods = sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], reverse=True)
    results = [diagnose_pod(pod, events) for pod in pods]
    failed = condition(job, "Failed") or condition(job, "FailureTarget")
    if failed.get("reason") == "DeadlineExceeded":
        seconds = job["spec"]["activeDeadlineSeconds"]
        return Health("failed", f"it did not finish within {seconds} s (cluster.deadlines.build)", timed_out=True)
    if failed:
        return _first_failure(results) or Health("failed", failed.get("message", "the Job failed"))
    if not pods:
        return _pod_creation_failure(job, events) or Health("waiting", "Kubernetes has not made the Job's pod yet")
    newest = results[0]
    # The Job decides whether a pod that ended is tried again, but a retry cannot fix a refusal or a memory limit.
    if phase(pods[0]) == "Failed" and not (newest.refused or _was_oom_killed(pods[0])):
        return Health("waiting", f"an attempt failed, and the Job may try again: {newest.text}")
    return newest


def diagnose_pod(pod: Manifest, events: list[Manifest]) -> Health:
    """Diagnoses a build's pod, or a predictor's pod that is not ready. The result is never `done`."""
    status, name = pod.get("status", {}), pod["metadata"]["name"]
    if phase(pod) == "Failed" and status.get("reason"):
        return Health("failed", _join(f"its node ended pod {name} ({status['reason']})", status.get("message")))
    if failure := _first_failure([_container_failure(pod, container) for container in container_statuses(pod)]):
        return failure
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        return Health("waiting", _join("no node can take the pod yet", scheduled.get("message")), lacks_room=True)
    for container in sorted(container_statuses(pod), key=lambda each: each["name"] in DOWNLOADERS):
        if "running" in container.get("state", {}):
            doing = "downloading the artifacts" if container["name"] in DOWNLOADERS else "running"
            return Health("waiting", f"the pod is {doing}", LogSource(name, container["name"]))
    latest = _latest_event(events, lambda about: about.get("uid") == pod["metadata"]["uid"])
    return Health("waiting", _join("the pod is starting", latest.get("message")))


def _container_failure(pod: Manifest, container: Manifest) -> Health | None:
    """Returns the container's failure if that is permanent, or None."""
    state = container.get("state", {})
    reason, message = (state.get("waiting", {}).get(key, "") for key in ("reason", "message"))
    if reason in _BAD_IMAGE and not _TRANSIENT.search(message):
        remedy = "Check the platform's image, build_image and cluster.image_pull_secrets."
        return Health("failed", f"the image {container['image']} cannot be pulled: {message.rstrip('.')}. {remedy}")
    if reason in _BAD_SETUP and not _TRANSIENT.search(message):
        return Health("failed", f"{container['name']} cannot be set up: {message}. Run `slipway doctor`.")
    # A container that dies late in loading restarts at once and is nearly always seen running, so `lastState` counts.
    ended = state.get("terminated") or (not container.get("ready") and container.get("lastState", {}).get("terminated"))
    if not ended or (ended["exitCode"] == 0 and reason != "CrashLoopBackOff"):
        return None
    log = LogSource(pod["metadata"]["name"], container["name"], "terminated" not in state, ended.get("message", ""))
    if ended.get("reason") == "OOMKilled":
        return Health("failed", _out_of_memory_message(pod, container["name"]), log)
    refused = ended["exitCode"] == RefusedError.exit_code and container["name"] != INITIALIZER
    # One crash may be bad luck, and the kubelet tries again at once.
    crashes = container.get("restartCount", 0) + ("running" not in state)
    if not (refused or crashes > 1 or phase(pod) == "Failed"):
        return None
    if container["name"] in DOWNLOADERS:
        who = "KServe" if container["name"] == INITIALIZER else "its pod"
        return Health("failed", f"{who} could not download the artifacts", log)
    how = "exited" if refused or phase(pod) == "Failed" else "keeps crashing, last"
    return Health("failed", f"{container['name']} {how} with code {ended['exitCode']}", log, refused)


def _out_of_memory_message(pod: Manifest, name: str) -> str:
    containers = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
    spec = next(each for each in containers if each["name"] == name)
    limit = spec.get("resources", {}).get("limits", {}).get("memory", "its node's memory")
    settings = {INITIALIZER: "the limit in KServe's ClusterStorageContainer", CONTAINER: "cluster.build.memory_gib"}
    setting = settings.get(name, "memory_gib of the serving class")
    return f"{name} ran out of memory and was killed at {limit}. Raise {setting}"


def _was_oom_killed(pod: Manifest) -> bool:
    endings = (container.get("state", {}).get("terminated", {}) for container in container_statuses(pod))
    return any(ended.get("reason") == "OOMKilled" for ended in endings)


def _kserve_rejection(service: Manifest, events: list[Manifest]) -> Health | None:
    model = service.get("status", {}).get("modelStatus", {})
    if model.get("transitionStatus") == "InvalidSpec":
        return Health("failed", _join("KServe rejected the service", model.get("lastFailureInfo", {}).get("message")))
    latest = _latest_event(events, lambda about: about.get("uid") == service["metadata"]["uid"])
    if latest.get("reason") == "ServerlessModeRejected":
        return Health("failed", "the platform has cluster.mode: knative, but KServe finds no Knative in the cluster")
    unready = condition(service, "PredictorReady")
    if unready.get("reason") == "RevisionFailed":
        return Health("failed", _join("Knative gave the revision up", unready.get("message")))
    return None


def _pod_creation_failure(parent: Manifest, events: list[Manifest]) -> Health | None:
    """Explains why a controller could not create a pod. Only a quota is worth waiting for."""
    name, since = parent["metadata"]["name"], parent["metadata"]["creationTimestamp"]
    refusals = [event for event in events if event.get("reason") == "FailedCreate" and _event_time(event) >= since]
    replica_sets = f"{name}-" if parent.get("kind") == "Deployment" else f"{name}-predictor-"
    latest = _latest_event(refusals, lambda about: about["name"] == name or about["name"].startswith(replica_sets))
    if not latest:
        return None
    if _NEVER_ADMITTED.search(latest["message"]):
        return Health("failed", f"the cluster refuses its pod: {latest['message']}. Run `slipway doctor`.")
    return Health("waiting", f"its pod cannot be made yet: {latest['message']}", lacks_room=True)


def _first_failure(results: list[Any]) -> Health | None:
    return next((each for each in results if each and each.state == "failed"), None)


def _latest_event(events: list[Manifest], is_about: Any) -> Manifest:
    return max((event for event in events if is_about(event["involvedObject"])), key=_event_time, default={})


def _event_time(event: Manifest) -> str:
    return str(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])


def _join(text: str, detail: str | None) -> str:
    return f"{text}: {detail}" if detail else text
