"""Deploys and changes channels. A failed change leaves the channel as it was."""

import json
import os
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from components.channels.members import member_problems, resolve_members, shared_key, validate_for_platform
from components.planning.api_keys import check_channel_key
from components.progress import Message
from components.pulumi_errors import StackBusyError
from fleet.automation.workspace import Listener, StackConfig, Workspace, ignore_progress
from fleet.changes.selection import SUFFIXES
from fleet.core import Fleet, require_managed
from stack_state.journal import stack_journal
from stack_state.records import ChannelRecord
from stack_state.snapshot import StackSnapshot
from submission.channel import ChannelSpec, Shares, format_shares
from submission.errors import DiskFullError, RefusedError, SlipwayError, refuse_if_any
from submission.reading import read_channel
from targets.hosts import host_for


@dataclass(frozen=True)
class Routed:
    """A deployed channel."""

    record: ChannelRecord
    # The stack's public outputs.
    outputs: dict[str, Any]


def update_channel(fleet: Fleet, file: Path, listener: Listener = ignore_progress) -> Routed:
    """Creates, updates or repairs the channel in `file`."""
    spec = with_deployed_ids(fleet, read_channel(file))
    with fleet.locked_workspace(spec.channel, listener) as workspace:
        return _update(fleet, workspace, spec.traffic, {"channel": file})


def set_shares(
    fleet: Fleet, workspace: Workspace, traffic: Shares, before: Shares | None = None, interruptible: bool = True
) -> Routed:
    """Changes the shares without a file. The caller holds the lock. `before` is what a later rollback restores."""
    config = {"channelShares": json.dumps({"traffic": traffic, "before": before})}
    return _update(fleet, workspace, traffic, config, interruptible)


def with_deployed_ids(fleet: Fleet, spec: ChannelSpec, expected: Collection[str] = ()) -> ChannelSpec:
    """Returns the spec with each member's id spelled as its stack spells it. The `expected` ids count as deployed."""

    def is_deployed(name: str) -> bool:
        return name in expected or bool((state := fleet.backend.state(name)) and state.has_record)

    return resolve_members(spec, fleet.site(spec.channel), is_deployed)


def deployed_channel(fleet: Fleet, name: str) -> Routed:
    """Returns a channel's record and outputs, and refuses a name that is not a channel's."""
    state = fleet.backend.state(name)
    if state and state.channel:
        return Routed(state.channel, state.outputs)
    entry = fleet.entry(name)
    what = "a submission" if state and state.has_record else entry and entry.status.state
    raise RefusedError(f"There is no channel {name}{f': it is {what}' if what else ''}. `slipway ls` lists them.")


def find_channel_file(record: ChannelRecord) -> Path | None:
    """Looks for the channel's file in the current repository, at its last path, and near the working directory."""
    here = Path.cwd()
    root = next((folder for folder in (here, *here.parents) if os.path.lexists(folder / ".git")), None)
    known = [root / record.origin if root and record.origin else None, Path(record.file) if record.file else None]
    near = (path for pattern in ("*", "submissions/**/*") for path in sorted(here.glob(pattern)))
    for path in (*filter(None, known), *(path for path in near if path.suffix in SUFFIXES and path.is_file())):
        with suppress(RefusedError):
            if read_channel(path).channel == record.spec.channel:
                return path
    return None


def validate_channel(fleet: Fleet, spec: ChannelSpec) -> list[str]:
    """Refuses what `up` would refuse now, and returns the warnings."""
    warnings = validate_for_platform(spec, fleet.platform)
    require_channel_stack(spec.channel, fleet.backend.state(spec.channel))
    spec = with_deployed_ids(fleet, spec)
    states = {name: fleet.state(name) if fleet.backend.state(name) else None for name in spec.traffic}
    members = {name: state.record if state else None for name, state in states.items()}
    refuse_if_any(f"The channel {spec.channel}", member_problems(fleet.site(spec.channel), members))
    check_channel_key(spec.channel, fleet.platform, shared_key(members))
    return warnings


def require_channel_stack(name: str, state: StackSnapshot | None) -> None:
    require_managed(name, state)
    if state and state.resources and not state.is_channel:
        raise RefusedError(f"{name} is a submission's id, and a channel needs a stack of its own. Choose another name.")


def _update(
    fleet: Fleet, workspace: Workspace, traffic: Shares, config: StackConfig, interruptible: bool = True
) -> Routed:
    name, config = workspace.name, {**config, "platform": fleet.platform_file}
    with ExitStack() as locks:
        # The members are locked, so that none is torn down between its probe and the change.
        for member in sorted(traffic):
            if (state := fleet.backend.state(member)) and state.has_record:
                locks.enter_context(fleet.locked_workspace(member, workspace.listener))
        before = workspace.prepare()
        require_channel_stack(name, before)
        try:
            workspace.up(config, refresh=fleet.can_refresh(name, before), interruptible=interruptible)
        except StackBusyError:
            raise
        except SlipwayError as error:
            error.outcome = _recover(fleet, workspace, error)
            raise
    after = workspace.state(show_secrets=False)
    assert after and after.channel
    stack_journal(workspace.site).clear_failure(after.outputs["url"])
    return Routed(after.channel, after.outputs)


def _recover(fleet: Fleet, workspace: Workspace, error: SlipwayError) -> str:
    """Cleans up after a failed update, and describes the outcome. Unless killed, the provider has undone its change."""
    try:
        after = workspace.state(show_secrets=False) or StackSnapshot({})
        if record := after.channel:
            live = host_for(record.site).channels.router(workspace.site).read()
            if live and live.shares != record.spec.traffic:
                workspace.listener(Message(kind="progress", stage="rollback", text="going back to the last shares"))
                config = {"channelShares": "{}", "platform": fleet.platform_file}  # "{}" means the recorded shares
                workspace.up(config, refresh=True, interruptible=False)
            outcome = f"Its shares are still {format_shares(record.spec.traffic)}."
        elif after.has_finished_update:
            outcome = "It is serving, and is kept. Run `slipway up` again to finish."
        else:
            workspace.destroy(wait_seconds=0)
            outcome = ""
        with suppress(DiskFullError):
            stack_journal(workspace.site).record_failure(error)
        return outcome
    except SlipwayError as second:
        return f"Cleaning up failed too. {second}\nMend that, then run `slipway up` again."
