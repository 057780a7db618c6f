"""The commands that remove: destroy and gc."""

import re
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli.deploy import Parallel
from cli.options import JsonOption, PlatformOption, say, say_json, tell
from submission.errors import RefusedError

if TYPE_CHECKING:
    from cli.fleet import Fleet

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def destroy(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID...]", help="Ids, or submission files.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Select the failed submissions.")] = False,
    older_than: Annotated[str | None, typer.Option(metavar="AGE", help="Select those unchanged for 12h, 30d…")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask about a selection.")] = False,
    if_exists: Annotated[bool, typer.Option("--if-exists", help="An unknown id is no error.")] = False,
    parallel: Parallel = 4,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Tear submissions down. Only their journal remains."""
    from cli.batch import conclude, run_all
    from cli.fleet import Fleet, valid_id
    from cli.operations import Operations

    fleet, by_filter = Fleet(platform), failed or older_than is not None
    names = [valid_id(_id_of(argument)) for argument in ids or []]
    if by_filter:
        names = [name for name in _select(fleet, failed, older_than) if not names or name in names]
        _confirm(names, yes)
    elif not names:
        raise RefusedError("Name the submissions to destroy, or select them with --failed or --older-than.")
    results = run_all({name: partial(Operations(fleet).destroy, name, if_exists) for name in names}, parallel)
    conclude(results, _say_gone, as_json, by_filter or len(names) > 1)


def gc(
    remove: Annotated[bool, typer.Option("--remove", help="Remove what is listed.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """List what Slipway made for this backend and no stack owns."""
    from cli.fleet import Fleet
    from cli.orphans import collect

    orphans = collect(Fleet(platform), remove)
    if as_json:
        say_json([{"submission_id": name, "items": items, "removed": remove} for name, items in orphans.items()])
        return
    for name, items in orphans.items():
        say("\n  ".join([f"{name}:", *items]))
    if orphans:
        say("Removed." if remove else "`slipway gc --remove` removes these.")
    else:
        say("Nothing is left over.")


def _say_gone(result: dict[str, str]) -> None:
    say(f"{result['submission_id']} {'is torn down' if result['status'] == 'torndown' else 'never existed'}.")


def _id_of(argument: str) -> str:

    from submission.reading import read_submission

    return read_submission(Path(argument)).submission_id if "." in argument and Path(argument).is_file() else argument


def _select(fleet: "Fleet", failed: bool, older_than: str | None) -> list[str]:
    from cli.statuses import all_statuses

    latest = time.time() - (0 if older_than is None else _seconds(older_than))
    states = ("failed",) if failed else ("failed", "deployed", "inactive")
    return [
        s.submission_id for s in all_statuses(fleet) if s.state in states and (not older_than or s.updated < latest)
    ]


def _seconds(age: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", age)
    if not match:
        raise RefusedError(f"--older-than is {age!r}: give a number and a unit (s, m, h, d or w), such as 30d.")
    return float(match[1]) * _UNITS[match[2]]


def _confirm(names: list[str], yes: bool) -> None:
    tell("\n  ".join(["Selected:", *names]) if names else "No submissions match.")
    if yes or not names:
        return
    if not sys.stdin.isatty():
        raise RefusedError("Nothing was destroyed, since there is no terminal to ask on. Add --yes.")
    tell(f"Destroy {'this one' if len(names) == 1 else f'these {len(names)}'}? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise RefusedError("Nothing was destroyed.")
