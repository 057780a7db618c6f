"""A cluster's spares. Each belongs to a timer: a Job that runs no pod, and that Kubernetes deletes at its deadline.

The garbage collector then removes the spare's objects, so nothing of Slipway's has to run later.
"""

import math
from datetime import datetime
from http import HTTPStatus

from submission.settings.cluster import ClusterSettings
from submission.settings.placement import Placement
from submission.settings.spares import SparePool
from submission.stored import restore
from targets.host import Spare
from targets.kubernetes.client import ownership
from targets.kubernetes.client.api import Api, ApiError, make_manifest
from targets.kubernetes.manifests import pods
from targets.kubernetes.naming import (
    ENGINE,
    PREDICTOR,
    SPARE,
    Manifest,
    assignment_name,
    engine_labels,
    engine_metadata,
    engine_object_name,
    selector,
)

_SERVER_KINDS = ("Pod", "Job", "PodDisruptionBudget", "InferenceService", "Secret")


def list_spares(api: Api) -> list[Spare]:
    found = []
    for timer in api.find("Job", f"{selector(engine_labels())},{SPARE}"):
        metadata = timer["metadata"]
        expires = (
            datetime.fromisoformat(metadata["creationTimestamp"]).timestamp() + timer["spec"]["activeDeadlineSeconds"]
        )
        if not metadata.get("deletionTimestamp"):
            found.append(Spare(metadata["labels"][ENGINE], restore(SparePool, metadata["annotations"][SPARE]), expires))
    return sorted(found, key=lambda spare: spare.expires)


def start_timer(api: Api, server: str, pool: SparePool, image: str) -> Manifest:
    """Returns the metadata that gives an object to the server's timer. The spare is not yet on offer."""
    stop_timer(api, server)
    # The pod never runs, but admission policies may check it.
    idle = pods.container("timer", image, ["-c", "pass"], {}) | {"resources": pods.resources(0.01, 2**26, 2**20, {})}
    spec = {
        "parallelism": 0,
        "completions": 1,
        "activeDeadlineSeconds": math.ceil(pool.rule.lifetime_seconds),
        "ttlSecondsAfterFinished": 0,
        "template": {
            "spec": pods.pod(ClusterSettings(), Placement(), PREDICTOR, idle, 2**20) | {"restartPolicy": "Never"}
        },
    }
    metadata = engine_metadata(api.namespace, server) | {"annotations": {SPARE: pool.model_dump_json()}}
    timer = api.create(make_manifest("Job", metadata, spec))["metadata"]
    return {"ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": timer["name"], "uid": timer["uid"]}]}


def set_owner(api: Api, server: str, metadata: Manifest) -> None:
    api.patch("InferenceService", engine_object_name(server), {"metadata": metadata})
    api.patch("Secret", assignment_name(server), {"metadata": metadata})


def offer(api: Api, server: str, pool: SparePool) -> None:
    api.patch("Job", engine_object_name(server), {"metadata": {"labels": {SPARE: pool.key}}})


def claim(api: Api, server: str) -> bool:
    """Takes the spare off offer. Of several callers exactly one gets True. Its timer still runs."""
    while (timer := api.get("Job", engine_object_name(server))) and SPARE in timer["metadata"]["labels"]:
        unchanged = {"resourceVersion": timer["metadata"]["resourceVersion"]}
        try:
            api.patch("Job", timer["metadata"]["name"], {"metadata": {"labels": {SPARE: None}, **unchanged}})
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
        else:
            return True
    return False


def stop_timer(api: Api, server: str) -> None:
    if timer := api.get("Job", engine_object_name(server)):
        set_owner(api, server, {"ownerReferences": None})
        ownership.remove_object(api, timer)


def remove_server(api: Api, server: str) -> None:
    """Removes the server's objects, and waits until its pods have stopped."""
    ownership.remove_labelled(api, selector(engine_labels(server)), _SERVER_KINDS)


def remove_spare(api: Api, server: str) -> None:
    if claim(api, server):
        remove_server(api, server)
