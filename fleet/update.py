"""Changing one stack, and leaving it in a good state whatever happens."""

from contextlib import suppress
from pathlib import Path

from components.progress import Message
from components.prose import StackBusyError
from components.revival import expired_plan
from fleet.core import Deployed, Fleet, must_be_managed, must_be_no_channel, valid_id
from fleet.state import StackState
from fleet.teardown import Objection
from fleet.versions import last_spec
from fleet.workspace import Config, Listener, Workspace, ignore
from storage.folder_source import digesting
from submission.disk import write_file
from submission.errors import DiskFullError, RefusedError, SlipwayError
from submission.reading import read_submission, to_yaml
from submission.sources import is_folder
from targets import capacity, scratch


def update(
    fleet: Fleet,
    identifier: str,
    file: Path,
    listener: Listener = ignore,
    *,
    keep_failed: bool = False,
    update_source: bool = False,
) -> Deployed:
    """Creates, updates or repairs. After a failure, what served still serves, and what this began is gone."""
    with fleet.exclusive(identifier, listener) as workspace:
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
    """Does what `update` does, for a caller who holds the stack's lock."""
    identifier, before = workspace.name, workspace.prepare()
    must_be_managed(identifier, before)
    must_be_no_channel(identifier, before)
    config = {**workspace.config(file, fleet.platform_file, before, update_source), "revives": revives or None}
    # A refresh would take the old way to the stack's place, which may be closed.
    refresh = before.site is not None and fleet.site(identifier).is_reached_as(before.site)
    # Pulumi's start leaves a core idle for seconds.
    with digesting(_folders(file) if update_source or not before.has_record else []):
        return _update(workspace, before, config, refresh, keep_failed)


def _folders(file: Path) -> list[str]:
    with suppress(SlipwayError):
        return list(filter(is_folder, read_submission(file).spec.sources.values()))
    return []


def set_active(
    fleet: Fleet, identifier: str, active: bool, listener: Listener = ignore, *, keep_failed: bool = False
) -> Deployed:
    """Removes or restores the endpoint, with no file and no rebuild."""
    return _from_record(fleet, identifier, active, listener, keep_failed)


def deactivate_expired(fleet: Fleet, identifier: str, objection: Objection, listener: Listener = ignore) -> str | None:
    """As `set_active`, but a changed file brings it back. Returns the objection, if there is one under the lock."""
    with fleet.exclusive(identifier, listener) as workspace:
        before = workspace.state(show_secrets=False)
        entry = fleet.listing.one(identifier, before)
        if reason := objection(entry, before) if before and entry else "it is gone":
            return reason
        assert before
        _update(workspace, before, {"fromRecord": True, "active": False, "expires": True}, True, keep_failed=False)
    return None


def revive(
    fleet: Fleet, identifier: str, file: Path | None = None, listener: Listener = ignore, *, update_source: bool = False
) -> Deployed:
    """Restores an endpoint. One that was destroyed as expired is built again, from its file or else its journal.

    It gets the commits that it had, unless `update_source` is set.
    """
    state = fleet.backend.state(valid_id(identifier))
    if (state and (state.has_record or state.is_channel)) or not fleet.own_journal.expired_as(identifier):
        if update_source and state:
            raise RefusedError(
                f"{identifier} still has its stack. `slipway up FILE --update-source` moves its commits."
            )
        return set_active(fleet, identifier, True, listener)
    with fleet.exclusive(identifier, listener) as workspace, scratch.folder(fleet.home) as folder:
        if file is None:
            plan = expired_plan(workspace.site)
            spec = plan.spec if plan else last_spec(fleet, identifier)
            write_file(file := folder / f"{identifier}.yaml", to_yaml(spec).encode())
        return deploy_file(fleet, workspace, file, update_source=update_source, revives=True)


def roll_back(fleet: Fleet, identifier: str, listener: Listener = ignore) -> Deployed:
    """Goes back to the last good spec and settings, and removes what a failed update has left."""
    return _from_record(fleet, identifier, None, listener, keep_failed=False)


def _from_record(fleet: Fleet, identifier: str, active: bool | None, listener: Listener, keep_failed: bool) -> Deployed:
    with fleet.exclusive(identifier, listener) as workspace:
        before = workspace.state(show_secrets=False)
        must_be_managed(identifier, before)
        must_be_no_channel(identifier, before)
        if before is None or not before.has_record:
            raise fleet.not_deployed(identifier)
        active = not before.is_inactive if active is None else active
        config: Config = {"fromRecord": True, "active": active, "platform": fleet.platform_file if active else None}
        return _update(workspace, before, config, refresh=True, keep_failed=keep_failed)


def _update(workspace: Workspace, before: StackState, config: Config, refresh: bool, keep_failed: bool) -> Deployed:
    try:
        workspace.up(config, refresh=refresh)
    except StackBusyError:
        raise
    except SlipwayError as error:
        raise type(error)(f"{error}\n{_after_failure(workspace, before, error, keep_failed)}".strip()) from None
    after, journal = workspace.state(), workspace.site.journal()
    assert after and after.record
    if (told := journal.status(workspace.name)) and told.reason:  # an update with no change has no step to say so
        with suppress(DiskFullError):
            journal.succeed(workspace.name, after.record.plan.spec, after.outputs["url"])
    return Deployed(after.record, after.outputs)


def _after_failure(workspace: Workspace, before: StackState, error: SlipwayError, keep_failed: bool) -> str:
    """Cleans up, and says what became of the stack."""
    name = workspace.name
    try:
        after = workspace.state(show_secrets=False) or StackState({})
        try:
            return _clean_up(workspace, before, after, keep_failed)
        finally:
            with suppress(DiskFullError):
                workspace.site.journal().fail(name, str(error), isinstance(error, RefusedError), code=error.code)
                capacity.cancel(workspace.site)
    except DiskFullError as second:
        cause = "" if isinstance(error, DiskFullError) else f" {second}\n"
        return f"There was no room to clean up.{cause} The next `slipway up` or `slipway destroy {name}` does that."
    except SlipwayError as second:
        also = "" if str(second) in str(error) else f" {second}\n"
        return f"Cleaning up failed too.{also} Mend that, then run `slipway up` or `slipway destroy {name}`."


def _clean_up(workspace: Workspace, before: StackState, after: StackState, keep_failed: bool) -> str:
    if after.resources and after.inputs == before.inputs:
        return "Nothing was changed."
    if keep_failed and after.resources:
        return f"What it made is kept: see `slipway logs {workspace.name}`, then `slipway up` or `slipway destroy`."
    if after.has_record:
        workspace.listener(Message(kind="progress", stage="rollback", text="going back to the last good version"))
        workspace.up({"fromRecord": True, "active": not after.is_inactive}, refresh=True, interruptible=False)
        return "It is still inactive." if after.is_inactive else "The last good version is still serving."
    if any(holding.checked for holding in after.holdings):
        return "Its version had passed the check, and is kept. Run `slipway up` again to finish."
    made = [urn for urn in after.inputs if urn not in before.inputs]
    if made:
        workspace.listener(Message(kind="progress", stage="teardown", text="removing what was made"))
    if workspace.is_new:
        workspace.destroy(patience=0)
    elif made:
        workspace.destroy_only(made if before.resources else None)
    return "Everything that it made was removed." if made else ""
