"""Moving a channel's traffic to one member a step at a time, and back."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from checks.live_traffic import live_problems
from checks.stress import run_gate
from components.channels.moving import through
from components.progress import INTERRUPTED, Message
from fleet import interrupts
from fleet.channel_file import rewrite
from fleet.channels import Routed, check, file_of, routed, set_shares
from fleet.core import Deployed, Fleet
from fleet.files import shown
from fleet.workspace import Listener, ignore
from submission.channel import MOST_MEMBERS, WHOLE, ChannelSpec, shares_text, with_share
from submission.disk import require_room
from submission.errors import RefusedError, SlipwayError
from submission.reading import read_channel
from submission.settings.gate import QUALITY_RULES
from targets import usage
from targets.hosts import host_of

STEPS = (10, 50, WHOLE)

# The model itself was judged when it was deployed.
_ONLY_ERRORS_AND_LATENCY: dict[str, object] = {
    **dict.fromkeys([*QUALITY_RULES, "max_perplexity", "max_degenerate_rate"]),
    "first_token": {},
}


def promote(
    fleet: Fleet,
    name: str,
    member: str,
    steps: Sequence[int] = STEPS,
    listener: Listener = ignore,
    *,
    file: Path | None = None,
    hold: float = 0,
) -> Routed:
    """Each step lasts for its check and `hold` more seconds. The file is rewritten only once all have passed."""
    if not steps or not all(earlier < later <= WHOLE for earlier, later in pairwise([0, *steps])):
        raise RefusedError(f"The steps must be rising percentages from 1 to {WHOLE}, such as 10,50,100.")
    with fleet.exclusive(name, listener) as workspace:
        now = start = routed(fleet, name)
        original, file = start.record.spec.traffic, _in_step_with(start, file)
        had = original.get(member, 0)
        if had > steps[-1]:
            raise RefusedError(f"{member} has {had}% of {name} already. To give it less, edit {shown(file)}.")
        if had == WHOLE:
            return start
        if len({*original, member}) > MOST_MEMBERS:
            raise RefusedError(f"A channel may have {MOST_MEMBERS} members, and {name} has that many. Take one out.")
        newcomer = Deployed(*fleet.deployed(member))
        check(fleet, start.record.spec.model_copy(update={"traffic": with_share(original, member, 1)}))
        try:
            for step in (step for step in steps if step >= had):
                # Until the last step has passed, those who are to leave stay members, so that none can be torn down.
                shares = dict.fromkeys(original, 0) | with_share(original, member, step)
                now = set_shares(fleet, workspace, shares, original)
                _judge(fleet, now, newcomer, hold, f"at {step}%", listener)
            if (last := with_share(original, member, steps[-1])) != shares:
                now = set_shares(fleet, workspace, last, original)
        except SlipwayError as error:
            cause = str(error).partition("\nIts shares are still")[0]
            if now is not start:
                listener(Message(kind="progress", stage="rollback", text=f"going back to {shares_text(original)}"))
                set_shares(fleet, workspace, original, start.record.before or {}, interruptible=False)
            raise type(error)(f"{cause}\n{name} is as it was: {shares_text(original)}.") from None
        _write_down(now, file, listener)
    return now


def roll_back_channel(fleet: Fleet, name: str, listener: Listener = ignore, *, file: Path | None = None) -> Routed:
    """It does without the file if need be. A second call undoes the first."""
    with fleet.exclusive(name, listener) as workspace:
        record = routed(fleet, name).record
        if not record.before:
            raise RefusedError(f"{name} has only ever had the shares {shares_text(record.spec.traffic)}.")
        now = set_shares(fleet, workspace, record.before)
        _write_down(now, file or file_of(record), listener)
    return now


def _in_step_with(channel: Routed, file: Path | None) -> Path:
    spec = channel.record.spec
    if not (file := file or file_of(channel.record)):
        raise RefusedError(f"The file of {spec.channel} is not here. Give its path in place of the channel's name.")
    if (written := read_channel(file).respelled(spec.traffic).traffic) != spec.traffic:
        raise RefusedError(
            f"{shown(file)} says {shares_text(written)}, but {shares_text(spec.traffic)} is in force. "
            f"Pull the latest file, or run `slipway up {shown(file)}`."
        )
    if not os.access(file, os.W_OK):
        raise RefusedError(f"{shown(file)} is to get the new shares, but cannot be written.")
    require_room(file)
    return file


def _write_down(channel: Routed, file: Path | None, listener: Listener) -> None:
    spec = channel.record.spec
    if file is None:
        text = f"The file of {spec.channel} is not here. Put these shares into it, or the next `up` undoes them."
        listener(Message(kind="warning", text=text))
        return
    written = read_channel(file)
    traffic = spec.respelled(written.traffic).traffic  # the file keeps its own spellings
    rewrite(file, ChannelSpec.model_validate(written.model_dump(exclude_unset=True) | {"traffic": traffic}))
    listener(Message(kind="note", text=f"{shown(file)} has the new shares. Commit it, or the next merge undoes them."))


def _judge(fleet: Fleet, channel: Routed, newcomer: Deployed, hold: float, stage: str, listener: Listener) -> None:
    """By the gate's requests, which compete with the real ones, and then by the real ones themselves."""
    record, gate = newcomer.record, fleet.platform.gate.model_copy(update=_ONLY_ERRORS_AND_LATENCY)
    site, plan = record.site, record.plan

    def say(text: str) -> None:
        listener(Message(kind="progress", stage=stage, text=text))

    def counts() -> dict[str, usage.Usage] | None:
        with suppress(SlipwayError):
            return host_of(site).usage(site, plan.revision)
        return None

    before = counts()
    urls = newcomer.outputs["url"], channel.record.spec.channel, channel.outputs["url"]
    with through(site, *urls, record.api_key) as endpoint:
        verdict = run_gate(endpoint, gate, plan.generation_params, on_progress=say, on_waiting=_go_on)
    if not verdict.passed:
        raise SlipwayError(f"{plan.submission_id} missed the gate's budgets {stage}. {verdict.text}")
    say(verdict.text.partition("\n")[0])
    if len(verdict.attempts) > 1:  # the gate has forgiven what went wrong until now
        before = counts()
    until = time.monotonic() + hold
    while True:
        _go_on()
        if before is None or (after := counts()) is None:
            if hold:
                raise SlipwayError(f"The real requests of {plan.submission_id} cannot be watched: it has no metrics.")
            return
        seen = usage.since(before, after)
        is_last = time.monotonic() >= until
        # A share of few requests says little, unless the budget allows no failure at all.
        early = gate.model_copy(update={"latency": {}, "max_error_rate": 1 if gate.max_error_rate else 0})
        if problems := live_problems(gate if is_last else early, seen.statuses, seen.within):
            raise SlipwayError(f"{plan.submission_id} missed the gate's budgets {stage}. {' '.join(problems)}")
        if is_last:
            return
        say(f"watching real requests: {seen.statuses.total()} so far")
        interrupts.requested.wait(min(5, max(0, until - time.monotonic())))


def _go_on() -> None:
    if interrupts.requested.is_set():
        raise SlipwayError(INTERRUPTED)
