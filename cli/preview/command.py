"""`slipway preview` and `slipway changes`: what `up` would change. They change nothing, and need only read access."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from cli.arguments import file_of
from cli.baseline import BaselineName, Since, starting_point
from cli.options import JsonOption, PlatformOption, say, say_json
from fleet.preview.result import Preview
from submission.errors import RefusedError, refuse

CHANGES_EXIT_CODE = 3

Paths = Annotated[
    list[Path], typer.Argument(metavar="FILE...", help="Submissions' and channels' files, or folders of them.")
]


class Part(StrEnum):
    FILES = "files"
    REMOVED = "removed"


def preview(
    files: Paths,
    since: Since = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a pull-request comment.")] = False,
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit with 3 if anything may change.")] = False,
    update_source: Annotated[bool, typer.Option("--update-source", help="Move the pinned commits forward.")] = False,
    engine: Annotated[bool, typer.Option("--engine", help="Also list Pulumi's steps; this needs the target.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    baseline: BaselineName = None,
) -> None:
    """Show what up would change. A file that git knows was deleted shows as a teardown."""
    from cli.preview.markdown import comment
    from fleet.changes.selection import select_files
    from fleet.core import Fleet
    from fleet.preview.compare import Previewer

    if markdown and as_json:
        raise RefusedError("--markdown and --json both want standard output. Choose one.")
    try:
        files = [file_of(file, platform) for file in files]
        selection = select_files(files, starting_point(since, baseline, platform), platform)
        results = Previewer(Fleet(platform), update_source, engine).run(selection)
    except RefusedError as error:
        if markdown:  # a broken platform file belongs in the comment too
            say(comment([Preview(" ".join(map(str, files)), error=error)]).rstrip())
        raise
    if as_json:
        say_json([result.document() for result in results])
    elif markdown:
        say(comment(results).rstrip())
    else:
        say("\n\n".join("\n  ".join(_lines(result)) for result in results) or "No submission is affected.")
    if codes := [result.error.exit_code for result in results if result.error]:
        raise typer.Exit(min(codes))
    if exit_code and any(result.may_change for result in results):
        raise typer.Exit(CHANGES_EXIT_CODE)


def changes(
    files: Paths,
    since: Since = None,
    only: Annotated[Part | None, typer.Option(help="Print just these, each ended by a NUL, for xargs -0.")] = None,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    baseline: BaselineName = None,
) -> None:
    """List the files to give to up, and the ids that prune would consider. It reads no stack."""
    from fleet.changes.selection import display_path, select_files

    selection = select_files(
        [file_of(file, platform) for file in files], starting_point(since, baseline, platform), platform
    )
    present = [*selection.files, *selection.channels]
    if only != Part.FILES:  # while a file's id is unknown, a stack that looks abandoned may be that file's
        refuse("The list of changes", list(dict.fromkeys(file.error for file in present if file.error)))
    found = {
        Part.FILES: [display_path(file.path) for file in present],
        Part.REMOVED: [
            *(removed.spec.channel for removed in selection.removed_channels),
            *(removed.content.submission_id for removed in selection.removed),
        ],
    }
    if as_json:
        say_json(found[only] if only else found)
    elif only:
        sys.stdout.buffer.write(b"".join(os.fsencode(item) + b"\0" for item in found[only]))
    else:
        lines = [*(f"up {file}" for file in found[Part.FILES]), *(f"destroy {name}" for name in found[Part.REMOVED])]
        say("\n".join(lines) or "No submission is affected.")


def _lines(result: Preview) -> list[str]:
    title = f"{result.submission_id} ({result.file})" if result.submission_id else result.file
    return [
        f"{title}: {result.outcome}",
        *(f"error: {result.error}".splitlines() if result.error else []),
        *(line for change in result.changes for line in change.lines()),
        *([f"What follows: {result.consequence}"] if result.consequence else []),
        *([f"Its successor is {' or '.join(result.replaced_by)}."] if result.replaced_by else []),
        *(" ".join(step) for step in result.steps),
        *(f"preflight: {text}" for text in result.findings),
        *(f"warning: {text}" for text in result.warnings),
        *(f"moved: {moved.text} `slipway up --update-source` follows it." for moved in result.moved),
        *(f"not checked: {text}" for text in result.unchecked),
    ]
