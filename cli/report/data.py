"""A submission's journal, arranged for its page. The journal may be partial, expired, or from another release."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from checks.stress.results import Attempt, Verdict
from stack_state.events import (
    FIRST_UPDATE_STARTED,
    NAME_CLAIMED,
    TEARDOWN_FINISHED,
    TEARDOWN_STARTED,
    UPDATE_FAILED,
    Event,
)
from submission.escaping import escaped
from submission.plan import Plan
from submission.stored import restore

_Document = TypeVar("_Document", bound=BaseModel)
# Colours and redrawn lines would only be clutter if they were spelt out.
_STYLING = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\r")


@dataclass
class Run:
    """One update or teardown: its stages, and the status that it ended in."""

    began: float
    stages: list[Event] = field(default_factory=list)
    outcome: Event | None = None

    @property
    def seconds(self) -> float:
        return max((event.time for event in self.stages), default=self.began) - self.began

    def span(self, stage: Event) -> tuple[float, float]:
        """Where the stage's bar starts and how wide it is, in percent."""
        whole = self.seconds or 1
        return 100 * (stage.time - stage.seconds - self.began) / whole, 100 * stage.seconds / whole


@dataclass(frozen=True)
class Check:
    time: float
    on_demand: bool
    # A check that was interrupted has attempts and no verdict of its own.
    finished: bool
    verdict: Verdict


ON_DEMAND = "on demand"


def runs(events: list[Event]) -> list[Run]:
    found: list[Run] = []
    for event in map(_as_state, events):
        if event.kind not in ("plan", "stage", "status"):
            continue
        begins = event.kind == "plan" or (event.kind == "status" and event.name == "torndown")
        if not found or found[-1].outcome or (begins and found[-1].stages):
            found.append(Run(event.time))
        if event.kind == "stage":
            found[-1].began = min(found[-1].began, event.time - event.seconds)
            found[-1].stages = sorted([*found[-1].stages, event], key=lambda stage: stage.time - stage.seconds)
        elif event.kind == "status" and event.name != "pending":
            found[-1].outcome = event
    return [run for index, run in enumerate(found) if not _is_echo(run, found[:index])]


def _as_state(event: Event) -> Event:
    states = {
        FIRST_UPDATE_STARTED: "pending",
        NAME_CLAIMED: "pending",
        TEARDOWN_STARTED: "pending",
        UPDATE_FAILED: "failed",
        TEARDOWN_FINISHED: "torndown",
    }
    return event.model_copy(update={"name": states.get(event.name, event.name)}) if event.kind == "status" else event


def _is_echo(run: Run, earlier: list[Run]) -> bool:
    """After cleaning up, `slipway up` writes a failure's reason once more."""
    if run.stages or run.outcome is None or run.outcome.ok or run.outcome.name == "torndown":
        return False
    return any(other.outcome and other.outcome.text == run.outcome.text for other in earlier[-2:])


def checks(events: list[Event]) -> list[Check]:
    found = [
        Check(event.time, event.name == ON_DEMAND, True, verdict)
        for event in events
        if event.kind == "verdict" and (verdict := _parse(Verdict, event)) and verdict.attempts
    ]
    later = [event for event in events if event.kind == "attempt" and (not found or event.time > found[-1].time)]
    if attempts := [attempt for event in later if (attempt := _parse(Attempt, event))]:
        text = "\n".join(["The check has no verdict: it was stopped, or is still running.", *attempts[-1].problems])
        unfinished = Verdict(passed=False, text=text, timeout=0, attempts=attempts)
        found.append(Check(later[-1].time, later[-1].name == ON_DEMAND, False, unfinished))
    return found


def last_plan(events: list[Event]) -> dict[str, Any]:
    """Of a submission that preflight refused there is only the `spec`, in that stage's event."""
    return next((event.data for event in reversed(events) if "spec" in event.data), {})


def profiles(events: list[Event]) -> dict[str, str]:
    """By revision."""
    found = {}
    for plan in (restore(Plan, event.data) for event in events if event.kind == "plan"):
        with suppress(AttributeError):  # it lacks a part
            found[plan.revision] = str(plan.spec.profile)
    return found


def worst_error(events: list[Event], plan: dict[str, Any]) -> dict[str, Any] | None:
    """Of the plan's model, as its manifest had it."""
    model = plan.get("model") or {}
    uri = f"s3://{model.get('bucket')}/{model.get('prefix')}".rstrip("/")
    built = (event.data for event in reversed(events) if event.kind == "stage" and "worst_error" in event.data)
    return next((data["worst_error"] for data in built if data["uri"].rstrip("/") == uri), None)


def logs(events: list[Event]) -> dict[str, str]:
    """The newest of each log."""
    return {event.name: escaped(_STYLING.sub("", event.text), prose=True) for event in events if event.kind == "log"}


def fields(document: object, path: str = "") -> Iterator[tuple[str, str]]:
    """Dotted names and values. A text is quoted where its line breaks or outer spaces would not show otherwise."""
    if isinstance(document, dict):
        for key, value in document.items():
            yield from fields(value, f"{path}.{key}" if path else key)
    elif isinstance(document, str) and document and document == escaped(document).strip():
        yield path, document
    elif document is not None:
        yield path, escaped(json.dumps(document, ensure_ascii=False))


def _parse(model: type[_Document], event: Event) -> _Document | None:
    try:
        return model.model_validate(event.data)
    except ValidationError:
        return None
