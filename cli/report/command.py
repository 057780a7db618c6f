"""`slipway report`: one submission's story as one HTML file."""

from pathlib import Path
from typing import Annotated

import typer

from cli.options import IdArgument, JsonOption, PlatformOption, say, say_json


def report(
    identifier: IdArgument,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: <ID>.html.")] = None,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a self-contained HTML page from the journal, also for a failed or torn-down submission."""
    from cli.pages import save
    from cli.report.page import page
    from fleet.core import Fleet

    fleet = Fleet(platform)
    identifier = fleet.find_id(identifier)
    if entry := fleet.entry(identifier):
        text = page(entry.status, fleet.events(entry))
    elif told := fleet.journal.stack(identifier).status():  # it is another backend's
        text = page(told, fleet.journal.stack(identifier).events())
    else:
        raise fleet.unknown_id_error(identifier)
    path = output or Path(f"{identifier}.html")
    save(path, text)
    if as_json:
        say_json({"submission_id": identifier, "file": str(path)})
    else:
        say(f"Wrote {path}")
