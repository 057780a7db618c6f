"""What `up` would do to a stack, told from its state and its new plan.

Each build and endpoint is known by its digest, so this needs neither the engine nor the cluster.
"""

from typing import Any

from components.record import Recorded, shown_fields
from fleet.preview.result import Change, Effect, differences
from fleet.state import Parts, StackState
from submission.plan import ArtifactPlan
from submission.spec import ROLE_NAME


def changed_fields(before: Recorded | None, after: Recorded) -> list[Change]:
    """For a new stack, the fields that are not at their defaults."""
    if before is None:
        spec = after.plan.resolved_spec.model_dump(mode="json", exclude_defaults=True, exclude={"submission_id"})
        return differences({}, spec)
    changes = differences(_fields(before), _fields(after))
    if before.api_key != after.api_key:
        changes.append(Change("api_key", before.api_key and "(the old key)", after.api_key and "(a new key)"))
    return changes


def effects(state: StackState, after: Recorded) -> list[Effect]:
    plan, before, parts = after.plan, state.record, state.parts
    found = [_build(artifact, before) for artifact in plan.artifacts if artifact.uri not in parts.built]
    if after.active:
        found += _serving(parts, before, after)
    kept = {artifact.digest for artifact in plan.artifacts} | {plan.revision}
    if before and not found and parts.owned - kept:
        found.append(Effect("cleanup", "the removal of what it no longer needs, such as a failed update's leftovers"))
    if not found and (before is None or shown_fields(before) != shown_fields(after)):
        found.append(Effect("settings", "a change of settings in place, with no rebuild, restart or check"))
    return found


def teardown(state: StackState | None) -> list[Effect]:
    if state is None or not state.resources:
        return []
    if state.record is None:
        return [Effect("teardown", "a teardown of what its failed deployment left")]
    size = sum(artifact.facts.artifact_bytes for artifact in state.record.plan.artifacts)
    endpoint = "its endpoint and " if state.record.active else ""
    return [Effect("teardown", f"a teardown of {endpoint}{_gigabytes(size)} of artifacts", size)]


def _fields(recorded: Recorded) -> dict[str, Any]:
    shown = shown_fields(recorded)
    commits = {f"{role}_commit": commit for role, commit in shown["commits"].items()}
    return {**shown["spec"], **commits, "platform": shown["settings"]}


def _build(artifact: ArtifactPlan, before: Recorded | None) -> Effect:
    is_again = before is not None and any(old.role == artifact.role for old in before.plan.artifacts)
    source, size = artifact.facts.source_bytes, artifact.facts.artifact_bytes
    what = f"a {'rebuild' if is_again else 'build'} of the {ROLE_NAME[artifact.role]}"
    return Effect("build", f"{what} ({_gigabytes(source)} read, {_gigabytes(size)} written)", size)


def _serving(parts: Parts, before: Recorded | None, after: Recorded) -> list[Effect]:
    plan = after.plan
    check = Effect("check", "a new stress check")
    if plan.revision not in parts.ready:
        if before is None or before.plan.revision == plan.revision:
            return [Effect("endpoint", "a new endpoint"), check]
        if plan.platform.updates_have_downtime:
            return [Effect("endpoint", "a new endpoint, with downtime, since the old one stops first"), check]
        return [Effect("endpoint", "a new endpoint beside the old"), check]
    is_checked = before and plan.revision in parts.passed and before.plan.platform.gate == plan.platform.gate
    return [] if is_checked else [check]


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.{1 if size >= 1e9 else 2}f} GB" if size >= 1e7 else "under 0.01 GB"
