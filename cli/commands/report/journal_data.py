"""Extracts the report's data from journal events, which may be incomplete or from another release."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from checks.stress.results import Attempt, Verdict
from stack_state import events as steps
from stack_state.events import Event
from stack_state.journal import parse_or_none
from submission.channel import without_zeros
from submission.escaping import escaped
from submission.plan import Plan
from submission.stored import restore

# Colour codes and carriage returns are removed from logs, since escaping them would only add clutter.
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\r")


@dataclass
class TimelineRun:
    """One update or teardown: its stages, and the status that it ended in."""

    started: float
    stages: list[Event] = field(default_factory=list)
    outcome: Event | None = None

    @property
    def seconds(self) -> float:
        return max((event.time for event in self.stages), default=self.started) - self.started

    def phases(self, stage: Event) -> list[Event]:
        """Returns the parts of an engine's start as stages. Those of an engine that was merely joined came earlier."""
        phases = sorted(stage.data.get("phases", []), key=lambda phase: phase["started"])
        return [
            Event(kind="stage", name=each["name"], time=each["started"] + each["seconds"], seconds=each["seconds"])
            for each in phases
            if each["started"] >= self.started
        ]

    def span(self, stage: Event) -> tuple[float, float]:
        """Returns the offset and the width of the stage's bar, in percent."""
        total = self.seconds or 1
        return 100 * (stage.time - stage.seconds - self.started) / total, 100 * stage.seconds / total


@dataclass(frozen=True)
class StressCheckRun:
    time: float
    on_demand: bool
    verdict: Verdict


# The name of the journal events that `slipway stress` writes.
ON_DEMAND = "on demand"


def timeline_runs(events: list[Event]) -> list[TimelineRun]:
    found: list[TimelineRun] = []
    for event in map(_with_state_name, events):
        if event.kind not in ("plan", "stage", "status"):
            continue
        starts_run = event.kind == "plan" or (event.kind == "status" and event.name == "torndown")
        if not found or found[-1].outcome or (starts_run and found[-1].stages):
            found.append(TimelineRun(event.time))
        if event.kind == "stage":
            found[-1].started = min(found[-1].started, event.time - event.seconds)
            found[-1].stages = sorted([*found[-1].stages, event], key=lambda stage: stage.time - stage.seconds)
        elif event.kind == "status" and event.name != "pending":
            found[-1].outcome = event
    return [run for index, run in enumerate(found) if not _is_repeated_failure(run, found[:index])]


def _with_state_name(event: Event) -> Event:
    states = {
        steps.FIRST_UPDATE_STARTED: "pending",
        steps.NAME_CLAIMED: "pending",
        steps.TEARDOWN_STARTED: "pending",
        steps.UPDATE_FAILED: "failed",
        steps.TEARDOWN_FINISHED: "torndown",
    }
    return event.model_copy(update={"name": states.get(event.name, event.name)}) if event.kind == "status" else event


def _is_repeated_failure(run: TimelineRun, earlier: list[TimelineRun]) -> bool:
    """Returns True for the copy of a failure that `slipway up` writes after cleaning up."""
    if run.stages or run.outcome is None or run.outcome.ok or run.outcome.name == "torndown":
        return False
    return any(other.outcome and other.outcome.text == run.outcome.text for other in earlier[-2:])


def stress_checks(events: list[Event]) -> list[StressCheckRun]:
    found = [
        StressCheckRun(event.time, event.name == ON_DEMAND, verdict)
        for event in events
        if event.kind == "verdict" and (verdict := parse_or_none(Verdict, event.data)) and verdict.attempts
    ]
    later = [event for event in events if event.kind == "attempt" and (not found or event.time > found[-1].time)]
    if attempts := [attempt for event in later if (attempt := parse_or_none(Attempt, event.data))]:
        text = "\n".join(["The check has no verdict: it was stopped, or is still running.", *attempts[-1].problems])
        unfinished = Verdict(passed=False, text=text, timeout=0, attempts=attempts)
        found.append(StressCheckRun(later[-1].time, later[-1].name == ON_DEMAND, unfinished))
    return found


def share_periods(events: list[Event]) -> list[Event]:
    """Returns each change of who had a channel's traffic, the latest first, without the members that had none."""
    changes = (each.model_copy(update={"data": without_zeros(each.data)}) for each in events if each.kind == "shares")
    return [next(same) for _, same in groupby(changes, key=lambda each: each.data)][::-1]


def last_plan(events: list[Event]) -> dict[str, Any]:
    """Returns the latest plan. If preflight refused the submission, it holds only the `spec`."""
    return next((event.data for event in reversed(events) if "spec" in event.data), {})


def profiles_by_revision(events: list[Event]) -> dict[str, str]:
    found = {}
    for plan in (restore(Plan, event.data) for event in events if event.kind == "plan"):
        with suppress(AttributeError):  # the stored plan lacks a field
            found[plan.revision] = str(plan.spec.profile)
    return found


def worst_error(events: list[Event], plan: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the largest quantization error of the plan's model, as its manifest recorded it."""
    model = plan.get("model") or {}
    uri = f"s3://{model.get('bucket')}/{model.get('prefix')}".rstrip("/")
    built = (event.data for event in reversed(events) if event.kind == "stage" and "worst_error" in event.data)
    return next((data["worst_error"] for data in built if data["uri"].rstrip("/") == uri), None)


def latest_logs(events: list[Event]) -> dict[str, str]:
    return {
        event.name: escaped(_TERMINAL_CODES.sub("", event.text), prose=True) for event in events if event.kind == "log"
    }


def flatten(document: object, path: str = "") -> Iterator[tuple[str, str]]:
    """Yields dotted names and values. A string is quoted if its line breaks or outer spaces would be invisible."""
    if isinstance(document, dict):
        for key, value in document.items():
            yield from flatten(value, f"{path}.{key}" if path else key)
    elif isinstance(document, str) and document and document == escaped(document).strip():
        yield path, document
    elif document is not None:
        yield path, escaped(json.dumps(document, ensure_ascii=False))
