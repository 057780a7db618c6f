"""Reads the logs of a stack's pods: builds, storage initializers, predictors, their engines and routers."""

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
from targets.kubernetes.naming import COMPONENT, ENGINE, PART, Owner
from targets.kubernetes.rollout import engines
from targets.kubernetes.rollout.diagnosis import DOWNLOADERS
from targets.kubernetes.rollout.workloads import format_log_line
from targets.leases.engines import held_by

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
    api = connect(site)
    if follow:
        yield from _follow(api, site)
        return
    for run in _runs(api, site):
        yield from map(run.format, api.log(run.pod, run.container, _TAIL_LINES).splitlines())


def _runs(api: Api, site: Site) -> Iterator[_ContainerRun]:
    pods = api.find("Pod", Owner.from_site(site).selector())
    pods += [pod for name in held_by(site) for pod in engines.workload(api, name).pods()]
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
        name, labels = pod["metadata"]["name"], pod["metadata"]["labels"]
        for container in container_statuses(pod):
            if "waiting" in container.get("state", {}) and not container.get("lastState"):
                continue
            role = "download" if container["name"] in DOWNLOADERS else labels.get(COMPONENT)
            words = (role, labels.get(PART) or labels.get(ENGINE), name[-5:])
            label = "build" if labels.get(COMPONENT) == "build" else " ".join(filter(None, words))
            yield _ContainerRun(label, name, container["name"], container.get("restartCount", 0))


def _follow(api: Api, site: Site) -> Iterator[str]:
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    followed: set[_ContainerRun] = set()

    def read(run: _ContainerRun) -> None:
        with suppress(ApiError):  # the pod went away first
            for line in api.follow_log(run.pod, run.container, _TAIL_LINES):
                lines.put(run.format(line))

    while True:
        exists = is_reserved(api, Owner.from_site(site))
        for run in _runs(api, site):
            if run not in followed:
                followed.add(run)
                threading.Thread(target=read, args=(run,), daemon=True).start()
        until = time.monotonic() + _POLL_SECONDS
        while (left := until - time.monotonic()) > 0:
            with suppress(queue.Empty):
                yield lines.get(timeout=left)
        if not exists:
            return
