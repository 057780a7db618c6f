"""The options and arguments that several commands declare."""

from pathlib import Path
from typing import Annotated

import typer

PlatformOption = Annotated[
    Path | None,
    typer.Option(
        "--platform", envvar="SLIPWAY_PLATFORM", metavar="FILE", help="The platform file. Default: run on this machine."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else, on stdout.")]
ParallelOption = Annotated[int, typer.Option(min=1, help="How many submissions to work on at a time.")]
UpdateSourceOption = Annotated[bool, typer.Option("--update-source", help="Re-pin each repo to its latest commit.")]
SinceOption = Annotated[
    str | None, typer.Option(metavar="COMMIT", help="Select only files added, edited or deleted since this git commit.")
]
BaselineOption = Annotated[
    str | None, typer.Option("--baseline", metavar="NAME", help="Like --since, with `slipway baseline NAME`'s commit.")
]
IdArgument = Annotated[str, typer.Argument(metavar="ID", help="A submission id, as `slipway ls` shows it.")]
FileArgument = Annotated[Path, typer.Argument(metavar="FILE", help="A submission file or a channel file.")]
PathsArgument = Annotated[
    list[Path], typer.Argument(metavar="FILE...", help="Submission files, channel files, or folders of them.")
]
