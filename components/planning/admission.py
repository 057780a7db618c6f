"""Checks a submission's update against its channels, its target and the platform's caps."""

from functools import partial

import pulumi

from components.planning import api_keys
from components.runtime import log, read_stack_outputs_if_any
from stack_state.journal import Journal
from stack_state.records import SubmissionRecord
from stack_state.site import Site
from targets import capacity, shared_resources
from targets.channels import require_not_member
from targets.hosts import host_for
from targets.leases.engines import engines_at


def admit(record: SubmissionRecord, previous: SubmissionRecord | None) -> None:
    """Refuses an update that would break a channel, exceed a cap or fail on its target. Then reserves its place."""
    site, plan, dry_run = record.site, record.plan, pulumi.runtime.is_dry_run()
    caps, developer = plan.platform.capacity, plan.spec.developer_uid or ""
    is_capped = record.active and caps.is_limited
    if previous and previous.active:
        _validate_member_change(record, previous)
    elif is_capped:
        capacity.require_free_place(site, caps, developer, partial(_find_developer, site))
    host_for(site).updates.validate(site, plan, previous.plan if previous else None, record.active, dry_run)
    serving = previous.plan if previous and previous.active else None
    if record.active and plan.engine and plan != serving:
        log("note", f"Cost: {'. '.join(shared_resources.admit(site, plan, serving, engines_at(site)))}")
    # The place is taken after every other refusal, so that a refused update holds none.
    if dry_run or not is_capped:
        return
    if previous and previous.active:
        capacity.register(site, developer)
    else:
        capacity.reserve(site, caps, developer, partial(_find_developer, site))


def _validate_member_change(record: SubmissionRecord, previous: SubmissionRecord) -> None:
    site, plan = record.site, record.plan
    is_rekeyed = record.api_key != previous.api_key
    changes_mode = plan.serving_class and plan.platform.cluster.mode != previous.plan.platform.cluster.mode
    if record.active and not (is_rekeyed or changes_mode):
        return
    tables = host_for(site).channels.states(site)
    if changes_mode or not record.active:
        require_not_member(site, tables, "given another cluster.mode" if record.active else "deactivated")
    if is_rekeyed:
        api_keys.check_member_key_change(record, tables)


def _find_developer(site: Site, identifier: str) -> str:
    status = Journal.at(site).stack(identifier).status()
    if status and status.developer_uid:
        return status.developer_uid
    text = read_stack_outputs_if_any(identifier).get("record")
    return (SubmissionRecord.read(text).plan.spec.developer_uid or "") if text else ""
