"""What a submission keeps when it comes back after `slipway expire` has destroyed its stack.

The journal keeps its plan, and with it the pinned commits and defaults. It keeps no secret, so the API key must be
given again.
"""

import json

from components.admission import own_digest
from components.record import Recorded, read_record
from storage.journal import CHECKED, FAILED, Event
from submission.errors import RefusedError
from submission.plan import Plan
from submission.settings.serving import API_KEY_VARIABLE
from targets.site import Site


def remember(record: Recorded) -> None:
    """Writes what a revival needs, before the stack is destroyed."""
    plan, identifier, journal = record.plan, record.plan.submission_id, record.site.journal()
    journal.write(identifier, Event(kind="expiry", data=plan.model_dump(mode="json")))
    journal.mark_expired(identifier, own_digest(plan.spec, identifier, plan.platform), was_open=not record.api_key)
    journal.note_expiry(identifier)


def expired_plan(site: Site) -> Plan | None:
    """The plan that last served, for as long as the journal's events last."""
    served = attempted = None
    for event in site.journal().events(site.submission_id):
        if event.kind == "expiry":
            served = event.data
        elif event.kind == "plan":
            attempted = event.data
        elif event.kind == "status" and event.name in (*CHECKED, FAILED):
            served, attempted = (attempted if event.name in CHECKED else None) or served, None
    if served is None:
        return None
    return read_record(json.dumps({"plan": served, "site": site.model_dump(mode="json")})).must_be_understood().plan


def check_revival(site: Site, expired: Plan | None, plan: Plan, is_key_given: bool) -> list[str]:
    """Refuses to open an endpoint that may have had a key. Returns warnings of whatever else will not be as it was."""
    identifier, warnings = site.submission_id, []
    was_open = not expired.key_fingerprint if expired else site.journal().expired_without_key(identifier)
    if not (was_open or is_key_given or plan.key_fingerprint):
        raise RefusedError(
            f"{identifier} {'had' if expired else 'may have had'} an API key when it expired, and the key went with "
            f"its stack. Give it again in {API_KEY_VARIABLE}, or set that to `none` for an endpoint without a key."
        )
    if expired is None:
        warnings.append(f"The journal no longer holds the commits that {identifier} served, so they are chosen anew.")
    elif plan.key_fingerprint and plan.key_fingerprint != expired.key_fingerprint:
        warnings.append(f"{identifier} comes back with another API key than it had when it expired.")
    return warnings
