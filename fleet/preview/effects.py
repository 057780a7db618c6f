"""Predicts what `up` would do to a stack, from its snapshot and its new plan.

Each build and endpoint is known by its digest, so this needs neither Pulumi's engine nor the cluster.
"""

from collections.abc import Callable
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


def update_effects(
    state: StackSnapshot, after: SubmissionRecord, is_stored: Callable[[ArtifactPlan], bool] = lambda _: False
) -> list[Effect]:
    """`is_stored` tells whether another stack has built a shared artifact."""
    plan, before, inventory = after.plan, state.record, state.inventory
    new = [artifact for artifact in plan.builds if artifact.uri not in inventory.built]
    found = [_build_effect(artifact, before, is_stored(artifact)) for artifact in new]
    if after.active:
        found += _endpoint_effects(inventory, before, after)
    kept = {artifact.digest for artifact in plan.builds} | {plan.revision, plan.engine.name if plan.engine else ""}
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
    size = sum(artifact.artifact_bytes for artifact in state.record.plan.builds)
    endpoint = "its endpoint and " if state.record.active else ""
    shared = ", unless others use them" if state.record.plan.engine else ""
    return [Effect("teardown", f"a teardown of {endpoint}{_gigabytes(size)} of artifacts{shared}", size)]


def _fields(record: SubmissionRecord) -> dict[str, Any]:
    shown = record_inputs(record)
    commits = {f"{role}_commit": commit for role, commit in shown["commits"].items()}
    return {**shown["spec"], **commits, "platform": shown["settings"]}


def _build_effect(artifact: ArtifactPlan, before: SubmissionRecord | None, is_stored: bool) -> Effect:
    subject, old = "LoRA" if artifact.unmerged else ROLE_NAME[artifact.role], before.plan.builds if before else []
    if is_stored:
        return Effect("artifact", f"no build of the {subject}, which is stored already")
    source, size = artifact.source_bytes, artifact.artifact_bytes
    if any(each.digest == artifact.digest and each.uri != artifact.uri for each in old):
        return Effect("artifact", f"a move of the {subject} to shared storage, with no rebuild", size)
    what = f"a {'rebuild' if any(each.name == artifact.name for each in old) else 'build'} of the {subject}"
    return Effect("build", f"{what} ({_gigabytes(source)} read, {_gigabytes(size)} written)", size)


def _endpoint_effects(inventory: Inventory, before: SubmissionRecord | None, after: SubmissionRecord) -> list[Effect]:
    plan = after.plan
    check = Effect("check", "a new stress check")
    if plan.revision not in inventory.ready:
        if before is None or before.plan.revision == plan.revision:
            return [Effect("endpoint", "a new endpoint"), check]
        if plan.platform.updates_have_downtime and not (plan.engine and plan.engine == before.plan.engine):
            return [Effect("endpoint", "a new endpoint, with downtime, since the old one stops first"), check]
        return [Effect("endpoint", "a new endpoint beside the old"), check]
    is_checked = before and plan.revision in inventory.passed and before.plan.platform.gate == plan.platform.gate
    return [] if is_checked else [check]


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.{1 if size >= 1e9 else 2}f} GB" if size >= 1e7 else "under 0.01 GB"
