"""The lines that a stack's pods have written: its builds', its downloads' and its predictors'."""

import queue
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from stack_state.site import Site
from targets.kubernetes.api import Api, ApiError
from targets.kubernetes.diagnosis import DOWNLOADER, container_statuses
from targets.kubernetes.identity import connect
from targets.kubernetes.naming import COMPONENT, PART, Owner
from targets.kubernetes.ownership import is_reserved
from targets.kubernetes.waiting import readable

_LINES = 2000
_LOOK_EVERY = 1.0


@dataclass(frozen=True)
class _Run:
    """One run of one container. A restart is another."""

    label: str
    pod: str
    container: str
    number: int

    def shown(self, line: str) -> str:
        return f"[{self.label}] {readable(line)}"


def logs(site: Site, follow: bool) -> Iterator[str]:
    """With `follow`, later pods and restarts are included, until the stack is destroyed."""
    api, owner = connect(site), Owner.of(site)
    if follow:
        yield from _follow(api, owner)
        return
    for run in _runs(api, owner):
        yield from map(run.shown, api.log(run.pod, run.container, _LINES).splitlines())


def _runs(api: Api, owner: Owner) -> Iterator[_Run]:
    pods = api.find("Pod", owner.selector())
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
        name, labels = pod["metadata"]["name"], pod["metadata"]["labels"]
        for container in container_statuses(pod):
            if "waiting" in container.get("state", {}) and not container.get("lastState"):
                continue
            role = "download" if container["name"] == DOWNLOADER else "predictor"
            label = "build" if labels.get(COMPONENT) == "build" else f"{role} {labels.get(PART)} {name[-5:]}"
            yield _Run(label, name, container["name"], container.get("restartCount", 0))


def _follow(api: Api, owner: Owner) -> Iterator[str]:
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    followed: set[_Run] = set()

    def read(run: _Run) -> None:
        with suppress(ApiError):  # the pod went away first
            for line in api.follow_log(run.pod, run.container, _LINES):
                lines.put(run.shown(line))

    while True:
        exists = is_reserved(api, owner)
        for run in _runs(api, owner):
            if run not in followed:
                followed.add(run)
                threading.Thread(target=read, args=(run,), daemon=True).start()
        until = time.monotonic() + _LOOK_EVERY
        while (left := until - time.monotonic()) > 0:
            with suppress(queue.Empty):
                yield lines.get(timeout=left)
        if not exists:
            return
