"""Reserves a stack's name in the namespace, and removes its objects by label, even those missing from its state."""

import time
from collections.abc import Callable

from stack_state.site import Site
from submission.errors import RefusedError, SlipwayError
from submission.platform import Platform
from targets.kubernetes.client.api import Api, ApiError, if_permitted
from targets.kubernetes.client.connection import connect_unless_gone, platform_api
from targets.kubernetes.naming import ANY_SUBMISSION, SUBMISSION, Manifest, Owner

# An older platform has no objects of these kinds, and its roles do not cover them.
NEWER_KINDS = ("HTTPRoute", "PodDisruptionBudget", "Deployment")
_TRAFFIC_KINDS = ("Ingress", *NEWER_KINDS, "DomainMapping", "Route", "Service")
# The kinds that Slipway creates for a submission or a channel. The last one is the name reservation.
OWNED_KINDS = (*_TRAFFIC_KINDS, "InferenceService", "Job", "Secret", "ConfigMap")

_REMOVAL_TIMEOUT_SECONDS = 600
# A running controller lifts its finalizer at once, and before the pods have stopped.
_KSERVE_FINALIZER, _FINALIZER_TIMEOUT_SECONDS = "inferenceservice.finalizers", 30


def reserve(api: Api, owner: Owner) -> None:
    """Creates the ConfigMap that reserves the stack's name. If two stacks race for a name, exactly one gets it."""
    for kind in ("Service", "Ingress"):
        _require_owned(api.get(kind, owner.name), owner)
    with if_permitted():
        _require_owned(api.get("HTTPRoute", owner.name), owner)
    try:
        api.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": owner.metadata(owner.name, "reservation")})
    except ApiError as error:
        if error.status == 404:
            raise SlipwayError(f"The cluster has no namespace {api.namespace}. Run `slipway platform up`.") from None
        if error.status != 409 or not (holder := api.get("ConfigMap", owner.name)):
            raise
        _require_owned(holder, owner)


def is_reserved(api: Api, owner: Owner) -> bool:
    holder = api.get("ConfigMap", owner.name)
    return holder is not None and owner.owns(holder)


def submission_ids(api: Api) -> list[str]:
    """Lists the submissions, of any backend, that have objects in the namespace."""
    return sorted({found["metadata"]["labels"][SUBMISSION] for found in _find_objects(api, ANY_SUBMISSION)})


def remove_part(api: Api, owner: Owner, part: str) -> None:
    """Removes one build's or one revision's objects, and waits until its pods have stopped."""
    remove_labelled(api, owner.selector(part=part), ("Pod", *OWNED_KINDS))


def remove_labelled(api: Api, labels: str, kinds: tuple[str, ...]) -> None:
    remove_all(api, lambda: _find_objects(api, labels, kinds))


def remove_object(api: Api, found: Manifest) -> None:
    same = f"metadata.name={found['metadata']['name']}"
    uid = found["metadata"]["uid"]
    remove_all(api, lambda: [each for each in api.find(found["kind"], fields=same) if each["metadata"]["uid"] == uid])


def remove_stack_objects(site: Site) -> None:
    """Removes all of the stack's objects. The reservation goes last, so that no other stack takes the name early."""
    if api := connect_unless_gone(site):
        labels = Owner.from_site(site).selector()
        remove_all(api, lambda: _find_objects(api, labels, ("Pod", *OWNED_KINDS[:-1])))
        remove_all(api, lambda: _find_objects(api, labels, OWNED_KINDS[-1:]))


def owned_objects(platform: Platform) -> list[Manifest]:
    return [each for each in _find_objects(platform_api(platform), ANY_SUBMISSION) if not _has_controller(each)]


def _find_objects(api: Api, labels: str, kinds: tuple[str, ...] = OWNED_KINDS) -> list[Manifest]:
    found = []
    for kind in kinds:
        found += api.find_if_permitted(kind, labels) if kind in NEWER_KINDS else api.find(kind, labels)
    return found


def _has_controller(found: Manifest) -> bool:
    """Returns whether a controller created the object. Such an object has our labels, and goes with its owner."""
    return bool(found["metadata"].get("ownerReferences"))


def remove_all(api: Api, remaining: Callable[[], list[Manifest]]) -> None:
    """Deletes what `remaining` lists, until it lists nothing."""
    started, pause = time.monotonic(), 0.1
    while left := remaining():
        awaits_kserve = any(_KSERVE_FINALIZER in found["metadata"].get("finalizers", []) for found in left)
        limit = _FINALIZER_TIMEOUT_SECONDS if awaits_kserve else _REMOVAL_TIMEOUT_SECONDS
        if time.monotonic() - started > limit:
            raise SlipwayError(
                f"After {limit} s the namespace {api.namespace} still holds {', '.join(map(_describe, left))}. "
                "Check that KServe's controller and the pods' nodes are running, then try again."
            )
        for found in left:
            if not found["metadata"].get("deletionTimestamp") and not _has_controller(found):
                api.delete(found)
        time.sleep(pause)
        pause = min(pause * 1.5, 2)


def _describe(found: Manifest) -> str:
    finalizers = ", ".join(found["metadata"].get("finalizers", []))
    return f"{found['kind']} {found['metadata']['name']}" + (f" (waiting for {finalizers})" if finalizers else "")


def _require_owned(found: Manifest | None, owner: Owner) -> None:
    if found is None or owner.owns(found):
        return
    holder = found["metadata"].get("labels", {}).get(SUBMISSION)
    whose = f"the submission {holder}" if holder else f"a {found['kind']} that Slipway did not make"
    if holder == owner.submission_id:
        whose = "a stack of the same name in another Pulumi backend"
    raise RefusedError(
        f"{owner.submission_id} needs the Kubernetes name {owner.name} in the namespace {owner.namespace}, "
        f"which belongs to {whose}. Choose another submission_id."
    )
