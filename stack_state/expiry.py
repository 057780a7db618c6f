"""The rules for expired submissions: when one stays expired, and what it keeps when it comes back.

A deactivated submission says in its record that it has expired. A destroyed one leaves markers in the journal, which
never expire, and its last plan, which keeps the pinned commits. The journal holds no secret, so the API key is lost.
"""

import hashlib
import json

from stack_state.backends import without_organization
from stack_state.events import UPDATE_FAILED, Event
from stack_state.journal import StackJournal, stack_journal
from stack_state.records import SubmissionRecord, spec_as_deployed, with_portable_paths
from stack_state.site import Site
from stack_state.status import DEPLOYED_STATES
from submission.errors import ExpiredError, RefusedError
from submission.plan import Plan
from submission.platform import Platform
from submission.settings.serving import API_KEY_VARIABLE
from submission.spec import Spec

# This marker says that the endpoint had no API key. Any other marker is the digest of an expired file.
_WAS_OPEN = "open"


def expired_error(identifier: str) -> ExpiredError:
    return ExpiredError(
        f"{identifier} has expired, and stays so until its file changes or `slipway redeploy {identifier}` is run."
    )


def stays_inactive(record: SubmissionRecord, spec: Spec, platform: Platform) -> bool:
    """Returns True if expiry deactivated the submission, and `spec` is still the same as it was then."""
    return record.expired and _plan_digest(record.plan) == _file_digest(spec, record.plan.submission_id, platform)


def stays_destroyed(journal: StackJournal, spec: Spec, platform: Platform) -> bool:
    """Returns True if expiry destroyed the submission, and `spec` is still the same as it was then."""
    markers = _markers(journal).values()
    return bool(markers) and _file_digest(spec, journal.submission_id, platform) in markers


def was_destroyed(journal: StackJournal) -> bool:
    return any(marker != _WAS_OPEN for marker in _markers(journal).values())


def mark_destroyed(record: SubmissionRecord) -> None:
    """Stores what a later revival needs. Call it before the stack is destroyed."""
    journal = stack_journal(record.site)
    journal.write(Event(kind="expiry", data=record.plan.model_dump(mode="json")))
    for marker in [*([] if record.api_key else [_WAS_OPEN]), _plan_digest(record.plan)]:
        journal.store.put(f"{journal.submission_id}/expired/{journal.owner_id}.{marker}", b"")
    journal.record_expiry()


def clear_markers(journal: StackJournal) -> None:
    journal.store.delete(list(_markers(journal)))


def last_served_plan(site: Site) -> Plan | None:
    """Returns the plan that a destroyed submission last served, or None once the journal has dropped it."""
    served = attempted = None
    for event in stack_journal(site).events():
        if event.kind == "expiry":
            served = event.data
        elif event.kind == "plan":
            attempted = event.data
        elif event.kind == "status" and event.name in (*DEPLOYED_STATES, UPDATE_FAILED):
            served, attempted = (attempted if event.name in DEPLOYED_STATES else None) or served, None
    if served is None:
        return None
    record = SubmissionRecord.read(json.dumps({"plan": served, "site": site.model_dump(mode="json")}))
    return record.require_known_format().plan


def validate_revival(site: Site, last_plan: Plan | None, plan: Plan, is_key_given: bool) -> list[str]:
    """Refuses to revive without an API key an endpoint that may have had one. Returns warnings of other changes."""
    identifier = site.submission_id
    was_open = not last_plan.key_fingerprint if last_plan else _WAS_OPEN in _markers(stack_journal(site)).values()
    if not (was_open or is_key_given or plan.key_fingerprint):
        raise RefusedError(
            f"{identifier} {'had' if last_plan else 'may have had'} an API key when it expired, and the key went with "
            f"its stack. Give it again in {API_KEY_VARIABLE}, or set that to `none` for an endpoint without a key."
        )
    if last_plan is None:
        return [f"The journal no longer holds the commits that {identifier} served, so they are chosen anew."]
    if plan.key_fingerprint and plan.key_fingerprint != last_plan.key_fingerprint:
        return [f"{identifier} comes back with another API key than it had when it expired."]
    return []


def _markers(journal: StackJournal) -> dict[str, str]:
    """Returns the stack's markers by the keys of their objects, which are named `<owner id>.<marker>`."""
    owners = (journal.owner_id, without_organization(journal.owner_id))
    keys = (entry.key for entry in journal.store.entries(f"{journal.submission_id}/expired/"))
    names = {key: key.rpartition("/")[2].partition(".") for key in keys}
    return {key: marker for key, (owner, _, marker) in names.items() if owner in owners}


def _plan_digest(plan: Plan) -> str:
    return _file_digest(plan.spec, plan.submission_id, plan.platform)


def _file_digest(spec: Spec, identifier: str, platform: Platform) -> str:
    """Hashes what the submission's file says. The hash is the same in any clone, and ignores the default reward."""
    spec, default = spec_as_deployed(spec, identifier, platform), platform.default_reward
    has_default_reward = default is not None and spec.reward_repo == default.repo
    added = {"reward_repo", "reward_revision", *(["reward_formatter"] if default and default.formatter else [])}
    text = with_portable_paths(spec).model_dump_json(
        exclude_defaults=True, exclude=added if has_default_reward else None
    )
    return hashlib.sha256(text.encode()).hexdigest()[:16]
