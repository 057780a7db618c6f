"""Deploys and changes channels. A failed change leaves the channel as it was."""

import json
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checks.client import HttpEndpoint
from components.channels.members import (
    check_against_rollbacks,
    member_problems,
    platform_warnings,
    resolve_members,
    shared_key,
)
from components.channels.traffic_change import go_back
from components.planning.api_keys import check_channel_key
from components.progress import Message
from components.pulumi_errors import StackBusyError
from fleet.automation.workspace import Listener, StackConfig, Workspace, ignore_progress
from fleet.core import Fleet, require_managed
from stack_state.journal import stack_journal
from stack_state.records import ChannelRecord, SubmissionRecord
from stack_state.snapshot import StackSnapshot
from submission.channel import ChannelSpec, Shares, format_shares
from submission.errors import DiskFullError, RefusedError, SlipwayError, refuse_if_any
from submission.reading import read_channel
from targets.channels import ChannelState
from targets.hosts import host_for
from targets.live_channel import LiveChannel

_THREADS = 8


@dataclass(frozen=True)
class Routed:
    """A deployed channel."""

    record: ChannelRecord
    # The stack's public outputs.
    outputs: dict[str, Any]


def update_channel(
    fleet: Fleet, file: Path, listener: Listener = ignore_progress, *, undo_rollback: bool = False
) -> Routed:
    """Creates, updates or repairs the channel in `file`. `undo_rollback` confirms shares that a rollback has left."""
    spec = with_deployed_ids(fleet, read_channel(file))
    config: StackConfig = {"channel": file, "channelShares": json.dumps({"undo_rollback": undo_rollback})}
    with fleet.locked_workspace(spec.channel, listener) as workspace:
        return _update(fleet, workspace, spec.traffic, config)


def record_state(fleet: Fleet, name: str, state: ChannelState | None, listener: Listener) -> Routed:
    """Brings the stack up to date with a change of its live state. Without one, it deploys the stack's record again."""
    change = {"traffic": state.shares, "version": state.version, "rolled_back": state.rolled_back} if state else {}
    with fleet.locked_workspace(name, listener) as workspace:
        return _update(fleet, workspace, {}, {"channelShares": json.dumps(change)}, interruptible=False)


def member_records(fleet: Fleet, names: Collection[str]) -> dict[str, SubmissionRecord | None]:
    """Reads each submission's record, which is None if it is not deployed."""

    def record(name: str) -> SubmissionRecord | None:
        state = fleet.state(name) if fleet.backend.state(name) else None
        return state.record if state else None

    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(names, pool.map(record, names), strict=True))


@contextmanager
def open_endpoint(fleet: Fleet, name: str) -> Iterator[tuple[HttpEndpoint, SubmissionRecord]]:
    """Yields a client for a submission and its record, or for a channel and the record of its largest member."""
    if not fleet.is_channel(name):
        with (deployed := fleet.deployed(name)).endpoint() as endpoint:
            yield endpoint, deployed.record
        return
    channel = deployed_channel(fleet, name)
    site, live = channel.record.site, LiveChannel(channel.record.site).router.read()
    traffic = live.shares if live else channel.record.spec.traffic
    record = fleet.deployed(max(traffic, key=lambda member: traffic[member])).record
    with host_for(site).endpoints.connect(site, channel.outputs["url"]) as url:
        yield HttpEndpoint(url, None, record.api_key), record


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


def validate_channel(fleet: Fleet, spec: ChannelSpec) -> list[str]:
    """Refuses what `up` would refuse now, and returns the warnings."""
    warnings = platform_warnings(spec, fleet.platform)
    require_channel_stack(spec.channel, state := fleet.backend.state(spec.channel))
    spec = with_deployed_ids(fleet, spec)
    check_against_rollbacks(spec, state.channel.rolled_back if state and state.channel else ())
    members = member_records(fleet, spec.traffic)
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
    recorded = (state := fleet.backend.state(name)) and state.channel
    channel = LiveChannel(recorded.site) if recorded else None
    live = channel.router.read() if channel else None
    with ExitStack() as locks:
        # The newcomers are locked, so that none is torn down between its probe and the change.
        for member in sorted(traffic.keys() - (live.members if live else ())):
            if (state := fleet.backend.state(member)) and state.has_record:
                locks.enter_context(fleet.lock(member, workspace.listener))
        before = workspace.prepare()
        require_channel_stack(name, before)
        try:
            workspace.up(config, refresh=fleet.can_refresh(name, before), interruptible=interruptible)
        except StackBusyError:
            raise
        except SlipwayError as error:
            error.outcome = _recover(workspace, error, live)
            raise
    after = workspace.state(show_secrets=False)
    assert after and after.channel
    stack_journal(workspace.site).clear_failure(after.outputs["url"])
    return Routed(after.channel, after.outputs)


def _recover(workspace: Workspace, error: SlipwayError, before: ChannelState | None) -> str:
    """Cleans up after a failed update, and describes the outcome. Unless killed, the provider has undone its change."""
    try:
        after = workspace.state(show_secrets=False) or StackSnapshot({})
        if record := after.channel:
            channel = LiveChannel(record.site)
            live = channel.router.read()
            if live and before and live.shares != before.shares and not _is_others_change(before, live):
                workspace.listener(Message(kind="progress", stage="rollback", text="going back to the last shares"))
                go_back(channel, live, before)
                live = before
            outcome = f"Its shares are still {format_shares(live.shares if live else record.spec.traffic)}."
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


def _is_others_change(before: ChannelState, live: ChannelState) -> bool:
    """Returns whether a promotion or a rollback, and not the failed update, has changed the shares."""
    return bool(live.promotion or before.promotion) or any(each not in before.rolled_back for each in live.rolled_back)
