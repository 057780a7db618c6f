"""Reads the conditions and phases of pods and other objects. Any part of a status may be missing."""

from targets.kubernetes.naming import Manifest

STOP_ANNOTATION = "serving.kserve.io/stop"


def condition(found: Manifest, kind: str) -> Manifest:
    return next((each for each in found.get("status", {}).get("conditions") or [] if each["type"] == kind), {})


def container_statuses(pod: Manifest) -> list[Manifest]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def is_ready(pod: Manifest) -> bool:
    return condition(pod, "Ready").get("status") == "True" and not pod["metadata"].get("deletionTimestamp")


def is_active(pod: Manifest) -> bool:
    """Returns False for a pod that has ended or is being deleted. An evicted pod stays listed for a long time."""
    return phase(pod) not in ("Failed", "Succeeded") and not pod["metadata"].get("deletionTimestamp")


def is_stopped(service: Manifest) -> bool:
    return bool(service["metadata"].get("annotations", {}).get(STOP_ANNOTATION) == "true")


def phase(pod: Manifest) -> str:
    return str(pod.get("status", {}).get("phase"))
