"""Handing out the platform's places to several submissions at once, in order, by what the backend holds."""

from collections.abc import Iterable

from fleet.core import Fleet
from submission.reading import SubmissionFile, completed

_HOLDING_A_PLACE = ("deployed", "stopped", "pending")


def refusals(fleet: Fleet, files: Iterable[SubmissionFile]) -> dict[str, str]:
    """By id, for those that would be over a cap. The program judges each again, by what is really there."""
    capacity = fleet.platform.capacity
    if not capacity.is_limited:
        return {}
    entries = {entry.status.submission_id: entry for entry in fleet.entries() if not entry.traffic}
    live = {name: e.status.developer_uid for name, e in entries.items() if e.status.state in _HOLDING_A_PLACE}
    refused = {}
    for file in files:
        name = file.submission_id
        if fleet.gets_no_endpoint(entries.get(name), file):
            continue
        developer = completed(file.spec, name).developer_uid or ""
        if problem := capacity.objection(name, developer, live):
            refused[name] = problem
        else:
            live[name] = developer
    return refused
