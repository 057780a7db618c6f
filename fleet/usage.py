"""Sums the engines' records up: requests, tokens, idle time, GPU-hours and cost."""

import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from components.progress import Message
from fleet.automation.workspace import Listener, ignore_progress
from fleet.core import Fleet
from stack_state.journal import parse_or_none
from stack_state.site import USAGE_FOLDER
from stack_state.status import status_from_events
from submission.platform import Platform
from submission.usage import USAGE_FORMAT, HourlyUse, UsageRecord, day_of

Grouping = Literal["submission", "developer", "engine"]

_READ_THREADS, _RECORDS_AT_A_TIME = 16, 64


@dataclass
class Usage:
    # None for the time in which an engine had no submission, or was a spare.
    name: str | None
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # The time for which it was deployed, and the part of that in minutes with no real request.
    deployed_hours: float = 0
    idle_hours: float = 0
    gpu_hours: float = 0
    # None if some of its hours are of a serving class with no price.
    cost: float | None = 0


@dataclass(frozen=True)
class UsageReport:
    # The period as Unix times, widened to whole hours but no further than now.
    since: float
    until: float
    # The most GPU-hours come first.
    entries: list[Usage]


def usage(
    fleet: Fleet, since: float, until: float, by: Grouping = "submission", listener: Listener = ignore_progress
) -> UsageReport:
    since, until = since // 3600 * 3600, min(-(-until // 3600) * 3600, time.time())
    totals: dict[str, Usage] = {}
    # Replicas overlap, so each hour's minutes are merged before they are counted.
    minutes: dict[tuple[str, int], tuple[int, int]] = defaultdict(lambda: (0, 0))
    for record, use in _uses(fleet, since, until, listener):
        name = use.engine if by == "engine" else use.submission_id
        price, hours = _price(fleet.platform, record.serving_class), use.seconds / 3600
        cost = None if price is None else price * hours
        counts = use.requests, use.prompt_tokens, use.completion_tokens
        _add(totals, name, Usage(name, *counts, gpu_hours=hours * record.gpus, cost=cost))
        deployed, busy = minutes[name, use.hour]
        minutes[name, use.hour] = deployed | use.deployed_minutes, busy | use.busy_minutes
    for (name, _), (deployed, busy) in minutes.items():
        totals[name].deployed_hours += deployed.bit_count() / 60
        totals[name].idle_hours += (deployed & ~busy).bit_count() / 60
    if by == "developer":
        totals = _by_developer(fleet, totals)
    return UsageReport(since, until, sorted(totals.values(), key=lambda each: (-each.gpu_hours, each.name or "")))


def _uses(fleet: Fleet, since: float, until: float, listener: Listener) -> Iterator[tuple[UsageRecord, HourlyUse]]:
    store, days = fleet.journal.store, (day_of(max(0, since)), day_of(max(0, until)))
    keys = [entry.key for entry in store.entries(USAGE_FOLDER)]
    keys = [key for key in keys if days[0] <= key.removeprefix(USAGE_FOLDER).partition(".")[0] <= days[1]]
    with ThreadPoolExecutor(_READ_THREADS) as pool:
        for start in range(0, len(keys), _RECORDS_AT_A_TIME):
            batch = keys[start : start + _RECORDS_AT_A_TIME]
            for key, data in zip(batch, pool.map(store.get, batch), strict=True):
                if (record := parse_or_none(UsageRecord, data)) and record.format <= USAGE_FORMAT:
                    yield from ((record, use) for use in record.hours if since <= use.hour < until)
                elif data is not None:
                    listener(Message(kind="warning", text=f"{key} is damaged or of a later Slipway, and is left out."))


def _price(platform: Platform, serving_class: str) -> float | None:
    """On one machine an engine has no class, and the first one's price applies."""
    classes = (each for each in platform.serving_classes if serving_class in ("", each.name))
    return next((each.price_per_hour for each in classes), None)


def _by_developer(fleet: Fleet, submissions: dict[str, Usage]) -> dict[str, Usage]:
    events, developers = fleet.journal.status_events(list(filter(None, submissions))), dict[str, Usage]()
    for name, own in submissions.items():
        status = status_from_events(name, events.get(name, []))
        _add(developers, (status and status.developer_uid) or ("unknown" if name else ""), own)
    return developers


def _add(totals: dict[str, Usage], name: str, more: Usage) -> None:
    total = totals.setdefault(name, Usage(name or None))
    for field in ("requests", "prompt_tokens", "completion_tokens", "deployed_hours", "idle_hours", "gpu_hours"):
        setattr(total, field, getattr(total, field) + getattr(more, field))
    total.cost = None if total.cost is None or more.cost is None else total.cost + more.cost


def silent_submissions(fleet: Fleet, reported: set[str | None]) -> list[str]:
    """Lists the running submissions whose engines have reported nothing."""
    deployed = (entry.status for entry in fleet.entries() if entry.status.state == "deployed" and entry.stack)
    return sorted(each.submission_id for each in deployed if each.model_repo and each.submission_id not in reported)
