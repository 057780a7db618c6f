"""Reads the logs of a stack's pods: builds, storage initializers and predictors."""

import queue
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from stack_state.site import Site
from targets.kubernetes.client.api import Api, ApiError
from targets.kubernetes.client.conditions import container_statuses
from targets.kubernetes.client.connection import connect
from targets.kubernetes.client.ownership import is_reserved
from targets.kubernetes.naming import COMPONENT, PART, Owner
from targets.kubernetes.rollout.diagnosis import INITIALIZER
from targets.kubernetes.rollout.workloads import format_log_line

_TAIL_LINES = 2000
_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class _ContainerRun:
    """One run of one container. Each restart is a new run."""

    label: str
    pod: str
    container: str
    restart_count: int

    def format(self, line: str) -> str:
        return f"[{self.label}] {format_log_line(line)}"


def logs(site: Site, follow: bool) -> Iterator[str]:
    """Yields labelled lines. With `follow`, it includes later pods and restarts, until the stack is destroyed."""
    api, owner = connect(site), Owner.from_site(site)
    if follow:
        yield from _follow(api, owner)
        return
    for run in _runs(api, owner):
        yield from map(run.format, api.log(run.pod, run.container, _TAIL_LINES).splitlines())


def _runs(api: Api, owner: Owner) -> Iterator[_ContainerRun]:
    pods = api.find("Pod", owner.selector())
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
        name, labels = pod["metadata"]["name"], pod["metadata"]["labels"]
        for container in container_statuses(pod):
            if "waiting" in container.get("state", {}) and not container.get("lastState"):
                continue
            role = "download" if container["name"] == INITIALIZER else "predictor"
            label = "build" if labels.get(COMPONENT) == "build" else f"{role} {labels.get(PART)} {name[-5:]}"
            yield _ContainerRun(label, name, container["name"], container.get("restartCount", 0))


def _follow(api: Api, owner: Owner) -> Iterator[str]:
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    followed: set[_ContainerRun] = set()

    def read(run: _ContainerRun) -> None:
        with suppress(ApiError):  # the pod went away first
            for line in api.follow_log(run.pod, run.container, _TAIL_LINES):
                lines.put(run.format(line))

    while True:
        exists = is_reserved(api, owner)
        for run in _runs(api, owner):
            if run not in followed:
                followed.add(run)
                threading.Thread(target=read, args=(run,), daemon=True).start()
        until = time.monotonic() + _POLL_SECONDS
        while (left := until - time.monotonic()) > 0:
            with suppress(queue.Empty):
                yield lines.get(timeout=left)
        if not exists:
            return
