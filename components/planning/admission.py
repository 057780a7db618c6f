"""Checks a submission's update against the rest of the platform: its channels and the caps on endpoints."""

from functools import partial

import pulumi

from components.planning import api_keys
from components.runtime import read_stack_outputs_if_any
from stack_state.journal import Journal
from stack_state.records import SubmissionRecord
from stack_state.site import Site
from targets import capacity
from targets.channels import require_not_member
from targets.hosts import host_for


def admit(record: SubmissionRecord, previous: SubmissionRecord | None) -> None:
    """Refuses an update that would break a channel or exceed a cap."""
    site, plan = record.site, record.plan
    if previous and previous.active:
        _validate_member_change(record, previous)
    elif record.active and plan.platform.capacity.is_limited:
        capacity.require_free_place(
            site, plan.platform.capacity, plan.spec.developer_uid or "", partial(_find_developer, site)
        )


def reserve_place(record: SubmissionRecord, previous: SubmissionRecord | None) -> None:
    """Takes one of a capped platform's places. It comes after every refusal, so that a refused update holds none."""
    site, caps = record.site, record.plan.platform.capacity
    developer = record.plan.spec.developer_uid or ""
    if pulumi.runtime.is_dry_run() or not (record.active and caps.is_limited):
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
    tables = host_for(site).channels.routing_tables(site)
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
