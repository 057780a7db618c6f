"""Tears down the stacks whose files were deleted from git."""

from pathlib import Path

from fleet import deferred_prunes
from fleet.automation.workspace import Listener, ignore_progress
from fleet.changes.selection import RemovedChannel, RemovedSubmission, SelectedFile, display_path
from fleet.core import Fleet
from fleet.listing import Entry
from fleet.teardown import Teardown, destroy
from stack_state import expiry
from stack_state.records import SubmissionRecord, path_in_git, spec_as_deployed, with_portable_paths
from stack_state.snapshot import StackSnapshot
from stack_state.stacks import SubmissionStack, UnfinishedStack
from submission.errors import SlipwayError
from submission.reading import with_derived_fields
from submission.spec import Spec


def prune(fleet: Fleet, removed: RemovedSubmission, listener: Listener = ignore_progress) -> Teardown:
    """Destroys a deleted file's stack. It keeps one from another file, and raises if a successor is not serving."""
    identifier = removed.content.submission_id

    def objection(entry: Entry, state: StackSnapshot | None) -> str | None:
        if entry.foreign_stack:
            return f"it is part of the Pulumi stack {entry.foreign_stack}"
        if state and state.record:
            if not (reason := origin_mismatch(state.record, removed.versions)):
                _require_serving_successor(fleet, removed)
            return reason
        developers = {with_derived_fields(spec, identifier).developer_uid for _, spec in removed.versions}
        is_own_failure = isinstance(entry.stack, UnfinishedStack) and entry.status.developer_uid in ("", *developers)
        if entry.stack and not is_own_failure:
            return f"nothing shows that it came from {display_path(removed.path)}"
        return None

    done = destroy(fleet, identifier, listener, if_exists=True, objection=objection)
    if done.is_spared and (entry := fleet.entry(identifier)) and entry.stack:
        deferred_prunes.defer(fleet, identifier, entry.stack.changed, removed.path)
    if done.status != "kept":  # if the file is added again, it must not count as expired
        expiry.clear_markers(fleet.stack_journal(identifier))
    return done


def prune_channel(fleet: Fleet, removed: RemovedChannel, listener: Listener = ignore_progress) -> Teardown:
    def objection(entry: Entry, state: StackSnapshot | None) -> str | None:
        if state and state.resources and not state.is_channel:
            return "the stack of that name is not a channel"
        return removed.origin_mismatch(state.channel.origin, state.channel.spec) if state and state.channel else None

    return destroy(fleet, removed.spec.channel, listener, if_exists=True, objection=objection)


def origin_mismatch(record: SubmissionRecord, versions: tuple[tuple[Path, Spec], ...]) -> str | None:
    """Returns the reason why the stack did not come from a version of this file, or None if it did."""
    plan, name = record.plan, display_path(versions[0][0])
    specs = [(path, spec_as_deployed(spec, plan.submission_id, plan.platform)) for path, spec in versions]
    own = [(path, spec) for path, spec in specs if spec.developer_uid == plan.spec.developer_uid]
    if not own:
        return f"it belongs to the developer {plan.spec.developer_uid}, but {name} was from {specs[0][1].developer_uid}"
    if record.origin:
        matches = any(path_in_git(path) == record.origin for path, _ in own)
        return None if matches else f"it was deployed from {record.origin}, not from {name}"
    matches = any(with_portable_paths(spec) == with_portable_paths(plan.spec) for _, spec in own)
    return None if matches else f"it was deployed with other settings than {name} had"


def _require_serving_successor(fleet: Fleet, removed: RemovedSubmission) -> None:
    if removed.successors and not any(_is_serving(fleet, file) for file in removed.successors):
        raise SlipwayError(
            f"{removed.content.submission_id} is kept, since {' or '.join(file.name for file in removed.successors)}, "
            "which replaces it, is not serving. Deploy the replacement, or remove the old one anyway with "
            f"`slipway destroy {removed.content.submission_id}`."
        )


def _is_serving(fleet: Fleet, file: SelectedFile) -> bool:
    if file.content is None or file.error:
        return False
    state = fleet.state(file.content.submission_id)
    if not (state and state.record and any(isinstance(each, SubmissionStack) and each.url for each in state.stacks)):
        return False
    return origin_mismatch(state.record, ((file.path, file.content.spec),)) is None
