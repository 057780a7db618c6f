"""Follows an engine's start to its end, and keeps its timings and what vLLM has compiled."""

import time
from contextlib import suppress
from datetime import datetime
from typing import Any

from storage.store import S3Access, open_store
from submission.assignment import COMPILED_PATH, Assignment, EngineState, Phase
from submission.errors import SlipwayError
from targets import http_client
from targets.kubernetes.client import conditions
from targets.kubernetes.client.port_forward import forward_to_pod
from targets.kubernetes.manifests.inference_service import read_start_seconds
from targets.kubernetes.manifests.pods import PORT
from targets.kubernetes.naming import Manifest
from targets.kubernetes.rollout import spares
from targets.kubernetes.rollout.workloads import Workload, wait_for_endpoint
from targets.reporter import Reporter
from targets.usage import read_engine_state

_POLL_SECONDS = 0.2
# The scheduler has this long to use the GPUs of one spare before the next is removed.
_SCHEDULING_SECONDS = 10
_TRANSFER_TIMEOUT_SECONDS = 120


def wait_for_engine(
    service: Workload, assignment: Assignment, controller_timeout: float, reporter: Reporter
) -> EngineState | None:
    """Waits until a pod has carried the assignment out. Returns its state, or None if no pod can be asked."""
    last_removal, started = 0.0, time.monotonic()

    def make_room() -> None:
        nonlocal last_removal
        if time.monotonic() - last_removal > _SCHEDULING_SECONDS and (idle := spares.list_spares(service.api)):
            reporter.report(f"ending the spare {idle[0].name} to make room")
            spares.remove_spare(service.api, idle[0].name)
            last_removal = time.monotonic()

    # A spare's pod stays ready while it changes models, so only the pod can say when that is done.
    while True:
        wait_for_endpoint(service, controller_timeout, reporter, make_room)
        if not ((pod := _ready_pod(service)) and (state := _read_state(service, pod))):
            return None  # the predictor waits for the engine too
        if state.assignment == assignment.id and state.engine:
            state.phases[:0] = _pod_phases(pod) if state.start in ("cold", "cached") else []
            return state
        if time.monotonic() - started > (limit := read_start_seconds(service.get() or {})):
            raise SlipwayError(
                f"The spare {service.name} has not loaded the model in {limit} s (cluster.deadlines.start)."
            )
        reporter.pause(_POLL_SECONDS)


def keep_compiled(service: Workload, assignment: Assignment, name: str, access: S3Access, reporter: Reporter) -> None:
    """Copies the engine's signed archive to S3, which no pod of an engine may write to."""
    try:
        if assignment.compiled and (pod := _ready_pod(service)):
            with forward_to_pod(service.api, pod["metadata"]["name"], PORT) as origin:
                headers = {"Authorization": f"Bearer {assignment.token}"}
                response = http_client.send(origin + COMPILED_PATH, _TRANSFER_TIMEOUT_SECONDS, headers)
            response.raise_for_status()
            open_store(assignment.compiled, access).put(name, response.content)
    except (OSError, SlipwayError) as error:
        reporter.report(f"what vLLM has compiled was not kept: {error}")


def _ready_pod(service: Workload) -> Manifest | None:
    return next(filter(conditions.is_ready, service.pods()), None)


def _read_state(service: Workload, pod: Manifest) -> EngineState | None:
    with suppress(SlipwayError), forward_to_pod(service.api, pod["metadata"]["name"], PORT) as origin:
        return read_engine_state(origin)
    return None


def _pod_phases(pod: Manifest) -> list[Phase]:
    """Returns how long the pod waited for a node, and then for its main container, which is mostly the image pull."""
    main: Manifest = next(iter(pod["status"].get("containerStatuses", [])), {})
    stamps: list[Any] = [
        pod["metadata"]["creationTimestamp"],
        conditions.condition(pod, "PodScheduled").get("lastTransitionTime"),
        main.get("state", {}).get("running", {}).get("startedAt"),
    ]
    if not all(stamps) or main.get("restartCount"):
        return []
    created, scheduled, running = (datetime.fromisoformat(each).timestamp() for each in stamps)
    return [
        Phase(name="scheduling", started=created, seconds=scheduled - created),
        Phase(name="image pull", started=scheduled, seconds=running - scheduled),
    ]
