"""`slipway leaderboard`: the ratings of a channel's arena."""

import time
from pathlib import Path
from typing import Annotated

import typer

from cli.arguments import parse_duration_option, resolve_name
from cli.commands.channels import ChannelArgument
from cli.options import JsonOption, PlatformOption
from cli.output.console import echo_result, log, log_message
from submission.errors import RefusedError

_USAGE_SECONDS = 7 * 86_400


def leaderboard(
    channel: ChannelArgument,
    since: Annotated[str | None, typer.Option(metavar="AGE", help="Count only votes newer than this.")] = None,
    html: Annotated[
        Path | None, typer.Option("--html", "-o", metavar="FILE", help="Also write a page with the intervals drawn.")
    ] = None,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rank a channel's members and entrants by their users' votes, with 95% intervals."""
    from cli.commands.leaderboard import document, page, text
    from cli.output.html import save_page
    from fleet import leaderboard as boards
    from fleet.core import Fleet
    from fleet.usage import usage

    if (seconds := None if since is None else parse_duration_option("--since", since)) is not None and seconds < 1:
        raise RefusedError(f"--since is {since!r}, which leaves no time for a vote.")
    fleet = Fleet(platform)
    board = boards.leaderboard(fleet, resolve_name(channel, fleet), seconds)
    start = time.time() - (seconds or _USAGE_SECONDS)
    result = document.describe(board, usage(fleet, start, time.time(), listener=log_message).entries)
    if html:
        save_page(html, page.render_page(result))
        log(f"Wrote {html}")
    echo_result(result, text.format_plain(result), as_json)
