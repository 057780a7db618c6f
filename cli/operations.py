"""Changing one stack, and leaving it in a good state whatever happens."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cli.engine import StackBusyError
from cli.fleet import Fleet
from cli.state import StackState
from cli.workspace import Config, Listener, Workspace
from components.progress import Message
from submission.errors import RefusedError, SlipwayError
from targets import stack


@dataclass(frozen=True)
class Operations:
    fleet: Fleet
    keep_failed: bool = False
    update_source: bool = False

    def up(self, identifier: str, file: Path, listener: Listener) -> dict[str, Any]:
        """Returns the stack's outputs."""
        with self.fleet.exclusive(identifier, listener) as workspace:
            before = workspace.prepare()
            config: Config = {
                "submission": file,
                "platform": self.fleet.platform_file,
                "updateSource": self.update_source,
                "active": before.record.active if before.record else True,
            }
            return self._update(workspace, before, config)

    def set_active(self, identifier: str, active: bool, listener: Listener) -> dict[str, Any]:
        with self.fleet.exclusive(identifier, listener) as workspace:
            before = workspace.state()
            if before is None or before.record is None:
                raise self.fleet.not_deployed(identifier)
            return self._update(workspace, before, {"fromRecord": True, "active": active})

    def destroy(self, identifier: str, if_exists: bool, listener: Listener) -> dict[str, Any]:
        with self.fleet.exclusive(identifier, listener) as workspace:
            had_stack = workspace.state() is not None
            site, journal = workspace.site, workspace.site.journal()
            if not had_stack and journal.status(identifier) is None:
                if if_exists:
                    return {"submission_id": identifier, "status": "absent"}
                raise self.fleet.unknown(identifier)
            listener(Message(kind="progress", stage="teardown", text="removing everything"))
            if had_stack:
                workspace.destroy()
            if site.target == "local" and site.folder.exists():  # its state was lost
                stack.remove_stack(site)
            status = journal.status(identifier)
            if status and status.state in ("deployed", "inactive"):
                raise SlipwayError(
                    f"{identifier} is still {status.state}, but this Pulumi backend holds nothing of it. "
                    "Use the one that deployed it; if its state is lost, `slipway gc --remove` removes what it left."
                )
            if status is None or status.state != "torndown":
                journal.tear_down(identifier)
        return {"submission_id": identifier, "status": "torndown"}

    def _update(self, workspace: Workspace, before: StackState, config: Config) -> dict[str, Any]:
        try:
            workspace.up(config, refresh=bool(before.resources))
        except StackBusyError:
            raise
        except SlipwayError as error:
            raise type(error)(f"{error}\n{self._after_failure(workspace, before, error)}".strip()) from None
        after, journal = workspace.state(), workspace.site.journal()
        assert after and after.record
        status, state = journal.status(workspace.name), "deployed" if after.record.active else "inactive"
        if status is None or status.reason or status.state != state:
            journal.succeed(workspace.name, after.record.plan.spec, after.outputs["url"])
        return after.outputs

    def _after_failure(self, workspace: Workspace, before: StackState, error: SlipwayError) -> str:
        """Cleans up, and says what became of the stack."""
        name, refused = workspace.name, isinstance(error, RefusedError)
        try:
            after = workspace.state() or StackState({})
            try:
                return self._clean_up(workspace, before, after)
            finally:
                workspace.site.journal().fail(name, str(error), refused)
        except SlipwayError as second:
            also = "" if str(second) in str(error) else f" {second}\n"
            return f"Cleaning up failed too.{also} Mend that, then run `slipway up` or `slipway destroy {name}`."

    def _clean_up(self, workspace: Workspace, before: StackState, after: StackState) -> str:
        if after.record and after.resources == before.resources:
            return "Nothing was changed."
        if self.keep_failed and after.resources:
            return f"What it made is kept: see `slipway logs {workspace.name}`, then `slipway up` or `slipway destroy`."
        if after.record:
            workspace.listener(Message(kind="progress", stage="rollback", text="going back to the last good version"))
            config = {"fromRecord": True, "active": after.record.active}
            workspace.up(config, refresh=True, interruptible=False)
            return "The last good version is still serving." if after.record.active else "It is still inactive."
        if after.resources:
            workspace.listener(Message(kind="progress", stage="teardown", text="removing what was made"))
        workspace.destroy(patience=0)
        return "Everything that it made was removed." if after.resources else ""
