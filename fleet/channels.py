"""Channels' stacks: finding one's file, and changing one so that a failure leaves it as it was."""

import json
import os
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from components.api_keys import check_channel_key
from components.channels.record import ChannelRecord, must_be_possible, problems_with, resolve_members, shared_key
from components.progress import Message
from components.prose import StackBusyError
from fleet.core import Fleet, must_be_managed
from fleet.files import SUFFIXES
from fleet.state import StackState
from fleet.workspace import Config, Listener, Workspace, ignore
from submission.channel import ChannelSpec, Shares, shares_text
from submission.errors import DiskFullError, RefusedError, SlipwayError, refuse
from submission.reading import read_channel
from targets.hosts import host_of


@dataclass(frozen=True)
class Routed:
    """A channel that is in force."""

    record: ChannelRecord
    # The stack's public outputs.
    outputs: dict[str, Any]


def update_channel(fleet: Fleet, file: Path, listener: Listener = ignore) -> Routed:
    """Creates, updates or repairs."""
    spec = with_deployed_ids(fleet, read_channel(file))
    with fleet.exclusive(spec.channel, listener) as workspace:
        return _update(fleet, workspace, spec.traffic, {"channel": file})


def set_shares(
    fleet: Fleet, workspace: Workspace, traffic: Shares, before: Shares | None = None, interruptible: bool = True
) -> Routed:
    """With no file, under the channel's lock. `before` overrides what a rollback is then to restore."""
    config = {"channelShares": json.dumps({"traffic": traffic, "before": before})}
    return _update(fleet, workspace, traffic, config, interruptible)


def with_deployed_ids(fleet: Fleet, spec: ChannelSpec, expected: Collection[str] = ()) -> ChannelSpec:
    """Returns the spec with each member under its stack's own id. The `expected` ids count as deployed."""

    def is_deployed(name: str) -> bool:
        return name in expected or bool((state := fleet.backend.state(name)) and state.has_record)

    return resolve_members(spec, fleet.site(spec.channel), is_deployed)


def routed(fleet: Fleet, name: str) -> Routed:
    """Refuses a name that is not a channel's."""
    state = fleet.backend.state(name)
    if state and state.channel:
        return Routed(state.channel, state.outputs)
    entry = fleet.entry(name)
    what = "a submission" if state and state.has_record else entry and entry.status.state
    raise RefusedError(f"There is no channel {name}{f': it is {what}' if what else ''}. `slipway ls` lists them.")


def file_of(record: ChannelRecord) -> Path | None:
    """In the repository that this process is in, where it last was on this machine, or near the working directory."""
    here = Path.cwd()
    root = next((folder for folder in (here, *here.parents) if os.path.lexists(folder / ".git")), None)
    known = [root / record.origin if root and record.origin else None, Path(record.file) if record.file else None]
    near = (path for pattern in ("*", "submissions/**/*") for path in sorted(here.glob(pattern)))
    for path in (*filter(None, known), *(path for path in near if path.suffix in SUFFIXES and path.is_file())):
        with suppress(RefusedError):
            if read_channel(path).channel == record.spec.channel:
                return path
    return None


def check(fleet: Fleet, spec: ChannelSpec) -> list[str]:
    """Refuses what `up` would refuse now. Returns the warnings."""
    warnings = must_be_possible(spec, fleet.platform)
    must_be_a_channel(spec.channel, fleet.backend.state(spec.channel))
    spec = with_deployed_ids(fleet, spec)
    states = {name: fleet.state(name) if fleet.backend.state(name) else None for name in spec.traffic}
    members = {name: state.record if state else None for name, state in states.items()}
    refuse(f"The channel {spec.channel}", problems_with(fleet.site(spec.channel), members))
    check_channel_key(spec.channel, fleet.platform, shared_key(members))
    return warnings


def must_be_a_channel(name: str, state: StackState | None) -> None:
    must_be_managed(name, state)
    if state and state.resources and not state.is_channel:
        raise RefusedError(f"{name} is a submission's id, and a channel needs a stack of its own. Choose another name.")


def _update(fleet: Fleet, workspace: Workspace, traffic: Shares, config: Config, interruptible: bool = True) -> Routed:
    name, config = workspace.name, {**config, "platform": fleet.platform_file}
    with ExitStack() as locks:
        # So that none is torn down between its probe and the move.
        for member in sorted(traffic):
            if (state := fleet.backend.state(member)) and state.has_record:
                locks.enter_context(fleet.exclusive(member, workspace.listener))
        before = workspace.prepare()
        must_be_a_channel(name, before)
        refresh = before.site is not None and fleet.site(name).is_reached_as(before.site)
        try:
            workspace.up(config, refresh=refresh, interruptible=interruptible)
        except StackBusyError:
            raise
        except SlipwayError as error:
            raise type(error)(f"{error}\n{_after_failure(fleet, workspace, error)}".strip()) from None
    after = workspace.state(show_secrets=False)
    assert after and after.channel
    if (told := workspace.site.journal().status(name)) and told.reason:
        with suppress(DiskFullError):
            workspace.site.journal().set_status(name, "deployed", url=after.outputs["url"])
    return Routed(after.channel, after.outputs)


def _after_failure(fleet: Fleet, workspace: Workspace, error: SlipwayError) -> str:
    """The provider goes back by itself, unless it was killed."""
    try:
        after = workspace.state(show_secrets=False) or StackState({})
        if record := after.channel:
            live = host_of(record.site).board(workspace.site).read()
            if live and live.shares != record.spec.traffic:
                workspace.listener(Message(kind="progress", stage="rollback", text="going back to the last shares"))
                config = {"channelShares": "{}", "platform": fleet.platform_file}
                workspace.up(config, refresh=True, interruptible=False)
            outcome = f"Its shares are still {shares_text(record.spec.traffic)}."
        elif any(holding.checked for holding in after.holdings):
            outcome = "It is serving, and is kept. Run `slipway up` again to finish."
        else:
            workspace.destroy(patience=0)
            outcome = ""
        with suppress(DiskFullError):
            workspace.site.journal().fail(workspace.name, str(error), isinstance(error, RefusedError), code=error.code)
        return outcome
    except SlipwayError as second:
        return f"Cleaning up failed too. {second}\nMend that, then run `slipway up` again."
