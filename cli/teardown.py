"""The commands that remove: destroy, prune and gc."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from cli.arguments import name_of, seconds_in
from cli.baseline import BaselineName, Since, starting_point
from cli.deploy import Parallel
from cli.options import JsonOption, PlatformOption, say, say_json, tell, tell_message
from cli.preview.command import Paths
from submission.errors import RefusedError

if TYPE_CHECKING:
    from cli.batch import Job
    from fleet.automation.workspace import Listener
    from fleet.teardown import Teardown


def destroy(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID...]", help="Ids, channels, or their files.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Select the failed submissions.")] = False,
    older_than: Annotated[str | None, typer.Option(metavar="AGE", help="Select those unchanged for 12h, 30d…")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask about a selection.")] = False,
    if_exists: Annotated[bool, typer.Option("--if-exists", help="An unknown id is no error.")] = False,
    parallel: Parallel = 4,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Tear submissions down. Only their journal remains."""
    from cli.batch import conclude, run_in_turns
    from fleet import teardown
    from fleet.core import Fleet, require_valid_id

    fleet, selector = Fleet(platform), None
    names = [require_valid_id(name_of(argument, fleet)) for argument in ids or []]
    if failed or older_than is not None:
        selector = teardown.Selector(failed, None if older_than is None else seconds_in("--older-than", older_than))
        names = [name for name in selector.select(fleet, tell_message) if not names or name in names]
        _confirm(names, yes)
    elif not names:
        raise RefusedError("Name the submissions to destroy, or select them with --failed or --older-than.")
    objection = selector.objection if selector else None
    jobs = {
        name: _job(partial(teardown.destroy, fleet, name, if_exists=if_exists, objection=objection)) for name in names
    }
    channels = [name for name in jobs if len(jobs) > 1 and not selector and fleet.is_channel(name)]
    results = run_in_turns([{name: jobs.pop(name) for name in channels}, jobs], parallel)
    conclude(results, _say_outcome, as_json, selector is not None or len(names) > 1)


def prune(
    files: Paths,
    since: Since = None,
    parallel: Parallel = 4,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    baseline: BaselineName = None,
) -> None:
    """Tear down the stacks whose files git knows were deleted. A replaced one stays until its successor serves."""
    from cli.batch import conclude, run_in_turns
    from fleet import prune
    from fleet.changes.selection import select_files
    from fleet.core import Fleet

    fleet, selection = Fleet(platform), select_files(files, starting_point(since, baseline, platform), platform)
    if misspelt := [file.error for file in selection.files if not os.path.lexists(file.path)]:
        raise RefusedError(misspelt[0])
    jobs = {each.content.submission_id: _job(partial(prune.prune, fleet, each)) for each in selection.removed}
    channels = {
        each.spec.channel: _job(partial(prune.prune_channel, fleet, each)) for each in selection.removed_channels
    }
    if not jobs and not channels:
        tell("No submission was removed.")
    conclude(run_in_turns([channels, jobs], parallel), _say_outcome, as_json, as_list=True)


def gc(
    remove: Annotated[bool, typer.Option("--remove", help="Remove what cannot be in use.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID...]", help="Only these, and even if they may be in use.")
    ] = None,
) -> None:
    """List what Slipway made for this backend and none of its stacks owns."""
    from fleet.core import Fleet, require_valid_id
    from fleet.gc import collect

    orphans = collect(Fleet(platform), remove, [require_valid_id(name.lower()) for name in ids or []])
    if as_json:
        say_json([vars(orphan) | {"doubt": orphan.doubt or None} for orphan in orphans])
        return
    for orphan in orphans:
        name = orphan.submission_id
        advice = "Removed." if orphan.removed else "`slipway gc --remove` removes these."
        if orphan.doubt:
            advice = f"Kept: {orphan.doubt}. If no other backend has it, `slipway gc --remove {name}` removes these."
        say("\n  ".join([f"{name or 'Left by a killed command'}:", *orphan.items, advice]))
    if not orphans:
        say("Nothing is left over.")


def _job(tear_down: Callable[["Listener"], "Teardown"]) -> "Job":
    return lambda listener: {key: value for key, value in vars(tear_down(listener)).items() if value}


def _say_outcome(result: dict[str, str]) -> None:
    outcomes = {"torndown": "is torn down", "absent": "never existed", "kept": f"is kept: {result.get('reason')}"}
    say(f"{result['submission_id']} {outcomes[result['status']]}.")


def _confirm(names: list[str], yes: bool) -> None:
    tell("\n  ".join(["Selected:", *names]) if names else "No submissions match.")
    if yes or not names:
        return
    if not sys.stdin.isatty():
        raise RefusedError("Nothing was destroyed, since there is no terminal to ask on. Add --yes.")
    tell(f"Destroy {'this one' if len(names) == 1 else f'these {len(names)}'}? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise RefusedError("Nothing was destroyed.")
