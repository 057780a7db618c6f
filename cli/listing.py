"""The commands that look: ls, status and logs."""

import time
from datetime import UTC, datetime
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.options import IdArgument, JsonOption, PlatformOption, say, say_json, tell

if TYPE_CHECKING:
    from storage.journal import Status

StateName = StrEnum("StateName", ["pending", "deployed", "failed", "inactive", "torndown"])


def ls(
    pattern: Annotated[str, typer.Argument(help="Part of an id or a repo; * is a wildcard.")] = "",
    states: Annotated[list[StateName] | None, typer.Option("--status", help="Only this status; repeatable.")] = None,
    developer: Annotated[str | None, typer.Option(help="Only this developer_uid.")] = None,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """List submissions, the latest change first."""
    from cli.fleet import Fleet
    from cli.statuses import all_statuses

    chosen = [
        status
        for status in all_statuses(Fleet(platform))
        if (not states or status.state in states)
        and developer in (None, status.developer_uid)
        and any(fnmatchcase(text.lower(), f"*{pattern.lower()}*") for text in (status.submission_id, status.model_repo))
    ]
    if as_json:
        say_json([_document(status) for status in chosen])
    elif not chosen:
        tell("No submissions match." if pattern or states or developer else "No submissions yet.")
    else:
        rows = [("ID", "STATUS", "CHANGED", "MODEL", ""), *map(_row, chosen)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            say("  ".join(map(str.ljust, row, widths)).rstrip())


def status(identifier: IdArgument, platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Show one submission: its status, why it failed, and what is serving."""
    from checks.stress_table import table
    from cli.fleet import Fleet
    from cli.statuses import status_of

    fleet = Fleet(platform)
    state = fleet.state(identifier)
    found = status_of(fleet, identifier, len(state.resources) if state else 0)
    if found is None:
        raise fleet.unknown(identifier)
    outputs = state.outputs if state else {}
    document = _document(found) | outputs
    if as_json:
        say_json(document)
        return
    for name, value in document.items():
        if value and name not in ("stress", "timings", "reason"):
            say(f"{name + ':':15}{value}")
    if timings := outputs.get("timings"):
        say(f"{'timings:':15}" + ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in timings.items()))
    if outputs.get("stress"):
        say("\n" + "\n".join(table(outputs["stress"])))
    if found.reason:
        say(f"\n{'Its last update failed' if found.state in ('deployed', 'inactive') else 'Reason'}: {found.reason}")


def logs(
    identifier: IdArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until Ctrl-C.")] = False,
    platform: PlatformOption = None,
) -> None:
    """Show the build's and the predictor's logs; after a teardown, the journal's copy."""
    from cli.fleet import Fleet
    from targets.stack import live_logs

    fleet = Fleet(platform)
    state = fleet.state(identifier)
    if state and state.site:
        for line in live_logs(state.site, follow):
            say(line)
        return
    events = fleet.journal.events(identifier)
    if not events:
        raise fleet.unknown(identifier)
    for event in events:
        if event.kind == "log" or (event.kind == "stage" and not event.ok):
            for line in event.text.splitlines():
                say(f"[{event.name}] {line}")


def _document(status: "Status") -> dict[str, Any]:
    return {
        "submission_id": status.submission_id,
        "status": status.state,
        "reason": status.reason or None,
        "model_repo": status.model_repo or None,
        "developer_uid": status.developer_uid or None,
        "url": status.url or None,
        "created": _timestamp(status.created),
        "updated": _timestamp(status.updated),
    }


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _row(status: "Status") -> tuple[str, ...]:
    reason = status.reason.partition("\n")[0]
    reason = f"last update failed: {reason}" if reason and status.state in ("deployed", "inactive") else reason
    age = max(0, time.time() - status.updated)
    size, unit = next((s, u) for s, u in ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s")) if age >= s or s == 1)
    shortened = reason if len(reason) <= 70 else reason[:69] + "…"
    return status.submission_id, status.state, f"{int(age // size)} {unit} ago", status.model_repo, shortened
