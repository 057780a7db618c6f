"""Applies the caps on endpoints to a batch of submissions, in order, before any of them is deployed."""

from collections.abc import Iterable

from fleet.core import Fleet
from fleet.expiry import stays_without_endpoint
from stack_state.stacks import ChannelStack
from submission.reading import SubmissionFile, with_derived_fields

_COUNTED_STATES = ("deployed", "stopped", "pending")


def capacity_refusals(fleet: Fleet, files: Iterable[SubmissionFile]) -> dict[str, str]:
    """Returns the refusal for each id that would exceed a cap. Each update later checks the live endpoints again."""
    capacity = fleet.platform.capacity
    if not capacity.is_limited:
        return {}
    entries = {
        entry.status.submission_id: entry for entry in fleet.entries() if not isinstance(entry.stack, ChannelStack)
    }
    live = {name: e.status.developer_uid for name, e in entries.items() if e.status.state in _COUNTED_STATES}
    refused = {}
    for file in files:
        name = file.submission_id
        if stays_without_endpoint(fleet, entries.get(name), file):
            continue
        developer = with_derived_fields(file.spec, name).developer_uid or ""
        if problem := capacity.refusal(name, developer, live):
            refused[name] = problem
        else:
            live[name] = developer
    return refused
