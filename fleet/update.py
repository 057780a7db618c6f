"""Updates one submission's stack, and leaves it in a good state if the update fails."""

from contextlib import suppress
from pathlib import Path

from components.progress import Message
from components.pulumi_errors import StackBusyError
from fleet.automation.workspace import Listener, StackConfig, Workspace, ignore_progress
from fleet.core import Deployed, Fleet, require_managed, require_not_channel, require_valid_id
from fleet.versions import last_spec
from stack_state import expiry
from stack_state.journal import stack_journal
from stack_state.snapshot import StackSnapshot
from storage.folder_source import digest_in_background
from submission.disk import write_atomically
from submission.errors import DiskFullError, RefusedError, SlipwayError
from submission.reading import read_submission, to_yaml
from submission.sources import is_folder
from targets import capacity, scratch


def update(
    fleet: Fleet,
    identifier: str,
    file: Path,
    listener: Listener = ignore_progress,
    *,
    keep_failed: bool = False,
    update_source: bool = False,
) -> Deployed:
    """Creates, updates or repairs a stack. If that fails, the old version still serves and the new one is removed."""
    with fleet.locked_workspace(identifier, listener) as workspace:
        return deploy_file(fleet, workspace, file, keep_failed=keep_failed, update_source=update_source)


def deploy_file(
    fleet: Fleet,
    workspace: Workspace,
    file: Path,
    *,
    keep_failed: bool = False,
    update_source: bool = False,
    revives: bool = False,
) -> Deployed:
    """Does what `update` does, for a caller who holds the lock. `revives` deploys even a file that has expired."""
    identifier, before = workspace.name, workspace.prepare()
    require_managed(identifier, before)
    require_not_channel(identifier, before)
    config = {**workspace.config_for_file(file, fleet.platform_file, before, update_source), "revives": revives or None}
    # Pulumi leaves a core idle for seconds while it starts, so local models are hashed meanwhile.
    with digest_in_background(_source_folders(file) if update_source or not before.has_record else []):
        return run_update(workspace, before, config, fleet.can_refresh(identifier, before), keep_failed)


def _source_folders(file: Path) -> list[str]:
    with suppress(SlipwayError):
        return list(filter(is_folder, read_submission(file).spec.sources.values()))
    return []


def set_active(
    fleet: Fleet, identifier: str, active: bool, listener: Listener = ignore_progress, *, keep_failed: bool = False
) -> Deployed:
    """Removes or restores the endpoint, with no file and no rebuild."""
    return _from_record(fleet, identifier, active, listener, keep_failed)


def revive(
    fleet: Fleet,
    identifier: str,
    file: Path | None = None,
    listener: Listener = ignore_progress,
    *,
    update_source: bool = False,
) -> Deployed:
    """Restores an endpoint. One that was destroyed as expired is built again, from its file or else its journal.

    It gets the commits that it had, unless `update_source` is set.
    """
    state = fleet.backend.state(require_valid_id(identifier))
    if (state and (state.has_record or state.is_channel)) or not expiry.was_destroyed(fleet.stack_journal(identifier)):
        if update_source and state:
            raise RefusedError(
                f"{identifier} still has its stack. `slipway up FILE --update-source` moves its commits."
            )
        return set_active(fleet, identifier, True, listener)
    with fleet.locked_workspace(identifier, listener) as workspace, scratch.folder(fleet.home) as folder:
        if file is None:
            plan = expiry.last_served_plan(workspace.site)
            spec = plan.spec if plan else last_spec(fleet, identifier)
            write_atomically(file := folder / f"{identifier}.yaml", to_yaml(spec).encode())
        return deploy_file(fleet, workspace, file, update_source=update_source, revives=True)


def roll_back(fleet: Fleet, identifier: str, listener: Listener = ignore_progress) -> Deployed:
    """Deploys the last good spec and settings again, which removes what a failed update has left."""
    return _from_record(fleet, identifier, None, listener, keep_failed=False)


def _from_record(fleet: Fleet, identifier: str, active: bool | None, listener: Listener, keep_failed: bool) -> Deployed:
    with fleet.locked_workspace(identifier, listener) as workspace:
        before = workspace.state(show_secrets=False)
        require_managed(identifier, before)
        require_not_channel(identifier, before)
        if before is None or not before.has_record:
            raise fleet.not_deployed_error(identifier)
        active = not before.is_inactive if active is None else active
        platform_file = fleet.platform_file if active else None
        config: StackConfig = {"fromRecord": True, "active": active, "platform": platform_file}
        return run_update(workspace, before, config, keep_failed=keep_failed)


def run_update(
    workspace: Workspace, before: StackSnapshot, config: StackConfig, refresh: bool = True, keep_failed: bool = False
) -> Deployed:
    """Runs `pulumi up` with this config, and cleans up if it fails. The caller holds the stack's lock."""
    try:
        workspace.up(config, refresh=refresh)
    except StackBusyError:
        raise
    except SlipwayError as error:
        error.outcome = _recover(workspace, before, error, keep_failed)
        raise
    after = workspace.state()
    assert after and after.record
    stack_journal(workspace.site).clear_failure(after.outputs["url"], after.record.plan.spec)
    return Deployed(after.record, after.outputs)


def _recover(workspace: Workspace, before: StackSnapshot, error: SlipwayError, keep_failed: bool) -> str:
    """Cleans up after a failed update, and describes the outcome."""
    name = workspace.name
    try:
        after = workspace.state(show_secrets=False) or StackSnapshot({})
        try:
            return _clean_up(workspace, before, after, keep_failed)
        finally:
            with suppress(DiskFullError):
                stack_journal(workspace.site).record_failure(error)
                capacity.cancel(workspace.site)
    except DiskFullError as second:
        cause = "" if isinstance(error, DiskFullError) else f" {second}\n"
        return f"There was no room to clean up.{cause} The next `slipway up` or `slipway destroy {name}` does that."
    except SlipwayError as second:
        also = "" if str(second) in str(error) else f" {second}\n"
        return f"Cleaning up failed too.{also} Mend that, then run `slipway up` or `slipway destroy {name}`."


def _clean_up(workspace: Workspace, before: StackSnapshot, after: StackSnapshot, keep_failed: bool) -> str:
    if after.resources and after.inputs == before.inputs:
        return "Nothing was changed."
    if keep_failed and after.resources:
        return f"What it made is kept: see `slipway logs {workspace.name}`, then `slipway up` or `slipway destroy`."
    if after.has_record:
        workspace.listener(Message(kind="progress", stage="rollback", text="going back to the last good version"))
        workspace.up({"fromRecord": True, "active": not after.is_inactive}, refresh=True, interruptible=False)
        return "It is still inactive." if after.is_inactive else "The last good version is still serving."
    if after.has_finished_update:
        return "Its version had passed the check, and is kept. Run `slipway up` again to finish."
    made = [urn for urn in after.inputs if urn not in before.inputs]
    if made:
        workspace.listener(Message(kind="progress", stage="teardown", text="removing what was made"))
    if workspace.is_new:
        workspace.destroy(wait_seconds=0)
    elif made:
        workspace.destroy_only(made if before.resources else None)
    return "Everything that it made was removed." if made else ""
