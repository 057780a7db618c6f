"""`slipway preview` and `slipway changes`: show what `up` would change. They need only read access."""

import os
import sys
from enum import StrEnum
from typing import Annotated

import typer

from cli.arguments import require_one_format, resolve_file
from cli.commands.baseline import resolve_since
from cli.options import BaselineOption, JsonOption, PathsArgument, PlatformOption, SinceOption, UpdateSourceOption
from cli.output.console import echo, echo_json
from fleet.preview.result import Preview
from submission.errors import RefusedError, refuse_if_any

CHANGES_EXIT_CODE = 3


class ChangeKind(StrEnum):
    FILES = "files"
    REMOVED = "removed"


def preview(
    files: PathsArgument,
    since: SinceOption = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a pull-request comment.")] = False,
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit with 3 if anything may change.")] = False,
    update_source: UpdateSourceOption = False,
    engine: Annotated[bool, typer.Option("--engine", help="List Pulumi's steps too. Contacts the target.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    baseline: BaselineOption = None,
) -> None:
    """Show what up would change. A file that was deleted in git shows as a teardown."""
    from cli.output.preview_comment import preview_comment
    from fleet.changes.selection import select_files
    from fleet.core import Fleet
    from fleet.preview.compare import Previewer

    require_one_format(markdown, as_json)
    try:
        files = [resolve_file(file, platform) for file in files]
        selection = select_files(files, resolve_since(since, baseline, platform), platform)
        results = Previewer(Fleet(platform), update_source, engine).run(selection)
    except RefusedError as error:
        if markdown:  # a broken platform file belongs in the comment too
            echo(preview_comment([Preview(" ".join(map(str, files)), error=error)]).rstrip())
        raise
    if as_json:
        echo_json([result.document() for result in results])
    elif markdown:
        echo(preview_comment(results).rstrip())
    else:
        echo("\n\n".join("\n  ".join(_preview_lines(result)) for result in results) or "No submission is affected.")
    if codes := [result.error.exit_code for result in results if result.error]:
        raise typer.Exit(min(codes))
    if exit_code and any(result.may_change for result in results):
        raise typer.Exit(CHANGES_EXIT_CODE)


def changes(
    files: PathsArgument,
    since: SinceOption = None,
    only: Annotated[ChangeKind | None, typer.Option(help="Print one list, NUL-terminated for xargs -0.")] = None,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    baseline: BaselineOption = None,
) -> None:
    """List the files to pass to up, and the ids that prune would consider. It reads no stack."""
    from fleet.changes.selection import display_path, select_files

    files = [resolve_file(file, platform) for file in files]
    selection = select_files(files, resolve_since(since, baseline, platform), platform)
    present = [*selection.files, *selection.channels]
    if only != ChangeKind.FILES:  # a stack that looks removed may belong to a file that cannot be read
        refuse_if_any("The list of changes", list(dict.fromkeys(file.error for file in present if file.error)))
    paths = [display_path(file.path) for file in present]
    removed = [each.spec.channel for each in selection.removed_channels]
    removed += [each.content.submission_id for each in selection.removed]
    changed = {ChangeKind.FILES: paths, ChangeKind.REMOVED: removed}
    if as_json:
        echo_json(changed[only] if only else changed)
    elif only:
        sys.stdout.buffer.write(b"".join(os.fsencode(item) + b"\0" for item in changed[only]))
    else:
        lines = [*(f"up {path}" for path in paths), *(f"destroy {name}" for name in removed)]
        echo("\n".join(lines) or "No submission is affected.")


def _preview_lines(result: Preview) -> list[str]:
    title = f"{result.submission_id} ({result.file})" if result.submission_id else result.file
    return [
        f"{title}: {result.outcome}",
        *(f"error: {result.error}".splitlines() if result.error else []),
        *(line for change in result.changes for line in change.lines()),
        *([f"What follows: {result.consequence}"] if result.consequence else []),
        *([f"Cost: {result.cost}"] if result.cost else []),
        *([f"Its successor is {' or '.join(result.replaced_by)}."] if result.replaced_by else []),
        *(" ".join(step) for step in result.steps),
        *(f"preflight: {text}" for text in result.findings),
        *(f"warning: {text}" for text in result.warnings),
        *(f"moved: {moved.text} `slipway up --update-source` follows it." for moved in result.moved),
        *(f"not checked: {text}" for text in result.unchecked),
    ]
