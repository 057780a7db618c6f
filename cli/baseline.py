"""`slipway baseline`, and the options by which other commands count changes from a commit or a baseline."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli.options import JsonOption, PlatformOption, say, say_json, tell
from submission.errors import RefusedError

if TYPE_CHECKING:
    from fleet.changes.git_history import Baseline

Since = Annotated[
    str | None,
    typer.Option(metavar="COMMIT", help="Take only what has been added, edited or deleted in git since this commit."),
]
BaselineName = Annotated[
    str | None, typer.Option("--baseline", metavar="NAME", help="As --since, from the commit of `slipway baseline`.")
]


def baseline(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Any name for the workflow, such as its repository's.")],
    begin: Annotated[bool, typer.Option("--begin", help="Record that a run is about to deploy HEAD.")] = False,
    finish: Annotated[bool, typer.Option("--finish", help="Record that HEAD is deployed and pruned.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the last commit that a workflow fully deployed, and then those that it has attempted since."""
    from fleet.changes import baseline as baselines
    from fleet.core import Fleet

    if begin and finish:
        raise RefusedError("--begin comes before a deployment and --finish after it. Choose one.")
    fleet = Fleet(platform)
    if begin or finish:
        (baselines.begin if begin else baselines.finish)(fleet, name, Path.cwd())
    found = baselines.read(fleet, name)
    if as_json:
        say_json({"name": name, "commit": found.commit, "attempted": found.attempted})
        return
    for commit in found.commits:
        say(commit)


def starting_point(since: str | None, name: str | None, platform: Path | None) -> "str | Baseline | None":
    """What `--since` or `--baseline` says that changes are counted from."""
    if name is None:
        return since
    if since:
        raise RefusedError("--since and --baseline both name the commit to start from. Choose one.")
    from fleet.changes import baseline as baselines
    from fleet.changes.git_history import has_commit
    from fleet.core import Fleet

    found = baselines.read(Fleet(platform), name)
    if found.commit is None:
        tell(f"note: No run of {name} has finished yet, so every file and the whole history count.")
    for commit in found.commits:
        if not has_commit(Path.cwd(), commit):
            tell(
                f"warning: git does not have {commit}, which an earlier run deployed, so every file "
                "counts. A stack whose file only that commit had is not pruned: see `slipway ls`."
            )
    return found
