"""Moves a channel's traffic to one member in steps, and rolls it back."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from checks.stress.live_traffic import live_traffic_problems
from checks.stress.runner import run_gate
from components.channels.traffic_change import member_endpoint
from components.progress import INTERRUPTED, Message
from fleet.automation import interrupts
from fleet.automation.workspace import Listener, ignore_progress
from fleet.changes.selection import display_path
from fleet.channel_file import rewrite_shares
from fleet.channels import Routed, deployed_channel, find_channel_file, set_shares, validate_channel
from fleet.core import Deployed, Fleet
from submission.channel import MAX_MEMBERS, TOTAL_PERCENT, ChannelSpec, format_shares, with_share
from submission.disk import require_free_space
from submission.errors import RefusedError, SlipwayError
from submission.reading import read_channel
from submission.settings.gate import QUALITY_RULES
from targets import usage
from targets.hosts import host_for

DEFAULT_STEPS = (10, 50, TOTAL_PERCENT)

# These overrides turn off the gate's quality and first-token rules. Quality was checked when the model was deployed.
_ONLY_ERRORS_AND_LATENCY: dict[str, object] = {
    **dict.fromkeys([*QUALITY_RULES, "max_perplexity", "max_degenerate_rate"]),
    "first_token": {},
}


def promote(
    fleet: Fleet,
    name: str,
    member: str,
    steps: Sequence[int] = DEFAULT_STEPS,
    listener: Listener = ignore_progress,
    *,
    file: Path | None = None,
    hold: float = 0,
) -> Routed:
    """Gives `member` each share in `steps`, checks it and waits `hold` seconds. At the end it rewrites the file."""
    if not steps or not all(earlier < later <= TOTAL_PERCENT for earlier, later in pairwise([0, *steps])):
        raise RefusedError(f"The steps must be rising percentages from 1 to {TOTAL_PERCENT}, such as 10,50,100.")
    with fleet.locked_workspace(name, listener) as workspace:
        channel = initial = deployed_channel(fleet, name)
        original, file = initial.record.spec.traffic, _require_current_file(initial, file)
        current_share = original.get(member, 0)
        if current_share > steps[-1]:
            raise RefusedError(
                f"{member} has {current_share}% of {name} already. To give it less, edit {display_path(file)}."
            )
        if current_share == TOTAL_PERCENT:
            return initial
        if len({*original, member}) > MAX_MEMBERS:
            raise RefusedError(f"A channel may have {MAX_MEMBERS} members, and {name} has that many. Take one out.")
        newcomer = fleet.deployed(member)
        validate_channel(fleet, initial.record.spec.model_copy(update={"traffic": with_share(original, member, 1)}))
        try:
            for step in (step for step in steps if step >= current_share):
                # Outgoing members stay at 0% until the last step has passed, so that none can be torn down.
                shares = dict.fromkeys(original, 0) | with_share(original, member, step)
                channel = set_shares(fleet, workspace, shares, original)
                _check_step(fleet, channel, newcomer, hold, f"at {step}%", listener)
            if (last := with_share(original, member, steps[-1])) != shares:
                channel = set_shares(fleet, workspace, last, original)
        except SlipwayError as error:
            if channel is not initial:
                listener(Message(kind="progress", stage="rollback", text=f"going back to {format_shares(original)}"))
                set_shares(fleet, workspace, original, initial.record.before or {}, interruptible=False)
            error.outcome = f"{name} is as it was: {format_shares(original)}."
            raise
        _save_shares(channel, file, listener)
    return channel


def roll_back_channel(
    fleet: Fleet, name: str, listener: Listener = ignore_progress, *, file: Path | None = None
) -> Routed:
    """Restores the previous shares, even without the channel's file. A second call undoes the first."""
    with fleet.locked_workspace(name, listener) as workspace:
        record = deployed_channel(fleet, name).record
        if not record.before:
            raise RefusedError(f"{name} has only ever had the shares {format_shares(record.spec.traffic)}.")
        channel = set_shares(fleet, workspace, record.before)
        _save_shares(channel, file or find_channel_file(record), listener)
    return channel


def _require_current_file(channel: Routed, file: Path | None) -> Path:
    """Returns the channel's file, and refuses one that differs from the shares in force or cannot be written."""
    spec = channel.record.spec
    if not (file := file or find_channel_file(channel.record)):
        raise RefusedError(f"The file of {spec.channel} is not here. Give its path in place of the channel's name.")
    if (written := read_channel(file).with_spellings(spec.traffic).traffic) != spec.traffic:
        raise RefusedError(
            f"{display_path(file)} says {format_shares(written)}, but {format_shares(spec.traffic)} is in force. "
            f"Pull the latest file, or run `slipway up {display_path(file)}`."
        )
    if not os.access(file, os.W_OK):
        raise RefusedError(f"{display_path(file)} is to get the new shares, but cannot be written.")
    require_free_space(file)
    return file


def _save_shares(channel: Routed, file: Path | None, listener: Listener) -> None:
    spec = channel.record.spec
    if file is None:
        text = f"The file of {spec.channel} is not here. Put these shares into it, or the next `up` undoes them."
        listener(Message(kind="warning", text=text))
        return
    written = read_channel(file)
    traffic = spec.with_spellings(written.traffic).traffic  # the file keeps its own spellings
    rewrite_shares(file, ChannelSpec.model_validate(written.model_dump(exclude_unset=True) | {"traffic": traffic}))
    text = f"{display_path(file)} has the new shares. Commit it, or the next merge undoes them."
    listener(Message(kind="note", text=text))


def _check_step(fleet: Fleet, channel: Routed, newcomer: Deployed, hold: float, stage: str, listener: Listener) -> None:
    """Checks the new member with the gate's requests, beside the real traffic, then watches real requests."""
    record, gate = newcomer.record, fleet.platform.gate.model_copy(update=_ONLY_ERRORS_AND_LATENCY)
    site, plan = record.site, record.plan

    def report(text: str) -> None:
        listener(Message(kind="progress", stage=stage, text=text))

    def read_usage() -> dict[str, usage.Usage] | None:
        with suppress(SlipwayError):
            return host_for(site).endpoints.usage(site, plan.revision)
        return None

    before = read_usage()
    urls = newcomer.outputs["url"], channel.record.spec.channel, channel.outputs["url"]
    with member_endpoint(site, *urls, record.api_key) as endpoint:
        verdict = run_gate(endpoint, gate, plan.generation_params, on_progress=report, on_waiting=_stop_if_interrupted)
    if not verdict.passed:
        raise SlipwayError(f"{plan.submission_id} missed the gate's budgets {stage}. {verdict.text}")
    report(verdict.text.partition("\n")[0])
    if len(verdict.attempts) > 1:  # the gate passed on a retry, so the failures before it must not count
        before = read_usage()
    until = time.monotonic() + hold
    while True:
        _stop_if_interrupted()
        if before is None or (after := read_usage()) is None:
            if hold:
                raise SlipwayError(f"The real requests of {plan.submission_id} cannot be watched: it has no metrics.")
            return
        seen = usage.difference(before, after)
        is_last = time.monotonic() >= until
        # Until the hold ends there are too few requests to judge rates, unless the budget allows no failure at all.
        early = gate.model_copy(update={"latency": {}, "max_error_rate": 1 if gate.max_error_rate else 0})
        if problems := live_traffic_problems(gate if is_last else early, seen.statuses, seen.latency_buckets):
            raise SlipwayError(f"{plan.submission_id} missed the gate's budgets {stage}. {' '.join(problems)}")
        if is_last:
            return
        report(f"watching real requests: {seen.statuses.total()} so far")
        interrupts.requested.wait(min(5, max(0, until - time.monotonic())))


def _stop_if_interrupted() -> None:
    if interrupts.requested.is_set():
        raise SlipwayError(INTERRUPTED)
