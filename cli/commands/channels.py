"""`slipway promote` and `slipway rollback`, which shift traffic between a channel's submissions."""

import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from cli.arguments import file_or_none, parse_duration_option, resolve_name
from cli.options import JsonOption, PlatformOption
from cli.output.console import echo
from submission.channel import format_shares
from submission.errors import RefusedError

ChannelArgument = Annotated[str, typer.Argument(metavar="CHANNEL", help="The channel's name or file.")]


def promote(
    channel: ChannelArgument,
    member: Annotated[str, typer.Argument(metavar="ID", help="The deployed submission to promote.")],
    steps: Annotated[str, typer.Option(metavar="N,N…", help="Its percentage of traffic at each step.")] = "10,50,100",
    hold: Annotated[str, typer.Option(metavar="AGE", help="Time to monitor each step, such as 10m.")] = "0s",
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Shift traffic to a submission in steps, and update the channel file. Roll back if it misses a gate budget."""
    from fleet import promotion
    from fleet.core import Fleet

    if not re.fullmatch(r"\s*[0-9]{1,3}%?(\s*,\s*[0-9]{1,3}%?)*\s*", steps):
        raise RefusedError(f"--steps is {steps!r}: give percentages, such as 10,50,100.")
    shares, seconds = [int(step) for step in re.findall(r"[0-9]+", steps)], parse_duration_option("--hold", hold)
    fleet = Fleet(platform)
    name, submission_id, file = resolve_name(channel, fleet), resolve_name(member, fleet), file_or_none(channel)
    _run(name, partial(promotion.promote, fleet, name, submission_id, shares, file=file, hold=seconds), as_json)


def rollback(channel: ChannelArgument, platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Restore a channel's previous traffic shares, and update its file."""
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
