"""`slipway export`: an arena's battles as preference pairs."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from cli.arguments import resolve_name
from cli.commands.channels import ChannelArgument
from cli.options import PlatformOption
from cli.output.console import log
from submission.disk import writing_atomically


def export(
    channel: ChannelArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The file to write. Default: stdout.")
    ] = None,
    platform: PlatformOption = None,
) -> None:
    """Write the chosen and rejected replies of an arena's battles, as JSON lines in TRL's format."""
    from fleet.core import Fleet
    from fleet.leaderboard import export_pairs

    fleet = Fleet(platform)
    name = resolve_name(channel, fleet)
    if output:
        with writing_atomically(output) as file:
            count = export_pairs(fleet, name, file.write)
    else:
        count = export_pairs(fleet, name, sys.stdout.buffer.write)
    log(f"Wrote {count:,} pair{'s' * (count != 1)}{f' to {output}' if output else ''}.")
