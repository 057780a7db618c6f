"""`slipway baseline`: the last commit that a CI workflow deployed, from which other commands count changes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli.options import JsonOption, PlatformOption
from cli.output.console import echo, echo_json, log
from submission.errors import RefusedError

if TYPE_CHECKING:
    from fleet.changes.git_history import Baseline


def baseline(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A name for the workflow, such as its repository's.")],
    begin: Annotated[bool, typer.Option("--begin", help="Record that a run is about to deploy HEAD.")] = False,
    finish: Annotated[bool, typer.Option("--finish", help="Record that HEAD is deployed and pruned.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the last commit that a workflow fully deployed, then the commits that it has attempted since."""
    from fleet.changes import baseline as baselines
    from fleet.core import Fleet

    if begin and finish:
        raise RefusedError("--begin comes before a deployment and --finish after it. Choose one.")
    fleet = Fleet(platform)
    if begin or finish:
        (baselines.begin if begin else baselines.finish)(fleet, name, Path.cwd())
    stored = baselines.read(fleet, name)
    if as_json:
        echo_json({"name": name, "commit": stored.commit, "attempted": stored.attempted})
        return
    for commit in stored.commits:
        echo(commit)


def resolve_since(since: str | None, name: str | None, platform: Path | None) -> "str | Baseline | None":
    """Returns the commit of `--since` or the baseline of `--baseline`, from which changes are counted."""
    if name is None:
        return since
    if since:
        raise RefusedError("--since and --baseline both name the commit to start from. Choose one.")
    from fleet.changes import baseline as baselines
    from fleet.changes.git_history import has_commit
    from fleet.core import Fleet

    stored = baselines.read(Fleet(platform), name)
    if stored.commit is None:
        log(f"note: No run of {name} has finished yet, so every file and the whole history count.")
    for commit in stored.commits:
        if not has_commit(Path.cwd(), commit):
            log(
                f"warning: git does not have {commit}, which an earlier run deployed, so every file "
                "counts. A stack whose file only that commit had is not pruned: see `slipway ls`."
            )
    return stored
