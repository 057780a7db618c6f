"""Deactivating and destroying what the platform's lifetimes say is due."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal

from components import revival
from fleet.core import Fleet
from fleet.listing import Entry
from fleet.state import Holding, StackState
from fleet.teardown import destroy
from fleet.update import deactivate_expired
from fleet.workspace import Listener, ignore
from submission.errors import SlipwayError
from submission.settings.lifetimes import age_text, seconds_of
from targets.channels import membership, names_holding
from targets.hosts import host_of
from targets.usage import last_request

_AT_A_TIME = 8


@dataclass(frozen=True)
class Due:
    submission_id: str
    action: Literal["deactivate", "destroy"]
    reason: str
    # Why it stays all the same.
    spared: str = ""
    done: bool = False


def due(fleet: Fleet, listener: Listener = ignore) -> list[Due]:
    """Also what is spared, or may be due for all that is known. It changes nothing."""
    with ThreadPoolExecutor(_AT_A_TIME) as pool:
        found = pool.map(lambda entry: _judge(fleet, entry), fleet.entries(listener))
        return sorted(filter(None, found), key=lambda each: each.submission_id)


def expire(fleet: Fleet, selected: Due, listener: Listener = ignore) -> Due:
    """It is judged again under its lock."""
    identifier = selected.submission_id

    def objection(entry: Entry, state: StackState | None) -> str | None:
        now = _judge(fleet, entry)
        if now is None or now.action != selected.action or now.spared:
            return now.spared if now and now.spared else "it is no longer due"
        if now.action == "destroy" and state and (record := state.record):
            revival.remember(record)
        return None

    if selected.action == "destroy":
        spared = destroy(fleet, identifier, listener, if_exists=True, objection=objection).reason
    else:
        spared = deactivate_expired(fleet, identifier, objection, listener) or ""
    return replace(selected, spared=spared, done=not spared)


def _judge(fleet: Fleet, entry: Entry) -> Due | None:
    if not (entry.held and entry.held.is_managed and (checked := entry.held.holding.checked)) or checked.traffic:
        return None
    holding, rules, identifier = entry.held.holding, fleet.platform.lifetimes, entry.status.submission_id
    age = time.time() - (checked.since or holding.changed or time.time())
    found = None
    if checked.url:
        found = _of_a_live_one(holding, checked.revision, age, rules.deactivate_idle, rules.deactivate_after)
    elif rules.destroy_inactive and age > seconds_of(rules.destroy_inactive):
        found = Due(identifier, "destroy", f"it has been inactive for {age_text(age)}")
    if found and rules.protects(identifier):
        return replace(found, spared="the platform protects it")
    if found and not found.spared:
        try:
            names = names_holding(host_of(holding.site).tables(holding.site), identifier, holding.site.backend)
        except SlipwayError as error:
            return replace(found, spared=f"its channels cannot be learnt: {str(error).rstrip('.')}")
        return replace(found, spared=f"it is {membership(names)}") if names else found
    return found


def _of_a_live_one(holding: Holding, revision: str, age: float, idle: str | None, after: str | None) -> Due | None:
    is_old = after is not None and age > seconds_of(after)
    if not (is_old or (idle and age > seconds_of(idle))):
        return None
    found = Due(holding.site.submission_id, "deactivate", f"it was deployed {age_text(age)} ago")
    try:
        unused = time.time() - last_request(host_of(holding.site).usage(holding.site, revision).values())
    except SlipwayError as error:
        return replace(found, spared=f"its use cannot be learnt: {str(error).rstrip('.')}")
    if idle and unused > seconds_of(idle):
        return replace(found, reason=f"it has had no request for {age_text(unused)}")
    return found if is_old else None
