"""Whose objects are whose: reserving a stack's name, and removing by label what state may never have recorded."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from stack_state.site import Site
from submission.errors import RefusedError, SlipwayError
from submission.platform import Platform
from targets.kubernetes.api import Api, ApiError, if_permitted
from targets.kubernetes.identity import api_of, connect_to_remove
from targets.kubernetes.naming import BACKEND, MANAGED, SUBMISSION, Manifest, Owner

# What Slipway makes for a submission. The reservation is a ConfigMap.
# The roles of a platform that has not been upgraded lack the later kinds, and it holds none of them.
LATER_KINDS = ("HTTPRoute", "PodDisruptionBudget")
MADE = ("Ingress", *LATER_KINDS, "DomainMapping", "Route", "Service", "InferenceService", "Job", "Secret", "ConfigMap")

_REMOVAL_SECONDS = 600
# A running controller lifts its finalizer at once, and before the pods have stopped.
_KSERVE_FINALIZER, _FINALIZER_SECONDS = "inferenceservice.finalizers", 30
_ANY_SUBMISSION = f"{MANAGED}=slipway,{SUBMISSION}"


@dataclass(frozen=True)
class OwnedObject:
    kind: str
    name: str
    submission_id: str
    backend: str


def reserve(api: Api, owner: Owner) -> None:
    """Of two stacks that want one name, exactly one gets it."""
    for kind in ("Service", "Ingress"):
        _must_be_ours(api.get(kind, owner.name), owner)
    with if_permitted():
        _must_be_ours(api.get("HTTPRoute", owner.name), owner)
    try:
        api.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": owner.metadata(owner.name, "reservation")})
    except ApiError as error:
        if error.status == 404:
            raise SlipwayError(f"The cluster has no namespace {api.namespace}. Run `slipway platform up`.") from None
        if error.status != 409 or not (holder := api.get("ConfigMap", owner.name)):
            raise
        _must_be_ours(holder, owner)


def is_reserved(api: Api, owner: Owner) -> bool:
    holder = api.get("ConfigMap", owner.name)
    return holder is not None and owner.owns(holder)


def tenants(api: Api) -> list[str]:
    """The submissions that have anything in the namespace, from any backend."""
    return sorted({found["metadata"]["labels"][SUBMISSION] for found in _made(api, _ANY_SUBMISSION)})


def remove_part(api: Api, owner: Owner, part: str) -> None:
    """Removes one build's or one revision's objects, and waits until its pods have stopped."""
    remove_all(api, lambda: _made(api, owner.selector(part=part), ("Pod", *MADE)))


def remove_object(api: Api, found: Manifest) -> None:
    same = f"metadata.name={found['metadata']['name']}"
    uid = found["metadata"]["uid"]
    remove_all(api, lambda: [each for each in api.find(found["kind"], fields=same) if each["metadata"]["uid"] == uid])


def sweep(site: Site) -> None:
    """Removes every object of the stack's. The name is given up last, so that no one takes it over half empty."""
    if api := connect_to_remove(site):
        labels = Owner.of(site).selector()
        remove_all(api, lambda: _made(api, labels, ("Pod", *MADE[:-1])))
        remove_all(api, lambda: _made(api, labels, MADE[-1:]))


def owned_objects(platform: Platform) -> list[OwnedObject]:
    return [_described(found) for found in _made(api_of(platform), _ANY_SUBMISSION) if not _is_derived(found)]


def _made(api: Api, labels: str, kinds: tuple[str, ...] = MADE) -> list[Manifest]:
    found = []
    for kind in kinds:
        with if_permitted() if kind in LATER_KINDS else nullcontext():
            found += api.find(kind, labels)
    return found


def _is_derived(found: Manifest) -> bool:
    """Controllers copy our labels to what they make, and those objects go with their owner."""
    return bool(found["metadata"].get("ownerReferences"))


def _described(found: Manifest) -> OwnedObject:
    metadata = found["metadata"]
    labels = metadata["labels"]
    return OwnedObject(found["kind"], metadata["name"], labels[SUBMISSION], labels.get(BACKEND, ""))


def remove_all(api: Api, remaining: Callable[[], list[Manifest]]) -> None:
    """Deletes what `remaining` lists, until it lists nothing."""
    started, pause = time.monotonic(), 0.1
    while left := remaining():
        is_stuck = any(_KSERVE_FINALIZER in found["metadata"].get("finalizers", []) for found in left)
        if time.monotonic() - started > (limit := _FINALIZER_SECONDS if is_stuck else _REMOVAL_SECONDS):
            raise SlipwayError(
                f"After {limit} s the namespace {api.namespace} still holds {', '.join(map(_held, left))}. "
                "Check that KServe's controller and the pods' nodes are running, then try again."
            )
        for found in left:
            if not found["metadata"].get("deletionTimestamp") and not _is_derived(found):
                api.delete(found)
        time.sleep(pause)
        pause = min(pause * 1.5, 2)


def _held(found: Manifest) -> str:
    finalizers = ", ".join(found["metadata"].get("finalizers", []))
    return f"{found['kind']} {found['metadata']['name']}" + (f" (waiting for {finalizers})" if finalizers else "")


def _must_be_ours(found: Manifest | None, owner: Owner) -> None:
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
