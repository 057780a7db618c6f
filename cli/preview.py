"""`slipway preview`: what `up` would change. It changes nothing itself, and needs only read access."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli.options import JsonOption, PlatformOption, say, say_json
from submission.errors import SlipwayError

if TYPE_CHECKING:
    from cli.fleet import Fleet
    from components.progress import Message
    from submission.plan import Plan


@dataclass
class Preview:
    file: Path
    submission_id: str = ""
    previous: "Plan | None" = None
    plan: "Plan | None" = None
    # The engine's steps on real resources: the operation, the type's last word and the name.
    steps: list[tuple[str, str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    error: SlipwayError | None = None


def preview_file(fleet: "Fleet", file: Path, update_source: bool = False) -> Preview:
    from submission.plan import Plan
    from submission.reading import read_submission

    result = Preview(file)

    def listen(message: "Message") -> None:
        if message.kind == "plan":
            result.plan = Plan.model_validate(message.data["plan"])
        elif message.kind in ("note", "warning"):
            (result.notes if message.kind == "note" else result.warnings).append(message.text)

    try:
        result.submission_id = read_submission(file, fleet.platform).submission_id
        state = fleet.state(result.submission_id)
        record = state.record if state else None
        result.previous = record.plan if record else None
        config = {"submission": file, "platform": fleet.platform_file, "updateSource": update_source}
        with fleet.workspace(result.submission_id, listen, scratch=state is None) as workspace:
            workspace.prepare(state)
            steps = workspace.preview({**config, "active": record.active if record else True})
    except SlipwayError as error:
        result.error = error
        return result
    for step in steps:
        *_, types, name = step["urn"].split("::")
        kind = types.rpartition("$")[2]
        if step["op"] != "same" and not kind.startswith(("slipway:", "pulumi:")):
            result.steps.append((step["op"], kind.rpartition(":")[2], name))
    return result


def preview(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...")],
    update_source: Annotated[bool, typer.Option("--update-source", help="Move the pinned commits forward.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what up would change."""
    from cli.fleet import Fleet

    fleet = Fleet(platform)
    results = [preview_file(fleet, file, update_source) for file in files]
    if as_json:
        say_json(
            [{"submission_id": r.submission_id, "steps": r.steps, "error": r.error and str(r.error)} for r in results]
        )
    else:
        for result in results:
            say(
                f"{result.submission_id or result.file}: {result.error or ('changes' if result.steps else 'no changes')}"
            )
            for line in [*result.notes, *result.warnings, *(" ".join(step) for step in result.steps)]:
                say(f"  {line}")
    if codes := [result.error.exit_code for result in results if result.error]:
        raise typer.Exit(min(codes))
