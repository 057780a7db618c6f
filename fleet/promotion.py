"""Moves a channel's traffic to one member in steps, and rolls it back.

Both change the router's table directly, and run Pulumi only afterwards, to record the outcome.
"""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

from components.channels.members import member_problems, require_no_promotion, shared_key
from components.channels.traffic_change import TrafficChange, go_back
from components.planning.api_keys import check_channel_key
from components.progress import Message
from fleet.automation.workspace import Listener, ignore_progress
from fleet.changes.selection import display_path
from fleet.channel_file import find_channel_file, save_shares
from fleet.channels import Routed, deployed_channel, member_records, record_state
from fleet.core import Fleet
from fleet.leaderboard import require_win
from fleet.promotion_watch import Evidence, PromotionWatch
from fleet.rollback_members import members_to_restore
from stack_state.records import ChannelRecord, SubmissionRecord
from submission.channel import (
    MAX_MEMBERS,
    MIN_SHARE,
    TOTAL_PERCENT,
    Shares,
    format_shares,
    incumbent_of,
    with_share,
    without_zeros,
)
from submission.disk import require_free_space
from submission.errors import RefusedError, SlipwayError, refuse_if_any
from submission.reading import read_channel
from targets.channels import ChannelState, Members, Promotion, confirmed, route_member, shares_of, with_shares
from targets.live_channel import LiveChannel, SupersededError
from targets.locks import Lock
from targets.reporter import SILENT
from targets.shared_resources import require_room_for_replicas

DEFAULT_STEPS = (10, 50, TOTAL_PERCENT)
_MAX_ROLLED_BACK = 10


def promote(
    fleet: Fleet,
    name: str,
    member: str,
    steps: Sequence[float] = DEFAULT_STEPS,
    listener: Listener = ignore_progress,
    *,
    file: Path | None = None,
    hold: float = 0,
    min_requests: int = 20,
    wait: float = 60,
    must_win: bool = False,
) -> Routed:
    """Gives `member` each share in `steps`, at the cost of the largest other member, and then rewrites the file.

    Each step lasts for `hold` seconds and `min_requests` real requests. It fails if none comes for `wait` seconds.
    With `must_win`, the arena's votes must show that `member` beats that other member.
    """
    if not steps or steps[0] < MIN_SHARE or not all(a < b <= TOTAL_PERCENT for a, b in pairwise([0, *steps])):
        raise RefusedError(f"The steps must be rising percentages from {MIN_SHARE:g} to 100, such as 10,50,100.")
    with ExitStack() as locks:  # no lock outlasts the first step, since a rollback must not wait
        with fleet.lock(name, listener):  # an update may be running
            routed = deployed_channel(fleet, name)
        channel, spec = LiveChannel(routed.record.site), routed.record.spec
        require_no_promotion(channel.router.read())
        file = _require_current_file(routed.record, channel.router.read(), file)
        if (incumbent := incumbent_of(spec.traffic, member)) is None:
            return routed
        splits = _splits(spec.traffic, member, incumbent, steps, file)
        locks.enter_context(fleet.lock(member, listener))
        newcomer = _check_newcomer(fleet, routed.record, member, incumbent)
        before = _started_state(fleet, channel, routed.record, listener)
        if must_win:
            listener(Message(kind="note", text=require_win(channel.site, before, member, incumbent)))
        members = {member: route_member(newcomer.plan.platform, newcomer.site.owner_id, 0)} | before.members
        now, shares = time.time(), tuple(split[member] for split in splits)
        promotion = Promotion(
            member=member, steps=shares, original=before.members, lock=Lock(holder=name), started=now, renewed=now
        )
        watch, gate = PromotionWatch(channel, promotion, listener), fleet.platform.gate.for_traffic()
        change, state = TrafficChange(channel, newcomer.api_key, gate.timeout, watch), before
        try:
            state = channel.replace(before, before.changed(promotion=promotion), "promotion")
            with watch.renewing():
                # The incumbent stays at 0% until the last step has passed, so that it cannot be torn down.
                for split in splits:
                    watch.begin_step(f"at {split[member]:g}%")
                    table = state.table.model_copy(update={"members": with_shares(members, split)})
                    state, url = change.apply(state, table, watch.renewed())
                    locks.close()
                    watch.judge_step(newcomer, url, gate, Evidence(hold, min_requests, wait))
            left = {each: share for each, share in splits[-1].items() if share or each != incumbent}
            final = state.changed(
                members=with_shares(members, left), promotion=None, rolled_back=confirmed(state.rolled_back, left)
            )
            state = channel.replace(state, final.replacing(before.members), "promotion")
        except SlipwayError as error:
            raise _end_failed_promotion(channel, promotion, before, error, listener) from None
    return _record(fleet, channel, state, before.members, file, listener)


def roll_back_channel(
    fleet: Fleet, name: str, listener: Listener = ignore_progress, *, file: Path | None = None
) -> Routed:
    """Restores the previous shares at once, and stops a promotion. A second call undoes the first."""
    record = deployed_channel(fleet, name).record
    channel = LiveChannel(record.site)
    while True:
        live = channel.router.read() or _started_state(fleet, channel, record, listener)
        members = members_to_restore(fleet, record, live, listener)
        refused = confirmed([*confirmed(live.rolled_back, live.shares), without_zeros(live.shares)], shares_of(members))
        state = live.changed(
            members=members, promotion=None, rolled_back=refused[-_MAX_ROLLED_BACK:], owner_id=record.site.owner_id
        )
        is_unmoved = live.promotion and without_zeros(live.shares) == without_zeros(state.shares)
        try:
            state = channel.replace(live, state if is_unmoved else state.replacing(live.members), "rollback")
            break
        except SupersededError:
            continue
    listener(Message(kind="progress", stage="rollback", text=f"going back to {format_shares(state.shares)}"))
    return _record(fleet, channel, state, live.members, file or find_channel_file(record), listener)


def _splits(traffic: Shares, member: str, incumbent: str, steps: Sequence[float], file: Path) -> list[Shares]:
    """Returns the shares at each step. Steps below the member's share are skipped."""
    if (current := traffic.get(member, 0)) > steps[-1]:
        raise RefusedError(f"{member} has {current:g}% already. To give it less, edit {display_path(file)}.")
    if len({*traffic, member}) > MAX_MEMBERS:
        raise RefusedError(f"A channel may have {MAX_MEMBERS} members, and this one has that many. Take one out.")
    splits = (with_share(traffic, member, step, incumbent) for step in steps if step >= current)
    return list({split[member]: split for split in splits}.values())


def _check_newcomer(fleet: Fleet, record: ChannelRecord, member: str, incumbent: str) -> SubmissionRecord:
    newcomer, name = fleet.deployed(member).record, record.spec.channel
    members = member_records(fleet, [incumbent]) | {member: newcomer}
    refuse_if_any(f"The channel {name}", member_problems(record.site, members))
    check_channel_key(name, fleet.platform, shared_key(members))
    if record.spec.replicas and not fleet.platform.is_local:
        plans = [(each.site, each.plan) for each in members.values() if each]
        require_room_for_replicas(plans, record.spec.replicas.effective_max, fleet.platform.capacity.gpus)
    return newcomer


def _require_current_file(record: ChannelRecord, live: ChannelState | None, file: Path | None) -> Path:
    """Returns the channel's file, and refuses one that differs from the shares in force or cannot be written."""
    spec = record.spec
    if not (file := file or find_channel_file(record)):
        raise RefusedError(f"The file of {spec.channel} is not here. Give its path in place of the channel's name.")
    written = read_channel(file).with_spellings(spec.traffic).traffic
    if other := next((each for each in (live.shares if live else written, spec.traffic) if each != written), None):
        raise RefusedError(
            f"{display_path(file)} says {format_shares(written)}, but {format_shares(other)} is in force. "
            f"Pull the latest file, or run `slipway up {display_path(file)}`."
        )
    if not os.access(file, os.W_OK):
        raise RefusedError(f"{display_path(file)} is to get the new shares, but cannot be written.")
    require_free_space(file)
    return file


def _started_state(fleet: Fleet, channel: LiveChannel, record: ChannelRecord, listener: Listener) -> ChannelState:
    """Returns the live state. If the router is not running, as for an earlier release's channel, it is started."""
    if not ((live := channel.router.read()) and channel.router.is_started(live)):
        record_state(fleet, record.spec.channel, None, listener)
        live = channel.router.read()
    assert live
    return live.model_copy(update={"promotion": None})


def _end_failed_promotion(
    channel: LiveChannel, promotion: Promotion, before: ChannelState, error: SlipwayError, listener: Listener
) -> SlipwayError:
    """Restores the original shares, unless another command has taken over. Returns the error to report."""
    live, name = channel.router.read(), before.channel
    if live and live.version == before.version:  # it has changed nothing
        return error
    if not (live and live.promotion and live.promotion.lock == promotion.lock):
        return SlipwayError(
            f"The promotion of {promotion.member} was stopped by a rollback or another change of {name}."
        )
    listener(Message(kind="progress", stage="rollback", text=f"going back to {format_shares(before.shares)}"))
    go_back(channel, live, before)
    error.outcome = f"{name} is as it was: {format_shares(before.shares)}."
    return error


def _record(
    fleet: Fleet, channel: LiveChannel, state: ChannelState, earlier: Members, file: Path | None, listener: Listener
) -> Routed:
    """Writes shares that are already in force to the file and to the stack."""
    try:
        with suppress(SlipwayError):  # the update below waits again, and repairs the router
            if channel.router.is_started(state):
                channel.wait_for_replicas(state, SILENT)
                listener(Message(kind="note", text=f"{format_shares(state.shares)} is in force."))
        save_shares(state.channel, state.shares, file, listener)
    finally:
        try:
            if state.replicas:
                channel.router.resize(earlier | state.members, None)
            routed = record_state(fleet, state.channel, state, listener)
        except SlipwayError as error:
            error.outcome += (
                f" The stack does not show them yet. Mend the cause, then run `slipway up {state.channel}`."
            )
            raise
    return routed
