"""What the state of a Job or an InferenceService, its pods and their events amounts to. Any status may be missing."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from submission.errors import RefusedError
from targets.kubernetes.build import CONTAINER
from targets.kubernetes.naming import Manifest

STOP = "serving.kserve.io/stop"
DOWNLOADER = "storage-initializer"

# KServe reports a conflict between two of its own writes in the same way, and mends that at once.
_RECONCILE_SECONDS = 30
_BAD_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_BAD_SETUP = ("CreateContainerConfigError", "CreateContainerError")
_MAY_PASS = re.compile(r"toomanyrequests|QPS exceeded|timeout|timed out|deadline exceeded|connection reset", re.I)
_NEVER_ADMITTED = re.compile(r"violates PodSecurity|serviceaccount .* not found|denied the request|is invalid")


@dataclass(frozen=True)
class Log:
    pod: str
    container: str
    previous: bool = False
    # The kubelet's copy of the last lines, for when the log cannot be read.
    fallback: str = ""


@dataclass(frozen=True)
class Finding:
    state: Literal["done", "waiting", "failed"]
    text: str
    log: Log | None = None
    refused: bool = False
    late: bool = False
    # Of one that is waiting: it is a failure once it has lasted for so many seconds.
    patience: float | None = None


UNSEEN = Finding("waiting", "KServe has not picked the service up yet")


def of_endpoint(service: Manifest, pods: list[Manifest], events: list[Manifest]) -> Finding:
    pods = [pod for pod in pods if not pod["metadata"].get("deletionTimestamp")]
    predictor = service["spec"]["predictor"]
    wanted, ready = predictor.get("minReplicas", 1), sum(map(is_ready, pods))
    # Ready also needs KServe's own ingress, which Slipway does not use.
    admitted = any(condition(service, kind).get("status") == "True" for kind in ("PredictorReady", "Ready"))
    if is_stopped(service):
        return Finding("waiting", "it is stopped")
    if admitted and ready >= wanted:
        return Finding("done", f"{ready} of {max(wanted, ready)} pods are ready")
    # Beside pods that serve, one that its node ended some time ago says nothing of the next.
    findings = [of_pod(pod, events) for pod in pods if not is_ready(pod) and (is_living(pod) or not ready)]
    if failure := _first_failure(findings) or _rejection(service, events):
        return failure
    if (stuck := condition(service, "PredictorReady")).get("reason") == "ReconcileFailed":
        text = _with("KServe cannot make its objects", stuck.get("message"))
        return Finding("waiting", text, patience=_RECONCILE_SECONDS)
    if findings and wanted > 1:
        return replace(findings[0], text=f"{ready} of {wanted} pods are ready, and {findings[0].text}")
    if findings:
        return findings[0]
    if not service.get("status"):
        return UNSEEN
    unready = condition(service, "PredictorReady") or condition(service, "Ready")
    detail = unready.get("message") or unready.get("reason")
    text = f"{ready} of {wanted} pods are ready" if ready < wanted else "KServe has not yet called the service ready"
    return _not_created(service, events) or Finding("waiting", _with(text, detail))


def of_job(job: Manifest, pods: list[Manifest], events: list[Manifest]) -> Finding:
    if condition(job, "Complete").get("status") == "True":
        ran = [Log(pod["metadata"]["name"], CONTAINER) for pod in pods if _phase(pod) == "Succeeded"]
        return Finding("done", "the Job is complete", ran[0] if ran else None)
    pods = sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], reverse=True)
    findings = [of_pod(pod, events) for pod in pods]
    failed = condition(job, "Failed") or condition(job, "FailureTarget")
    if failed.get("reason") == "DeadlineExceeded":
        seconds = job["spec"]["activeDeadlineSeconds"]
        return Finding("failed", f"it did not finish within {seconds} s (cluster.deadlines.build)", late=True)
    if failed:
        return _first_failure(findings) or Finding("failed", failed.get("message", "the Job failed"))
    if not pods:
        return _not_created(job, events) or Finding("waiting", "Kubernetes has not made the Job's pod yet")
    newest = findings[0]
    # The Job decides whether a pod that ended is tried again, but more tries cannot mend a refusal or a memory limit.
    if _phase(pods[0]) == "Failed" and not (newest.refused or _was_out_of_memory(pods[0])):
        return Finding("waiting", f"an attempt failed, and the Job may try again: {newest.text}")
    return newest


def of_pod(pod: Manifest, events: list[Manifest]) -> Finding:
    """For a build's pod, or a predictor's that is not ready. It is never `done`."""
    status, name = pod.get("status", {}), pod["metadata"]["name"]
    if _phase(pod) == "Failed" and status.get("reason"):
        return Finding("failed", _with(f"its node ended pod {name} ({status['reason']})", status.get("message")))
    if failure := _first_failure([_of_container(pod, container) for container in container_statuses(pod)]):
        return failure
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        return Finding("waiting", _with("no node can take the pod yet", scheduled.get("message")))
    for container in container_statuses(pod):
        if "running" in container.get("state", {}):
            doing = "downloading the artifacts" if container["name"] == DOWNLOADER else "running"
            return Finding("waiting", f"the pod is {doing}", Log(name, container["name"]))
    latest = _latest(events, lambda about: about.get("uid") == pod["metadata"]["uid"])
    return Finding("waiting", _with("the pod is starting", latest.get("message")))


def condition(found: Manifest, kind: str) -> Manifest:
    return next((each for each in found.get("status", {}).get("conditions") or [] if each["type"] == kind), {})


def container_statuses(pod: Manifest) -> list[Manifest]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def is_ready(pod: Manifest) -> bool:
    return condition(pod, "Ready").get("status") == "True" and not pod["metadata"].get("deletionTimestamp")


def is_living(pod: Manifest) -> bool:
    """A pod that its node has evicted stays listed for a long time."""
    return _phase(pod) not in ("Failed", "Succeeded") and not pod["metadata"].get("deletionTimestamp")


def is_stopped(service: Manifest) -> bool:
    return bool(service["metadata"].get("annotations", {}).get(STOP) == "true")


def _of_container(pod: Manifest, container: Manifest) -> Finding | None:
    """Its failure, if it has failed for good."""
    state = container.get("state", {})
    reason, message = (state.get("waiting", {}).get(key, "") for key in ("reason", "message"))
    if reason in _BAD_IMAGE and not _MAY_PASS.search(message):
        remedy = "Check the platform's image, build_image and cluster.image_pull_secrets."
        return Finding("failed", f"the image {container['image']} cannot be pulled: {message.rstrip('.')}. {remedy}")
    if reason in _BAD_SETUP and not _MAY_PASS.search(message):
        return Finding("failed", f"{container['name']} cannot be set up: {message}. Run `slipway doctor`.")
    # A slow loader that dies is started again at once, so it is nearly always seen running.
    ended = state.get("terminated") or (not container.get("ready") and container.get("lastState", {}).get("terminated"))
    if not ended or (ended["exitCode"] == 0 and reason != "CrashLoopBackOff"):
        return None
    log = Log(pod["metadata"]["name"], container["name"], "terminated" not in state, ended.get("message", ""))
    if ended.get("reason") == "OOMKilled":
        return Finding("failed", _out_of_memory(pod, container["name"]), log)
    refused = ended["exitCode"] == RefusedError.exit_code and container["name"] != DOWNLOADER
    # One crash may be bad luck, and the kubelet tries again at once.
    crashes = container.get("restartCount", 0) + ("running" not in state)
    if not (refused or crashes > 1 or _phase(pod) == "Failed"):
        return None
    if container["name"] == DOWNLOADER:
        return Finding("failed", "KServe could not download the artifacts", log)
    how = "exited" if refused or _phase(pod) == "Failed" else "keeps crashing, last"
    return Finding("failed", f"{container['name']} {how} with code {ended['exitCode']}", log, refused)


def _out_of_memory(pod: Manifest, name: str) -> str:
    spec = next(
        each for each in pod["spec"].get("initContainers", []) + pod["spec"]["containers"] if each["name"] == name
    )
    limit = spec.get("resources", {}).get("limits", {}).get("memory", "its node's memory")
    settings = {DOWNLOADER: "the limit in KServe's ClusterStorageContainer", CONTAINER: "cluster.build.memory_gib"}
    setting = settings.get(name, "memory_gib of the serving class")
    return f"{name} ran out of memory and was killed at {limit}. Raise {setting}"


def _was_out_of_memory(pod: Manifest) -> bool:
    endings = (container.get("state", {}).get("terminated", {}) for container in container_statuses(pod))
    return any(ended.get("reason") == "OOMKilled" for ended in endings)


def _rejection(service: Manifest, events: list[Manifest]) -> Finding | None:
    model = service.get("status", {}).get("modelStatus", {})
    if model.get("transitionStatus") == "InvalidSpec":
        return Finding("failed", _with("KServe rejected the service", model.get("lastFailureInfo", {}).get("message")))
    latest = _latest(events, lambda about: about.get("uid") == service["metadata"]["uid"])
    if latest.get("reason") == "ServerlessModeRejected":
        return Finding("failed", "the platform has cluster.mode: knative, but KServe finds no Knative in the cluster")
    unready = condition(service, "PredictorReady")
    if unready.get("reason") == "RevisionFailed":
        return Finding("failed", _with("Knative gave the revision up", unready.get("message")))
    return None


def _not_created(parent: Manifest, events: list[Manifest]) -> Finding | None:
    """Why a controller could not make a pod. A quota may be freed; the other reasons stay."""
    name, since = parent["metadata"]["name"], parent["metadata"]["creationTimestamp"]
    refusals = [event for event in events if event.get("reason") == "FailedCreate" and _time(event) >= since]
    latest = _latest(refusals, lambda about: about["name"] == name or about["name"].startswith(f"{name}-predictor-"))
    if not latest:
        return None
    if _NEVER_ADMITTED.search(latest["message"]):
        return Finding("failed", f"the cluster refuses its pod: {latest['message']}. Run `slipway doctor`.")
    return Finding("waiting", f"its pod cannot be made yet: {latest['message']}")


def _first_failure(findings: list[Any]) -> Finding | None:
    return next((finding for finding in findings if finding and finding.state == "failed"), None)


def _latest(events: list[Manifest], is_about: Any) -> Manifest:
    return max((event for event in events if is_about(event["involvedObject"])), key=_time, default={})


def _time(event: Manifest) -> str:
    return str(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])


def _phase(pod: Manifest) -> str:
    return str(pod.get("status", {}).get("phase"))


def _with(text: str, detail: str | None) -> str:
    return f"{text}: {detail}" if detail else text
