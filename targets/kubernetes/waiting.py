"""Follows a Job or an InferenceService until it is done, says what it waits for, and fails as soon as it cannot be."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from submission.errors import RefusedError, SlipwayError
from targets.builds import parse_progress
from targets.kubernetes import diagnosis, endpoint
from targets.kubernetes.api import Api, ApiError
from targets.kubernetes.diagnosis import Finding, Log
from targets.kubernetes.naming import SERVICE_LABEL, Manifest
from targets.reporter import Reporter

_POLL_SECONDS = 0.5
_SHOWN_LINES = 20
_KEPT_LINES = 500
# How long the API server may be away, as during its upgrade, before a wait gives up.
_OUTAGE_SECONDS = 120


@dataclass(frozen=True)
class Watched:
    """One Job or InferenceService."""

    api: Api
    kind: str
    name: str

    def get(self) -> Manifest | None:
        return self.api.get(self.kind, self.name)

    def pods(self) -> list[Manifest]:
        """Oldest first."""
        label = "batch.kubernetes.io/job-name" if self.kind == "Job" else SERVICE_LABEL
        found = self.api.find("Pod", f"{label}={self.name}")
        return sorted(found, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def finding(self) -> Finding:
        found = self.get()
        if found is None or found["metadata"].get("deletionTimestamp"):
            return Finding("failed", f"the {self.kind} was deleted. Refresh the stack, and `up` makes it again")
        pods = self.pods()
        if self.kind == "Job":  # the pods of a Job that this one replaces may still be stopping
            uid = found["metadata"]["uid"]
            pods = [pod for pod in pods if any(o["uid"] == uid for o in pod["metadata"].get("ownerReferences", []))]
        judge = diagnosis.of_job if self.kind == "Job" else diagnosis.of_endpoint
        finding = judge(found, pods, [])
        # Events are the dearest list to fetch, and say nothing that a running container does not.
        if finding.state == "waiting" and not finding.log:
            return judge(found, pods, self._events(found, pods))
        return finding

    def log(self) -> str:
        """The end of what its newest pod has written."""
        return "\n".join(
            readable(line)
            for pod in self.pods()[-1:]
            for container in diagnosis.container_statuses(pod)
            for line in self.api.log(pod["metadata"]["name"], container["name"], _KEPT_LINES).splitlines()
        )

    def _events(self, found: Manifest, pods: list[Manifest]) -> list[Manifest]:
        if unready := [pod for pod in pods if self.kind == "Job" or not diagnosis.is_ready(pod)]:
            return self.api.find("Event", fields=f"involvedObject.uid={unready[-1]['metadata']['uid']}")
        own = self.api.find("Event", fields=f"involvedObject.uid={found['metadata']['uid']}")
        return own + self.api.find("Event", fields="reason=FailedCreate")


def await_job(job: Watched, reporter: Reporter) -> None:
    """The Job's own deadline ends the wait."""
    shown = _Changes(reporter)

    def show(finding: Finding) -> None:
        lines = job.api.log(finding.log.pod, finding.log.container, 10).splitlines() if finding.log else []
        latest = next(filter(None, map(parse_progress, reversed(lines))), None)
        shown.report(*(latest or (finding.text, None)))

    finding = _until_settled(job, reporter, show)
    if finding.state == "done":
        show(finding)
        return
    message = _last_lines(job.api, finding.log)
    if finding.refused and message:
        raise RefusedError(message)
    # A Job that runs out of time takes its pods, and their logs, with it.
    last_seen = f" Its last state: {shown.text.rstrip('.')}." if finding.late and shown.text else ""
    raise SlipwayError(_explained(f"The build {job.name} failed: {finding.text}", message) + last_seen)


def await_endpoint(service: Watched, controller_seconds: float, reporter: Reporter) -> None:
    started, shown = time.monotonic(), _Changes(reporter)
    found = service.get()
    start_seconds = endpoint.start_seconds_of(found) if found else 0

    def show(finding: Finding) -> None:
        shown.report(f"waiting: {finding.text}")
        waited = time.monotonic() - started
        if finding == diagnosis.UNSEEN and waited > min(controller_seconds, start_seconds):
            raise SlipwayError(
                f"The InferenceService {service.name} has no status after {waited:.0f} s: no controller picked it up. "
                "Check that KServe's controller is running and watches this namespace (`slipway doctor`)."
            )
        if waited > start_seconds:
            late = f"{service.name} was not ready within {start_seconds} s (cluster.deadlines.start): {finding.text}"
            raise SlipwayError(_explained(late, _last_lines(service.api, finding.log)))

    finding = _until_settled(service, reporter, show)
    if finding.state == "failed":
        message = _explained(f"{service.name} cannot start: {finding.text}", _last_lines(service.api, finding.log))
        raise RefusedError(message) if finding.refused else SlipwayError(message)


def readable(line: str) -> str:
    progress = parse_progress(line)
    return f"progress: {progress[0]}" if progress else line


class _Changes:
    """Says a thing once."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter, self.text = reporter, ""

    def report(self, text: str, fraction: float | None = None) -> None:
        if text != self.text:
            self.text = text
            self.reporter.report(text, fraction)


def _until_settled(watched: Watched, reporter: Reporter, show: Callable[[Finding], None]) -> Finding:
    answered = untroubled = time.monotonic()
    while True:
        try:
            if (finding := watched.finding()).state != "waiting":
                return finding
            if finding.patience is None:
                untroubled = time.monotonic()
            elif time.monotonic() - untroubled > finding.patience:
                return replace(finding, state="failed")
            show(finding)
            answered = time.monotonic()
        except ApiError as error:
            if not error.may_pass or time.monotonic() - answered > _OUTAGE_SECONDS:
                raise
        reporter.pause(_POLL_SECONDS)


def _last_lines(api: Api, log: Log | None) -> str:
    if log is None:
        return ""
    text = api.log(log.pod, log.container, _KEPT_LINES, log.previous)
    if not text.strip() or text.startswith("unable to retrieve container logs"):
        text = log.fallback
    lines = [line for line in text.splitlines() if line.strip() and not parse_progress(line)]
    return "\n".join(lines[-_SHOWN_LINES:])[-4000:]


def _explained(what: str, log: str) -> str:
    indented = "".join(f"\n  {line}" for line in log.splitlines())
    return what.rstrip(".") + (f". Its log ends:{indented}" if log else ".")
