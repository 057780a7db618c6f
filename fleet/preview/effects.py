"""Predicts what `up` would do to a stack, from its snapshot and its new plan.

Each build and endpoint is known by its digest, so this needs neither Pulumi's engine nor the cluster.
"""

from typing import Any

from fleet.preview.result import Effect, FieldChange, differences
from stack_state.records import SubmissionRecord, record_inputs
from stack_state.snapshot import Inventory, StackSnapshot
from submission.plan import ArtifactPlan
from submission.spec import ROLE_NAME


def changed_fields(before: SubmissionRecord | None, after: SubmissionRecord) -> list[FieldChange]:
    """Lists the fields that differ. For a new stack, those are the fields that are not at their defaults."""
    if before is None:
        spec = after.plan.resolved_spec.model_dump(mode="json", exclude_defaults=True, exclude={"submission_id"})
        return differences({}, spec)
    changes = differences(_fields(before), _fields(after))
    if before.api_key != after.api_key:
        changes.append(FieldChange("api_key", before.api_key and "(the old key)", after.api_key and "(a new key)"))
    return changes


def update_effects(state: StackSnapshot, after: SubmissionRecord) -> list[Effect]:
    plan, before, inventory = after.plan, state.record, state.inventory
    found = [_build_effect(artifact, before) for artifact in plan.artifacts if artifact.uri not in inventory.built]
    if after.active:
        found += _endpoint_effects(inventory, before, after)
    kept = {artifact.digest for artifact in plan.artifacts} | {plan.revision}
    if before and not found and inventory.owned - kept:
        found.append(Effect("cleanup", "the removal of what it no longer needs, such as a failed update's leftovers"))
    if not found and (before is None or record_inputs(before) != record_inputs(after)):
        found.append(Effect("settings", "a change of settings in place, with no rebuild, restart or check"))
    return found


def teardown_effects(state: StackSnapshot | None) -> list[Effect]:
    if state is None or not state.resources:
        return []
    if state.record is None:
        return [Effect("teardown", "a teardown of what its failed deployment left")]
    size = sum(artifact.facts.artifact_bytes for artifact in state.record.plan.artifacts)
    endpoint = "its endpoint and " if state.record.active else ""
    return [Effect("teardown", f"a teardown of {endpoint}{_gigabytes(size)} of artifacts", size)]


def _fields(record: SubmissionRecord) -> dict[str, Any]:
    shown = record_inputs(record)
    commits = {f"{role}_commit": commit for role, commit in shown["commits"].items()}
    return {**shown["spec"], **commits, "platform": shown["settings"]}


def _build_effect(artifact: ArtifactPlan, before: SubmissionRecord | None) -> Effect:
    is_rebuild = before is not None and any(old.role == artifact.role for old in before.plan.artifacts)
    source, size = artifact.facts.source_bytes, artifact.facts.artifact_bytes
    what = f"a {'rebuild' if is_rebuild else 'build'} of the {ROLE_NAME[artifact.role]}"
    return Effect("build", f"{what} ({_gigabytes(source)} read, {_gigabytes(size)} written)", size)


def _endpoint_effects(inventory: Inventory, before: SubmissionRecord | None, after: SubmissionRecord) -> list[Effect]:
    plan = after.plan
    check = Effect("check", "a new stress check")
    if plan.revision not in inventory.ready:
        if before is None or before.plan.revision == plan.revision:
            return [Effect("endpoint", "a new endpoint"), check]
        if plan.platform.updates_have_downtime:
            return [Effect("endpoint", "a new endpoint, with downtime, since the old one stops first"), check]
        return [Effect("endpoint", "a new endpoint beside the old"), check]
    is_checked = before and plan.revision in inventory.passed and before.plan.platform.gate == plan.platform.gate
    return [] if is_checked else [check]


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.{1 if size >= 1e9 else 2}f} GB" if size >= 1e7 else "under 0.01 GB"
