"""`slipway report`: writes a submission's or a channel's history to one HTML file."""

from pathlib import Path
from typing import Annotated

import typer

from cli.options import IdArgument, JsonOption, PlatformOption
from cli.output.console import echo_result
from stack_state.stacks import ChannelStack


def report(
    identifier: IdArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The file to write. Default: <ID>.html.")
    ] = None,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a self-contained HTML page from the journal, also for a failed or torn-down submission."""
    from cli.commands.report.page import render_page
    from cli.output.html import save_page
    from fleet.channel_status import describe_channel
    from fleet.core import Fleet

    fleet = Fleet(platform)
    identifier = fleet.find_id(identifier)
    if entry := fleet.entry(identifier):
        live = describe_channel(entry.stack.site) if isinstance(entry.stack, ChannelStack) else {}
        text = render_page(entry.status, fleet.events(entry), live)
    elif status := fleet.journal.stack(identifier).status():  # a stack of another backend shares the journal
        text = render_page(status, fleet.journal.stack(identifier).events())
    else:
        raise fleet.unknown_id_error(identifier)
    path = output or Path(f"{identifier}.html")
    save_page(path, text)
    echo_result({"submission_id": identifier, "file": str(path)}, f"Wrote {path}", as_json)
