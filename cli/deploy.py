"""The commands that deploy: up, submit, deactivate and redeploy."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.options import JsonOption, PlatformOption, say, tell
from submission.errors import RefusedError, SlipwayError

if TYPE_CHECKING:
    from cli.fleet import Fleet

KeepFailed = Annotated[bool, typer.Option("--keep-failed", help="Leave a failed deployment for inspection.")]
Parallel = Annotated[int, typer.Option(min=1, help="How many submissions to work on at a time.")]
Ids = Annotated[list[str], typer.Argument(metavar="ID...")]

_GREETING = {
    "memory": "Assistant is friendly, and answers in one sentence.",
    "prompt": "",
    "chat_history": [{"sender": "User", "message": "What is a good way to spend a rainy afternoon?"}],
    "bot_name": "Assistant",
    "user_name": "User",
}


def up(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...")],
    update_source: Annotated[bool, typer.Option("--update-source", help="Move the pinned commits forward.")] = False,
    keep_failed: KeepFailed = False,
    parallel: Parallel = 2,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Create, update or repair the stack of each file, or of each file in a folder."""
    from cli.batch import Job, conclude, run_all
    from cli.fleet import Fleet
    from cli.operations import Operations
    from cli.preview.files import select, shown

    fleet = Fleet(platform)
    operations = Operations(fleet, keep_failed, update_source)
    several = len(files) > 1 or files[0].is_dir()
    chosen = select(files, None, platform)
    jobs: dict[str, Job] = {}
    refused = {shown(gone.path): RefusedError(f"{shown(gone.path)} does not exist.") for gone in chosen.removed}
    for file in chosen.files:
        if file.content and not file.error:
            jobs[file.content.submission_id] = partial(operations.up, file.content.submission_id, file.path)
        else:
            refused[shown(file.path)] = RefusedError(file.error)
    if not jobs and not refused:
        raise RefusedError(f"{files[0]} holds no submission file (.yaml, .yml or .json).")
    conclude(
        {**run_all(jobs, parallel), **refused}, _one_line if several else partial(_summary, fleet), as_json, several
    )


def submit(
    source: Annotated[str, typer.Argument(metavar="FILE|ID")],
    write: Annotated[Path | None, typer.Option(metavar="PATH", help="Save the new version's file here.")] = None,
    keep_failed: KeepFailed = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Deploy a file, or an earlier submission again, as the next free version."""
    from cli.batch import conclude, run_all
    from cli.fleet import Fleet
    from cli.operations import Operations
    from cli.versions import next_version

    fleet = Fleet(platform)
    with next_version(fleet, source, write) as (identifier, file):
        tell(f"Submitting as {identifier}" + (f", saved in {file}" if write else ""))
        results = run_all({identifier: partial(Operations(fleet, keep_failed).up, identifier, file)}, 1)
    conclude(results, partial(_summary, fleet), as_json, as_list=False)


def deactivate(ids: Ids, parallel: Parallel = 2, platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Remove the endpoint, and keep the artifacts."""
    _set_active(ids, False, parallel, platform, as_json)


def redeploy(ids: Ids, parallel: Parallel = 2, platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Restore the endpoint from the stack's record, with no file and no rebuild."""
    _set_active(ids, True, parallel, platform, as_json)


def _set_active(ids: list[str], active: bool, parallel: int, platform: Path | None, as_json: bool) -> None:
    from cli.batch import conclude, run_all
    from cli.fleet import Fleet
    from cli.operations import Operations

    operations = Operations(Fleet(platform))
    results = run_all({name: partial(operations.set_active, name, active) for name in ids}, parallel)
    conclude(results, _one_line, as_json, as_list=len(ids) > 1)


def _one_line(outputs: dict[str, Any]) -> None:
    name = outputs["submission_id"]
    say(
        f"{name} is serving at {outputs['url']}"
        if outputs["url"]
        else f"{name} is inactive: `slipway redeploy {name}` starts it."
    )


def _summary(fleet: "Fleet", outputs: dict[str, Any]) -> None:
    from checks.stress_table import table

    name = outputs["submission_id"]
    if outputs["url"]:
        say("\n" + "\n".join(table(outputs["stress"])))
        say(f"\n{_sample(fleet, name)}\n")
    _one_line(outputs)
    option = f" --platform {fleet.platform_file}" if fleet.platform_file else ""
    if outputs["url"]:
        say(f"Talk to it:   slipway chat {name}{option}")
    say(f"Tear it down: slipway destroy {name}{option}")


def _sample(fleet: "Fleet", name: str) -> str:
    from checks.client import predict

    try:
        with fleet.endpoint(name) as (endpoint, _):
            reply = predict(endpoint, _GREETING)["model_output"]
    except SlipwayError as error:
        return f"A sample request failed: {error}"
    return f"User: {_GREETING['chat_history'][0]['message']}\nAssistant: {reply.strip()}"  # type: ignore[index]
