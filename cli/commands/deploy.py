"""`slipway up`, `submit`, `deactivate` and `redeploy`, which create stacks and start or stop their endpoints."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.arguments import file_or_none, require_one_format, resolve_file, resolve_name
from cli.commands.channels import print_shares
from cli.options import JsonOption, ParallelOption, PathsArgument, PlatformOption, UpdateSourceOption
from cli.output.console import echo
from submission.errors import CapacityError, RefusedError, SlipwayError
from submission.reading import SubmissionFile

if TYPE_CHECKING:
    from cli.batch import Job
    from fleet.automation.workspace import Listener
    from fleet.core import Deployed, Fleet

KeepFailedOption = Annotated[bool, typer.Option("--keep-failed", help="Leave a failed deployment for inspection.")]
IdsArgument = Annotated[list[str], typer.Argument(metavar="ID...", help="Submission ids or files.")]

_SAMPLE_REQUEST = {
    "memory": "Assistant is friendly, and answers in one sentence.",
    "prompt": "",
    "chat_history": [{"sender": "User", "message": "What is a good way to spend a rainy afternoon?"}],
    "bot_name": "Assistant",
    "user_name": "User",
}


def up(
    files: PathsArgument,
    update_source: UpdateSourceOption = False,
    keep_failed: KeepFailedOption = False,
    parallel: ParallelOption = 2,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the results as a pull-request comment.")] = False,
    undo_rollback: Annotated[
        bool, typer.Option("--undo-rollback", help="Deploy a channel's shares although a rollback left them.")
    ] = False,
) -> None:
    """Create, update or repair the stack of each file, or of each file in a folder. Channels are deployed last."""
    from cli.batch import report_results, run_all
    from cli.output.deploy_comment import deploy_comment
    from fleet import capacity
    from fleet.changes.selection import display_path, select_files
    from fleet.core import Fleet
    from fleet.update import update

    require_one_format(markdown, as_json)
    fleet = Fleet(platform)
    deployed: dict[str, Deployed] = {}

    def deploy_submission(path: Path, file: SubmissionFile, listener: "Listener") -> dict[str, Any]:
        name = file.submission_id
        if _stays_expired(fleet, file):
            return {"submission_id": name, "url": None, "expired": True}
        deployed[name] = update(fleet, name, path, listener, keep_failed=keep_failed, update_source=update_source)
        return deployed[name].outputs

    files = [resolve_file(file, platform) for file in files]
    several = len(files) > 1 or files[0].is_dir()
    selection = select_files(files, None, platform)
    missing = [removed.path for removed in selection.removed] + [removed.path for removed in selection.removed_channels]
    refused = {display_path(path): RefusedError(f"{display_path(path)} does not exist.") for path in missing}
    present = [*selection.files, *selection.channels]
    refused |= {display_path(file.path): RefusedError(file.error) for file in present if file.error}
    valid = {file.name: (file.path, file.content) for file in selection.files if file.content and not file.error}
    over_capacity = capacity.capacity_refusals(fleet, [content for _, content in valid.values()])
    refused |= {name: CapacityError(text) for name, text in over_capacity.items()}
    admitted = {name: file for name, file in valid.items() if name not in over_capacity}
    jobs: dict[str, Job] = {name: partial(deploy_submission, *file) for name, file in admitted.items()}
    channels = {
        file.name: _channel_job(fleet, file.path, undo_rollback) for file in selection.channels if not file.error
    }
    if not (jobs or channels or refused):
        raise RefusedError(f"{files[0]} holds no submission file (.yaml, .yml or .json).")
    results = {**run_all(jobs, channels, parallel=parallel), **refused}
    if markdown:
        print(deploy_comment(results))
    print_submission: Callable[..., None] = _print_state if several else partial(_print_summary, fleet, deployed)

    def print_result(outputs: dict[str, Any]) -> None:
        if not markdown:
            (print_shares if "channel" in outputs else print_submission)(outputs)

    report_results(results, print_result, as_json, as_list=several)


def submit(
    source: Annotated[str, typer.Argument(metavar="FILE|ID", help="A submission file, or an earlier submission.")],
    write: Annotated[Path | None, typer.Option(metavar="PATH", help="Save the new version's file here.")] = None,
    keep_failed: KeepFailedOption = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="A repeat with the same key returns the first submission.")
    ] = None,
) -> None:
    """Deploy a file, or an earlier submission again, as the next free version."""
    from cli.batch import report_results, run_all
    from fleet.core import Fleet
    from fleet.submit import submit as submit_version

    fleet = Fleet(platform)
    deployed: dict[str, Deployed] = {}

    def job(listener: "Listener") -> dict[str, Any]:
        new = submit_version(
            fleet, source, listener, idempotency_key=idempotency_key, keep_failed=keep_failed, write=write
        )
        deployed[new.record.plan.submission_id] = new
        return new.outputs

    (result,) = run_all({source: job}, parallel=1).values()
    if isinstance(result, SlipwayError) and result.submission_id is None:
        raise result
    identifier = result.submission_id if isinstance(result, SlipwayError) else result["submission_id"]
    report_results({str(identifier): result}, partial(_print_summary, fleet, deployed), as_json, as_list=False)


def deactivate(
    ids: IdsArgument, parallel: ParallelOption = 2, platform: PlatformOption = None, as_json: JsonOption = False
) -> None:
    """Remove the endpoint, and keep the artifacts."""
    _set_active(ids, False, parallel, platform, as_json)


def redeploy(
    ids: IdsArgument,
    parallel: ParallelOption = 2,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    update_source: Annotated[
        bool, typer.Option("--update-source", help="Rebuild a destroyed, expired submission at the latest commits.")
    ] = False,
) -> None:
    """Restore the endpoint from the stack's record, with no file and no rebuild. It also undoes an expiry."""
    _set_active(ids, True, parallel, platform, as_json, update_source)


def _set_active(
    ids: list[str], active: bool, parallel: int, platform: Path | None, as_json: bool, update_source: bool = False
) -> None:
    from cli.batch import report_results, run_all
    from fleet.core import Fleet
    from fleet.update import revive, set_active

    fleet = Fleet(platform)
    files = {resolve_name(argument, fleet): file_or_none(argument) for argument in ids}

    def change(name: str, listener: "Listener") -> dict[str, Any]:
        if active:
            return revive(fleet, name, files[name], listener, update_source=update_source).outputs
        return set_active(fleet, name, False, listener).outputs

    results = run_all({name: partial(change, name) for name in files}, parallel=parallel)
    report_results(results, _print_state, as_json, as_list=len(ids) > 1)


def _print_state(outputs: dict[str, Any]) -> None:
    name, state = outputs["submission_id"], "has expired" if outputs.get("expired") else "is inactive"
    if outputs["url"]:
        echo(f"{name} is serving at {outputs['url']}")
    else:
        echo(f"{name} {state}: `slipway redeploy {name}` starts it.")


def _channel_job(fleet: "Fleet", file: Path, undo_rollback: bool) -> "Job":
    from fleet.channels import update_channel

    return lambda listener: update_channel(fleet, file, listener, undo_rollback=undo_rollback).outputs


def _stays_expired(fleet: "Fleet", file: SubmissionFile) -> bool:
    from stack_state.expiry import stays_destroyed

    with suppress(SlipwayError):  # the update will raise the same error, and report it
        if stays_destroyed(fleet.stack_journal(file.submission_id), file.spec, fleet.platform):
            state = fleet.backend.state(file.submission_id)
            return not (state and state.has_record)
    return False


def _print_summary(fleet: "Fleet", deployed: dict[str, "Deployed"], outputs: dict[str, Any]) -> None:
    from checks.stress.table import format_stress_table

    if outputs.get("expired"):
        _print_state(outputs)
        return
    name = outputs["submission_id"]
    if outputs["url"]:
        echo("\n" + "\n".join(format_stress_table(outputs["stress"])))
        echo(f"\n{_sample_exchange(deployed[name])}\n")
    _print_state(outputs)
    option = f" --platform {fleet.platform_file}" if fleet.platform_file else ""
    if outputs["url"]:
        echo(f"Talk to it:   slipway chat {name}{option}")
    echo(f"Tear it down: slipway destroy {name}{option}")


def _sample_exchange(deployed: "Deployed") -> str:
    from checks.client import predict

    try:
        with deployed.endpoint() as endpoint:
            reply = predict(endpoint, _SAMPLE_REQUEST)["model_output"]
    except SlipwayError as error:
        return f"A sample request failed: {error}"
    return f"User: {_SAMPLE_REQUEST['chat_history'][0]['message']}\nAssistant: {reply.strip()}"  # type: ignore[index]
