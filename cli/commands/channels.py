"""`slipway promote` and `slipway rollback`, which shift traffic between a channel's submissions."""

import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from cli.arguments import file_or_none, parse_duration_option, resolve_name
from cli.options import JsonOption, PlatformOption
from cli.output.console import echo, echo_result
from submission.channel import format_shares
from submission.errors import RefusedError

_PERCENT = r"[0-9]{1,3}(?:\.[0-9]{1,6})?"
ChannelArgument = Annotated[str, typer.Argument(metavar="CHANNEL", help="The channel's name or file.")]


def promote(
    channel: ChannelArgument,
    member: Annotated[str | None, typer.Argument(metavar="[ID]", help="The deployed submission to promote.")] = None,
    steps: Annotated[str, typer.Option(metavar="N,N…", help="Its percentage of traffic at each step.")] = "10,50,100",
    hold: Annotated[str, typer.Option(metavar="AGE", help="The least time for each step, such as 10m.")] = "0s",
    min_requests: Annotated[
        int, typer.Option(metavar="N", min=0, help="Real requests that each step waits for; 0 needs no traffic.")
    ] = 20,
    wait: Annotated[str, typer.Option(metavar="AGE", help="Give up after this long without a real request.")] = "1m",
    require_win: Annotated[
        bool, typer.Option("--require-win", help="Refuse unless the arena's votes show that it beats the incumbent.")
    ] = False,
    leader: Annotated[
        bool, typer.Option("--leader", help="In place of ID: the arena's leader, if it has beaten the incumbent.")
    ] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Shift traffic to a submission in steps, and update the channel file. Roll back if it misses a gate budget."""
    from fleet import promotion
    from fleet.channels import deployed_channel
    from fleet.core import Fleet
    from fleet.leaderboard import winning_leader

    if not re.fullmatch(rf"\s*{_PERCENT}%?(\s*,\s*{_PERCENT}%?)*\s*", steps):
        raise RefusedError(f"--steps is {steps!r}: give percentages, such as 10,50,100.")
    shares = [float(step) for step in re.findall(_PERCENT, steps)]
    hold_seconds, wait_seconds = parse_duration_option("--hold", hold), parse_duration_option("--wait", wait)
    if leader == (member is not None):
        raise RefusedError("Name the submission to promote, or give --leader in its place.")
    fleet = Fleet(platform)
    name, file = resolve_name(channel, fleet), file_or_none(channel)
    if (submission_id := winning_leader(fleet, name) if member is None else resolve_name(member, fleet)) is None:
        text = f"Nothing is promoted, since no leader of {name} has beaten the incumbent."
        echo_result(deployed_channel(fleet, name).outputs, text, as_json)
        return
    change = partial(promotion.promote, fleet, name, submission_id, shares, file=file, must_win=require_win or leader)
    _run(name, partial(change, hold=hold_seconds, min_requests=min_requests, wait=wait_seconds), as_json)


def rollback(channel: ChannelArgument, platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Restore a channel's previous traffic shares at once, stop a running promotion, and update its file."""
    from fleet import promotion
    from fleet.core import Fleet

    fleet = Fleet(platform)
    name = resolve_name(channel, fleet)
    _run(name, partial(promotion.roll_back_channel, fleet, name, file=file_or_none(channel)), as_json)


def print_shares(outputs: dict[str, Any]) -> None:
    echo(f"{outputs['channel']} is serving at {outputs['url']}: {format_shares(outputs['traffic'])}")


def _run(name: str, change: Callable[..., Any], as_json: bool) -> None:
    from cli.batch import report_results, run_all

    results = run_all({name: lambda listener: change(listener).outputs}, parallel=1)
    report_results(results, print_shares, as_json, as_list=False)
