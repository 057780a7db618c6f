"""Waits for a workload, reports what it is waiting for, and fails as soon as it cannot succeed."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from submission.errors import RefusedError, SlipwayError
from targets.builds import parse_progress
from targets.kubernetes.client import conditions
from targets.kubernetes.client.api import Api, ApiError
from targets.kubernetes.manifests import inference_service
from targets.kubernetes.naming import SERVICE_LABEL, Manifest, selector
from targets.kubernetes.rollout import diagnosis
from targets.kubernetes.rollout.diagnosis import Health, LogSource
from targets.reporter import Reporter

# The default time that a controller has to give a new object any status.
CONTROLLER_TIMEOUT_SECONDS = 120
_POLL_SECONDS = 0.5
_SHOWN_LINES = 20
_KEPT_LINES = 500
# What Python says when an image lacks a module or an option of this release.
_OLDER_IMAGE = re.compile(r"No module named '?(serving\.|router)|error: unrecognized arguments: --")
# A wait gives up once the API server has been unreachable for this long, as it may be during an upgrade.
_OUTAGE_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Workload:
    """A handle on one Job, InferenceService or router's Deployment."""

    api: Api
    kind: str
    name: str

    def get(self) -> Manifest | None:
        return self.api.get(self.kind, self.name)

    def pods(self) -> list[Manifest]:
        """Lists its pods, oldest first."""
        if self.kind == "Deployment":
            labels = selector(live["spec"]["selector"]["matchLabels"]) if (live := self.get()) else None
        else:
            labels = f"{'batch.kubernetes.io/job-name' if self.kind == 'Job' else SERVICE_LABEL}={self.name}"
        found = self.api.find("Pod", labels) if labels else []
        return sorted(found, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def diagnose(self) -> Health:
        found = self.get()
        if found is None or found["metadata"].get("deletionTimestamp"):
            return Health("failed", f"the {self.kind} was deleted. Refresh the stack, and `up` makes it again")
        pods = self.pods()
        if self.kind == "Job":  # the pods of a Job that this one replaces may still be stopping
            uid = found["metadata"]["uid"]
            pods = [pod for pod in pods if any(o["uid"] == uid for o in pod["metadata"].get("ownerReferences", []))]
        others = {"Job": diagnosis.diagnose_job, "Deployment": diagnosis.diagnose_deployment}
        diagnose = others.get(self.kind, diagnosis.diagnose_endpoint)
        health = diagnose(found, pods, [])
        # Events are the most expensive list to fetch, and add nothing once a container runs.
        if health.state == "waiting" and not health.log:
            return diagnose(found, pods, self._events(found, pods))
        return health

    def log(self) -> str:
        """Returns the end of its newest pod's log."""
        return "\n".join(
            format_log_line(line)
            for pod in self.pods()[-1:]
            for container in conditions.container_statuses(pod)
            for line in self.api.log(pod["metadata"]["name"], container["name"], _KEPT_LINES).splitlines()
        )

    def _events(self, found: Manifest, pods: list[Manifest]) -> list[Manifest]:
        if unready := [pod for pod in pods if self.kind == "Job" or not conditions.is_ready(pod)]:
            return self.api.find("Event", fields=f"involvedObject.uid={unready[-1]['metadata']['uid']}")
        own = self.api.find("Event", fields=f"involvedObject.uid={found['metadata']['uid']}")
        return own + self.api.find("Event", fields="reason=FailedCreate")


def wait_for_job(job: Workload, reporter: Reporter) -> None:
    """Waits until the Job succeeds. There is no timeout here, since the Job has its own deadline."""
    shown = _ChangeReporter(reporter)

    def show(health: Health) -> None:
        lines = job.api.log(health.log.pod, health.log.container, 10).splitlines() if health.log else []
        latest = next(filter(None, map(parse_progress, reversed(lines))), None)
        shown.report(*(latest or (health.text, None)))

    health = _poll(job, reporter, show)
    if health.state == "done":
        show(health)
        return
    message = _last_lines(job.api, health.log)
    if health.refused and message:
        raise RefusedError(message)
    # A Job that runs out of time takes its pods, and their logs, with it.
    last_seen = f" Its last state: {shown.text.rstrip('.')}." if health.timed_out and shown.text else ""
    raise SlipwayError(_with_log(f"The build {job.name} failed: {health.text}", message) + last_seen)


def wait_for_endpoint(
    service: Workload, controller_timeout: float, reporter: Reporter, make_room: Callable[[], None] = lambda: None
) -> None:
    """Waits until the service is ready. KServe has `controller_timeout` seconds to give it any status."""
    started, shown = time.monotonic(), _ChangeReporter(reporter)
    found = service.get()
    start_timeout = inference_service.read_start_seconds(found) if found else 0

    def report_or_time_out(health: Health) -> None:
        shown.report(f"waiting: {health.text}")
        if health.lacks_room:
            make_room()
        waited = time.monotonic() - started
        if health == diagnosis.NOT_RECONCILED and waited > min(controller_timeout, start_timeout):
            raise SlipwayError(
                f"The InferenceService {service.name} has no status after {waited:.0f} s: no controller picked it up. "
                "Check that KServe's controller is running and watches this namespace (`slipway doctor`)."
            )
        if waited > start_timeout:
            text = f"{service.name} was not ready within {start_timeout} s (cluster.deadlines.start): {health.text}"
            raise SlipwayError(_with_log(text, _last_lines(service.api, health.log)))

    health = _poll(service, reporter, report_or_time_out)
    if health.state == "failed":
        message = _with_log(f"{service.name} cannot start: {health.text}", _last_lines(service.api, health.log))
        raise _start_error(message, health)


def wait_for_deployment(router: Workload, timeout: float, reporter: Reporter) -> None:
    started, shown = time.monotonic(), _ChangeReporter(reporter)

    def report_or_time_out(health: Health) -> None:
        shown.report(f"waiting for the router: {health.text}")
        if time.monotonic() - started > timeout:
            raise SlipwayError(
                f"The router was not ready within {timeout:g} s (cluster.deadlines.start): {health.text}."
            )

    if (health := _poll(router, reporter, report_or_time_out)).state == "failed":
        message = _with_log(f"The router cannot start: {health.text}", _last_lines(router.api, health.log))
        raise _start_error(message, health)


def _start_error(message: str, health: Health) -> SlipwayError:
    if _OLDER_IMAGE.search(message):
        return RefusedError(f"{message}\nOne of the platform's images is from an earlier release. Build new ones.")
    return RefusedError(message) if health.refused else SlipwayError(message)


def format_log_line(line: str) -> str:
    progress = parse_progress(line)
    return f"progress: {progress[0]}" if progress else line


class _ChangeReporter:
    """Passes a report on only if its text differs from the last one."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter, self.text = reporter, ""

    def report(self, text: str, fraction: float | None = None) -> None:
        if text != self.text:
            self.text = text
            self.reporter.report(text, fraction)


def _poll(workload: Workload, reporter: Reporter, on_waiting: Callable[[Health], None]) -> Health:
    last_answer = grace_start = time.monotonic()
    while True:
        try:
            if (health := workload.diagnose()).state != "waiting":
                return health
            if health.grace_seconds is None:
                grace_start = time.monotonic()
            elif time.monotonic() - grace_start > health.grace_seconds:
                return replace(health, state="failed")
            on_waiting(health)
            last_answer = time.monotonic()
        except ApiError as error:
            if not error.is_transient or time.monotonic() - last_answer > _OUTAGE_TIMEOUT_SECONDS:
                raise
        reporter.pause(_POLL_SECONDS)


def _last_lines(api: Api, log: LogSource | None) -> str:
    if log is None:
        return ""
    text = api.log(log.pod, log.container, _KEPT_LINES, log.previous)
    if not text.strip() or text.startswith("unable to retrieve container logs"):
        text = log.fallback
    lines = [line for line in text.splitlines() if line.strip() and not parse_progress(line)]
    return "\n".join(lines[-_SHOWN_LINES:])[-4000:]


def _with_log(what: str, log: str) -> str:
    indented = "".join(f"\n  {line}" for line in log.splitlines())
    return what.rstrip(".") + (f". Its log ends:{indented}" if log else ".")
