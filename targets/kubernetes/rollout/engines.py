"""Creates, resizes and removes a shared engine's objects. No stack's state has them, since several stacks use them."""

import base64
import secrets
from copy import deepcopy
from http import HTTPStatus

from stack_state.site import Site
from submission.channel import ReplicaBounds
from targets.kubernetes.client import ownership
from targets.kubernetes.client.api import Api, ApiError
from targets.kubernetes.manifests import accounts, scaling
from targets.kubernetes.manifests.engine import token_secret
from targets.kubernetes.manifests.inference_service import disruption_budget
from targets.kubernetes.naming import ENGINE, Manifest, engine_labels, engine_metadata, engine_object_name, selector
from targets.kubernetes.rollout.workloads import Workload
from targets.leases import engines as leases

_KINDS = ("Pod", "PodDisruptionBudget", "InferenceService", "Secret")
# The autoscaling fields other than the bounds. The last stack to be updated sets them.
_TARGET_FIELDS = ("scaleMetric", "scaleTarget", "autoScaling")


def workload(api: Api, name: str) -> Workload:
    return Workload(api, "InferenceService", engine_object_name(name))


def names(api: Api) -> list[str]:
    return sorted(
        each["metadata"]["labels"][ENGINE] for each in api.find("InferenceService", selector(engine_labels()))
    )


def create_or_update(api: Api, manifest: Manifest, initial_replicas: int) -> None:
    """Creates what is missing, and gives an engine that exists this manifest's autoscaling target."""
    name = manifest["metadata"]["labels"][ENGINE]
    service, predictor = workload(api, name), manifest["spec"]["predictor"]
    if (found := service.get()) and found["metadata"].get("deletionTimestamp"):  # its removal was interrupted
        ownership.remove_object(api, found)
        found = None
    token = base64.b64encode(secrets.token_urlsafe().encode()).decode()
    if _create_if_absent(api, token_secret(api.namespace, name, token)) and found:
        for pod in service.pods():  # they still have the token of a Secret that was deleted
            api.delete(pod)
    if found is None:
        manifest = deepcopy(manifest)
        if initial_replicas > 1 and scaling.is_knative(manifest):
            manifest["metadata"]["annotations"][scaling.INITIAL_SCALE] = str(
                min(initial_replicas, predictor["maxReplicas"])
            )
        _create_if_absent(api, manifest)
    elif any(found["spec"]["predictor"].get(key) != predictor.get(key) for key in _TARGET_FIELDS):
        api.patch(
            service.kind, service.name, {"spec": {"predictor": {key: predictor.get(key) for key in _TARGET_FIELDS}}}
        )


def resize(api: Api, site: Site, name: str) -> None:
    """Applies the combined replica bounds of the stacks that lease the engine, until they stop changing."""
    applied = None
    while (resource := leases.engines_at(site).get(name)) and resource.holders:
        if (bounds := leases.bounds_of(resource)) == applied:
            return
        if service := workload(api, name).get():
            set_bounds(api, service, engine_metadata(api.namespace, name), bounds)
        applied = bounds


def set_bounds(api: Api, service: Manifest, metadata: Manifest, bounds: ReplicaBounds) -> None:
    """Sets the replica bounds, and keeps a PodDisruptionBudget with `metadata` only while the minimum exceeds one."""
    name, predictor = service["metadata"]["name"], service["spec"]["predictor"]
    if (predictor["minReplicas"], predictor["maxReplicas"]) != (bounds.min, bounds.effective_max):
        replicas = {"minReplicas": bounds.min, "maxReplicas": bounds.effective_max}
        api.patch("InferenceService", name, {"spec": {"predictor": replicas}})
    if not accounts.is_upgraded(api):
        return
    if bounds.min > 1:
        _create_if_absent(api, disruption_budget(metadata))
    elif budget := api.get("PodDisruptionBudget", name):
        api.delete(budget)


def lacks_budget(api: Api, name: str, bounds: ReplicaBounds) -> bool:
    """Returns whether the engine should have a PodDisruptionBudget and has none."""
    wants_one = bounds.min > 1 and accounts.is_upgraded(api)
    return wants_one and api.get("PodDisruptionBudget", engine_object_name(name)) is None


def remove(api: Api, name: str) -> None:
    """Removes the engine's objects, and waits until its pods have stopped."""
    ownership.remove_labelled(api, selector(engine_labels(name)), _KINDS)


def _create_if_absent(api: Api, manifest: Manifest) -> bool:
    try:
        api.create(manifest)
    except ApiError as error:
        if error.status != HTTPStatus.CONFLICT:
            raise
        return False
    return True
