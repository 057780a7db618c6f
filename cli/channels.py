"""The commands that move a channel's traffic: promote and rollback."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.arguments import is_file, name_of, seconds_in
from cli.options import JsonOption, PlatformOption, say
from submission.errors import RefusedError

if TYPE_CHECKING:
    from cli.batch import Job

Channel = Annotated[str, typer.Argument(metavar="CHANNEL", help="Its name, or its file.")]


def promote(
    channel: Channel,
    member: Annotated[str, typer.Argument(metavar="ID", help="A deployed submission.")],
    steps: Annotated[str, typer.Option(metavar="N,N…", help="Its percentages, in turn.")] = "10,50,100",
    hold: Annotated[
        str, typer.Option(metavar="AGE", help="How long to watch real requests at each, such as 10m.")
    ] = "0s",
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Move traffic to a submission a step at a time, go back if it misses the gate's budgets, and rewrite the file."""
    from fleet import promotion
    from fleet.core import Fleet

    if not re.fullmatch(r"\s*[0-9]{1,3}%?(\s*,\s*[0-9]{1,3}%?)*\s*", steps):
        raise RefusedError(f"--steps is {steps!r}: give percentages, such as 10,50,100.")
    shares, seconds = [int(step) for step in re.findall(r"[0-9]+", steps)], seconds_in("--hold", hold)
    fleet = Fleet(platform)
    name, newcomer, file = name_of(channel, fleet), name_of(member, fleet), _file(channel)
    _run(
        name,
        lambda tell: promotion.promote(fleet, name, newcomer, shares, tell, file=file, hold=seconds).outputs,
        as_json,
    )


def rollback(channel: Channel, platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Restore a channel's shares from before their last change, and rewrite its file."""
    from fleet import promotion
    from fleet.core import Fleet

    fleet = Fleet(platform)
    name = name_of(channel, fleet)
    _run(name, lambda tell: promotion.roll_back_channel(fleet, name, tell, file=_file(channel)).outputs, as_json)


def say_shares(outputs: dict[str, Any]) -> None:
    from submission.channel import format_shares

    say(f"{outputs['channel']} is serving at {outputs['url']}: {format_shares(outputs['traffic'])}")


def _file(argument: str) -> Path | None:
    return Path(argument) if is_file(argument) else None


def _run(name: str, job: "Job", as_json: bool) -> None:
    from cli.batch import conclude, run_all

    conclude(run_all({name: job}, 1), say_shares, as_json, as_list=False)
