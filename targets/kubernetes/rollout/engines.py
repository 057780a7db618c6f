"""Creates, resizes and removes a shared engine's objects. No stack's state has them, since several stacks use them."""

import base64
import secrets
from copy import deepcopy
from http import HTTPStatus

from stack_state.site import Site
from submission.assignment import ASSIGNMENT_FILE, Assignment
from submission.settings.cluster import ReplicaBounds
from submission.settings.engines import ENGINE_TOKEN_VARIABLE
from submission.settings.spares import SparePool
from targets.kubernetes.client import conditions, ownership
from targets.kubernetes.client.api import Api, ApiError, if_permitted
from targets.kubernetes.manifests import accounts, engine, scaling
from targets.kubernetes.manifests.inference_service import disruption_budget
from targets.kubernetes.naming import (
    ENGINE,
    POOLED,
    SERVER,
    Manifest,
    assignment_name,
    engine_labels,
    engine_metadata,
    engine_object_name,
    selector,
)
from targets.kubernetes.rollout import spares
from targets.kubernetes.rollout.workloads import Workload
from targets.leases import engines as leases

# The autoscaling fields other than the bounds. The last stack to be updated sets them.
_TARGET_FIELDS = ("scaleMetric", "scaleTarget", "autoScaling")
_ONE_REPLICA = ReplicaBounds.model_construct(min=1, max=1)


def server_of(api: Api, name: str) -> str:
    """Returns the name of the engine's server, which is the engine's own unless it is one of a pool."""
    service = api.get("Service", engine.service_name(name))
    return str(service["metadata"].get("labels", {}).get(SERVER, name)) if service else name


def workload(api: Api, name: str) -> Workload:
    return Workload(api, "InferenceService", engine_object_name(server_of(api, name)))


def names(api: Api) -> list[str]:
    labels = selector(engine_labels())
    found = [*api.find("InferenceService", f"{labels},!{POOLED}"), *api.find("Service", f"{labels},{SERVER}")]
    return sorted(each["metadata"]["labels"][ENGINE] for each in found)


def create_or_update(
    api: Api, manifest: Manifest, assignment: Assignment, pool: SparePool | None, initial_replicas: int = 0
) -> Assignment:
    """Creates what is missing, or takes a spare over. An engine that exists gets this manifest's autoscaling target."""
    name = manifest["metadata"]["labels"][ENGINE]
    if pool and server_of(api, name) == name and not workload(api, name).get():
        _choose_server(api, name, pool)
    if (server := server_of(api, name)) != name:
        manifest = engine.on_server(manifest, server)
        spares.stop_timer(api, server)
    service, predictor = Workload(api, "InferenceService", engine_object_name(server)), manifest["spec"]["predictor"]
    if (found := service.get()) and found["metadata"].get("deletionTimestamp"):  # its removal was interrupted
        ownership.remove_object(api, found)
        found = None
    assignment = engine.with_token(assignment, _ensure_token(api, name))
    _assign(api, server, assignment)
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
    return assignment


def start_spare(api: Api, manifest: Manifest, assignment: Assignment, pool: SparePool) -> None:
    """Starts a spare, which warms up on the assignment's model."""
    server = secrets.token_hex(6)
    manifest = engine.on_server(manifest, server)
    manifest["spec"]["predictor"] |= {"minReplicas": 1, "maxReplicas": 1}
    owned = spares.start_timer(api, server, pool, manifest["spec"]["predictor"]["containers"][0]["image"])
    for each in (engine.assignment_secret(api.namespace, server, _encode(_as_spare(assignment))), manifest):
        api.create(each | {"metadata": each["metadata"] | owned})
    spares.offer(api, server, pool)


def keep_as_spare(api: Api, name: str, pool: SparePool) -> bool:
    """Until its Service is gone, the engine can still be removed or taken up again after an interruption."""
    server, service = server_of(api, name), workload(api, name)
    found, secret = service.get(), api.get("Secret", assignment_name(server))
    if server == name or not (found and secret and any(map(conditions.is_ready, service.pods()))):
        return False
    ownership.remove_labelled(api, selector(engine_labels(name)), ("Secret",))
    set_bounds(api, found, engine_metadata(api.namespace, server), _ONE_REPLICA)
    image = found["spec"]["predictor"]["containers"][0]["image"]
    spares.set_owner(api, server, spares.start_timer(api, server, pool, image))
    _assign(api, server, _as_spare(Assignment.model_validate_json(base64.b64decode(secret["data"][ASSIGNMENT_FILE]))))
    ownership.remove_labelled(api, selector(engine_labels(name)), ("Service",))
    spares.offer(api, server, pool)
    return True


def resize(api: Api, site: Site, name: str) -> None:
    """Applies the combined replica bounds of the stacks that lease the engine, until they stop changing."""
    applied = None
    while (resource := leases.engines_at(site).get(name)) and resource.holders:
        if (bounds := leases.bounds_of(resource)) == applied:
            return
        if service := workload(api, name).get():
            set_bounds(api, service, engine_metadata(api.namespace, server_of(api, name)), bounds)
        applied = bounds


def set_bounds(api: Api, service: Manifest, metadata: Manifest, bounds: ReplicaBounds) -> None:
    """Sets the replica bounds, and keeps a PodDisruptionBudget with `metadata` only while the minimum exceeds one."""
    name, predictor = service["metadata"]["name"], service["spec"]["predictor"]
    if (predictor["minReplicas"], predictor["maxReplicas"]) != (bounds.min, bounds.effective_max):
        replicas = {"minReplicas": bounds.min, "maxReplicas": bounds.effective_max}
        api.patch("InferenceService", name, {"spec": {"predictor": replicas}})
    if not accounts.covers(api, "PodDisruptionBudget"):
        return
    if bounds.min > 1:
        _create_if_absent(api, disruption_budget(metadata))
    elif budget := api.get("PodDisruptionBudget", name):
        api.delete(budget)


def lacks_budget(api: Api, name: str, bounds: ReplicaBounds) -> bool:
    """Returns whether the engine should have a PodDisruptionBudget and has none."""
    wants_one = bounds.min > 1 and accounts.covers(api, "PodDisruptionBudget")
    return wants_one and api.get("PodDisruptionBudget", workload(api, name).name) is None


def remove(api: Api, name: str) -> None:
    """Removes the engine's objects, and waits until its pods have stopped."""
    spares.remove_server(api, server_of(api, name))
    ownership.remove_labelled(api, selector(engine_labels(name)), ("Secret", "Service"))


def _choose_server(api: Api, name: str, pool: SparePool) -> None:
    """Binds the engine to a spare or to a new server, unless another stack is first to do so."""
    offered = (each.name for each in spares.list_spares(api) if each.can_serve(pool))
    spare = next((each for each in offered if spares.claim(api, each)), None)
    server = spare or secrets.token_hex(6)
    _create_if_absent(api, engine.server_service(api.namespace, name, server))
    if spare and server_of(api, name) != spare:
        spares.offer(api, spare, pool)


def _ensure_token(api: Api, name: str) -> str:
    _create_if_absent(
        api, engine.token_secret(api.namespace, name, base64.b64encode(secrets.token_hex().encode()).decode())
    )
    secret = api.get("Secret", engine_object_name(name)) or {}
    return base64.b64decode(secret["data"][ENGINE_TOKEN_VARIABLE]).decode()


def _assign(api: Api, server: str, assignment: Assignment) -> None:
    secret = engine.assignment_secret(api.namespace, server, _encode(assignment))
    if _create_if_absent(api, secret):
        return
    api.patch("Secret", secret["metadata"]["name"], {"data": secret["data"]})
    # Without this, the kubelet takes up to a minute and a half to pass the change on.
    with if_permitted():
        for pod in Workload(api, "InferenceService", engine_object_name(server)).pods():
            api.annotate("Pod", pod["metadata"]["name"], {"slipway/assignment": f"{assignment.id} {assignment.engine}"})


def _as_spare(assignment: Assignment) -> Assignment:
    return assignment.model_copy(update={"engine": None, "token": ""})


def _encode(assignment: Assignment) -> str:
    return base64.b64encode(assignment.model_dump_json().encode()).decode()


def _create_if_absent(api: Api, manifest: Manifest) -> bool:
    try:
        api.create(manifest)
    except ApiError as error:
        if error.status != HTTPStatus.CONFLICT:
            raise
        return False
    return True
