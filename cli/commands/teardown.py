"""`slipway destroy`, `prune` and `gc`, which remove stacks and the resources that no stack owns."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from cli.arguments import parse_duration_option, resolve_name
from cli.commands.baseline import resolve_since
from cli.options import BaselineOption, JsonOption, ParallelOption, PathsArgument, PlatformOption, SinceOption
from cli.output.console import echo, echo_json, log, log_message
from submission.errors import RefusedError

if TYPE_CHECKING:
    from cli.batch import Job
    from fleet.teardown import Teardown


def destroy(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID...]", help="Ids, channels, or their files.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Select the failed submissions.")] = False,
    older_than: Annotated[str | None, typer.Option(metavar="AGE", help="Select by time unchanged: 12h, 30d…")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    if_exists: Annotated[bool, typer.Option("--if-exists", help="Ignore an id that does not exist.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Also destroy what is kept for a rollback.")] = False,
    parallel: ParallelOption = 4,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Tear down submissions or channels. Only their journal remains."""
    from cli.batch import report_results, run_all
    from fleet import teardown
    from fleet.core import Fleet, require_valid_id

    fleet, selector = Fleet(platform), None
    names = [require_valid_id(resolve_name(argument, fleet)) for argument in ids or []]
    if failed or older_than is not None:
        age = None if older_than is None else parse_duration_option("--older-than", older_than)
        selector = teardown.Selector(failed, age)
        names = [name for name in selector.select(fleet, log_message) if not names or name in names]
        _confirm(names, yes)
    elif not names:
        raise RefusedError("Name the submissions to destroy, or select them with --failed or --older-than.")
    objection = selector.objection if selector else None
    jobs = {
        name: _job(teardown.destroy, fleet, name, if_exists=if_exists, objection=objection, force=force)
        for name in names
    }
    channels = [name for name in jobs if len(jobs) > 1 and not selector and fleet.is_channel(name)]
    results = run_all({name: jobs.pop(name) for name in channels}, jobs, parallel=parallel)  # channels go first
    report_results(results, _print_outcome, as_json, selector is not None or len(names) > 1)


def prune(
    files: PathsArgument,
    since: SinceOption = None,
    parallel: ParallelOption = 4,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    baseline: BaselineOption = None,
) -> None:
    """Tear down the stacks whose files were deleted in git. A replaced stack stays until its successor serves."""
    from cli.batch import report_results, run_all
    from fleet import deferred_prunes, prune
    from fleet.changes.selection import select_files
    from fleet.core import Fleet

    fleet, selection = Fleet(platform), select_files(files, resolve_since(since, baseline, platform), platform)
    if missing_file_errors := [file.error for file in selection.files if not os.path.lexists(file.path)]:
        raise RefusedError(missing_file_errors[0])
    jobs = {each.content.submission_id: _job(prune.prune, fleet, each) for each in selection.removed}
    for name in deferred_prunes.pending(fleet, files[0]):
        jobs.setdefault(name, _job(deferred_prunes.finish, fleet, name, files[0]))
    channels = {each.spec.channel: _job(prune.prune_channel, fleet, each) for each in selection.removed_channels}
    if not jobs and not channels:
        log("No submission was removed.")
    report_results(run_all(channels, jobs, parallel=parallel), _print_outcome, as_json, as_list=True)


def gc(
    remove: Annotated[bool, typer.Option("--remove", help="Remove the resources that are certainly unused.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID...]", help="Select only these, even if they may be in use.")
    ] = None,
) -> None:
    """List the orphaned resources that Slipway created for this backend and no stack owns."""
    from fleet.core import Fleet, require_valid_id
    from fleet.gc import collect

    orphans = collect(Fleet(platform), remove, [require_valid_id(name.lower()) for name in ids or []])
    if as_json:
        echo_json([vars(orphan) | {"doubt": orphan.doubt or None} for orphan in orphans])
        return
    for orphan in orphans:
        name = orphan.submission_id
        advice = "Removed." if orphan.removed else "`slipway gc --remove` removes these."
        if orphan.doubt:
            advice = f"Kept: {orphan.doubt}. If no other backend has it, `slipway gc --remove {name}` removes these."
        echo("\n  ".join([f"{name or 'Left by a killed command'}:", *orphan.items, advice]))
    if not orphans:
        echo("Nothing is left over.")


def _job(tear_down: Callable[..., "Teardown"], *args: object, **kwargs: object) -> "Job":
    return lambda listener: {
        k: v for k, v in vars(tear_down(*args, listener, **kwargs)).items() if v and k != "is_spared"
    }


def _print_outcome(result: dict[str, str]) -> None:
    outcomes = {"torndown": "is torn down", "absent": "never existed", "kept": f"is kept: {result.get('reason')}"}
    echo(f"{result['submission_id']} {outcomes[result['status']]}.")


def _confirm(names: list[str], yes: bool) -> None:
    log("\n  ".join(["Selected:", *names]) if names else "No submissions match.")
    if yes or not names:
        return
    if not sys.stdin.isatty():
        raise RefusedError("Nothing was destroyed, since there is no terminal to ask on. Add --yes.")
    log(f"Destroy {'this one' if len(names) == 1 else f'these {len(names)}'}? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise RefusedError("Nothing was destroyed.")
