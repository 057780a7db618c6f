"""Each submission's state: the journal's word, corrected by the backend's."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from cli.fleet import Fleet
from storage.journal import Status
from submission.errors import SlipwayError
from targets.local.engine_watch import providers_are_gone

# How long an update may show no sign of life: here until its provider starts, elsewhere for longer than any build.
_SILENCE = {"local": 60, "kubernetes": 6 * 3600}


def all_statuses(fleet: Fleet) -> list[Status]:
    """Newest first."""
    stacks = fleet.stacks()
    ids = sorted({*stacks, *fleet.journal.ids()})
    written = fleet.journal.statuses(ids)
    with ThreadPoolExecutor(4) as pool:
        statuses = pool.map(lambda name: _corrected(fleet, name, written.get(name), stacks.get(name, {})), ids)
        return sorted(filter(None, statuses), key=lambda status: status.updated, reverse=True)


def status_of(fleet: Fleet, identifier: str, resources: int) -> Status | None:
    return _corrected(fleet, identifier, fleet.journal.status(identifier), {"resourceCount": resources})


def _corrected(fleet: Fleet, name: str, status: Status | None, summary: dict[str, Any]) -> Status | None:
    exists = bool(summary.get("resourceCount"))
    if status is None:
        return _from_state(fleet, name) if exists else None
    if status.state == "pending" and not summary.get("updateInProgress") and _has_died(fleet, status):
        return status.model_copy(update={"state": "failed", "reason": status.reason or "Its update was killed."})
    if status.state in ("deployed", "inactive") and not exists:
        reason = "This backend has no such stack. If no other backend has it, `slipway gc` finds what it left."
        return status.model_copy(update={"state": "torndown", "reason": reason, "url": ""})
    return status


def _has_died(fleet: Fleet, status: Status) -> bool:
    is_silent = time.time() - status.updated > _SILENCE[fleet.platform.target]
    return is_silent and providers_are_gone(fleet.site(status.submission_id), patience=0)


def _from_state(fleet: Fleet, name: str) -> Status | None:
    """For a stack that has outlived its journal. It is written back, so that the next listing is quick again."""
    state = fleet.state(name)
    if state is None or state.site is None or state.site.submission_id != name:
        return None  # the platform's stack, under a name of the user's choice
    if state.record is None:
        return Status(submission_id=name, state="failed", reason="No update has succeeded; its journal has expired.")
    spec, url = state.record.plan.spec, state.outputs["url"]
    with suppress(SlipwayError):  # read-only credentials
        fleet.journal.succeed(name, spec, url)
    return Status(
        submission_id=name, state="deployed" if url else "inactive", model_repo=spec.model_repo, url=url or ""
    )
