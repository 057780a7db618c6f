"""The commands that look: ls, status and logs."""

import time
from datetime import UTC, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.arguments import name_of
from cli.options import IdArgument, JsonOption, PlatformOption, say, say_json, tell, tell_message

if TYPE_CHECKING:
    from fleet.core import Fleet
    from fleet.listing import Entry
    from stack_state.status import Status

StateName = StrEnum("StateName", ["pending", "deployed", "stopped", "failed", "inactive", "torndown"])

_SHOWN_APART = ("stress", "timings", "reason", "retryable", "expired", "problem", "p90", "bits_per_byte")


def ls(
    pattern: Annotated[str, typer.Argument(help="Part of an id or a repo; * is a wildcard.")] = "",
    states: Annotated[list[StateName] | None, typer.Option("--status", help="Only this status; repeatable.")] = None,
    developer: Annotated[str | None, typer.Option(help="Only this developer_uid.")] = None,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    check: Annotated[bool, typer.Option("--check", help="Also ask each deployed url whether it answers.")] = False,
) -> None:
    """List submissions and channels, the latest change first."""
    from concurrent.futures import ThreadPoolExecutor

    from fleet.core import Fleet
    from fleet.listing import channels_by_name
    from submission.names import matches_pattern

    def is_chosen(status: "Status") -> bool:
        texts = (status.submission_id, status.model_repo)
        matches = any(matches_pattern(text, f"*{pattern}*") for text in texts)
        is_theirs = developer is None or developer.casefold() == status.developer_uid.casefold()
        return matches and (not states or status.state in states) and is_theirs

    pattern, entries = name_of(pattern), Fleet(platform).entries(tell_message)
    chosen = [entry for entry in entries if is_chosen(entry.status)]
    with ThreadPoolExecutor(16) as pool:
        documents = list(pool.map(_checked, chosen) if check else map(_document, chosen))
    channels = channels_by_name(entries)
    for document in documents:
        if names := sorted(name for name, stack in channels.items() if document["submission_id"] in stack.traffic):
            document["channels"] = names
    if as_json:
        say_json(documents)
    elif not chosen:
        tell("No submissions match." if pattern or states or developer else "No submissions yet.")
    else:
        rows = [("ID", "STATUS", "ANSWERS", "CHANGED", "P90", "BITS/BYTE", "MODEL", ""), *map(_row, chosen, documents)]
        rows = rows if check else [row[:2] + row[3:] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def status(identifier: IdArgument, platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Show a submission or a channel: its status, why it failed, what is serving, and whether it answers."""
    from checks.stress.table import format_stress_table
    from fleet.core import Fleet
    from stack_state.status import DEPLOYED_STATES

    fleet = Fleet(platform)
    entry = fleet.require_entry(name_of(identifier, fleet))
    found, outputs = entry.status, entry.outputs
    document: dict[str, Any] = _checked(entry) | _base(fleet, entry) | outputs | {"url": found.url or None}
    if replicas := entry.replicas():
        document["replicas"] = dict(zip(("ready", "wanted"), replicas, strict=True))
    if as_json:
        say_json(document)
        return
    for name, value in document.items():
        if name == "answers" and value is not None:
            say(f"{'answers:':15}" + ("yes" if value else f"no: {document['problem']}"))
        elif name == "traffic":
            say(f"{'traffic:':15}{_shares(value)}")
        elif name == "replicas" and "traffic" in document:
            say(
                f"{'replicas:':15}"
                + (f"{value['min']} to {value.get('max') or value['min']} each" if value else "the platform's")
            )
        elif name == "replicas":
            say(f"{'replicas:':15}{value['ready']} of {value['wanted']} ready")
        elif name == "submission_id" and "traffic" in document:
            continue
        elif value and name not in _SHOWN_APART:
            say(f"{name + ':':15}{value}")
    if timings := outputs.get("timings"):
        say(f"{'timings:':15}" + ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in timings.items()))
    if outputs.get("stress"):
        say("\n" + "\n".join(format_stress_table(outputs["stress"])))
    if found.reason:
        say(f"\n{'Its last update failed' if found.state in DEPLOYED_STATES else 'Reason'}: {found.reason}")
    if remark := _remark(entry):
        say(f"\n{remark}")


def logs(
    identifier: IdArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until Ctrl-C.")] = False,
    platform: PlatformOption = None,
) -> None:
    """Show the build's and the predictor's logs; after a teardown, the journal's copy."""
    from fleet.core import Fleet
    from targets.hosts import host_for

    fleet = Fleet(platform)
    entry = fleet.require_entry(name_of(identifier, fleet))
    if entry.stack:
        site = entry.stack.site
        for line in host_for(site).endpoints.logs(site, follow):
            say(line)
        return
    for event in fleet.events(entry):
        if event.kind == "log" or (event.kind == "stage" and not event.ok):
            for line in event.text.splitlines():
                say(f"[{event.name}] {line}")


def _base(fleet: "Fleet", entry: "Entry") -> dict[str, Any]:
    """Finds a LoRA's base in the journal, for a submission that has no outputs to name it."""
    from stack_state.stacks import ChannelStack, SubmissionStack

    checked = entry.stack if isinstance(entry.stack, SubmissionStack) else None
    if isinstance(entry.stack, ChannelStack) or (checked and (not checked.base_commit or "base_repo" in entry.outputs)):
        return {}
    known = {"base_commit": checked.base_commit} if checked else {}
    for event in reversed(fleet.events(entry)):
        facts = event.data.get("model", {}).get("facts", {}) if event.kind == "plan" else None
        if facts is not None and (not checked or facts.get("base_commit") == checked.base_commit):
            return {key: facts[key] for key in ("base_repo", "base_commit") if key in facts}
    return known


def _remark(entry: "Entry") -> str:
    from stack_state.stacks import ChannelStack

    name = entry.status.submission_id
    if entry.status.state == "stopped":
        command = f"up {name}" if isinstance(entry.stack, ChannelStack) else f"redeploy {name}"
        return f"Its processes are not running, as after a reboot. `slipway {command}` starts them."
    return f"It has expired. `slipway redeploy {name}` brings it back." if entry.status.expired else ""


def _checked(entry: "Entry") -> dict[str, Any]:
    problem = entry.probe() if entry.status.url else None
    return _document(entry) | {"answers": problem is None if entry.status.url else None, "problem": problem}


def _document(entry: "Entry") -> dict[str, Any]:
    from stack_state.stacks import ChannelStack, SubmissionStack
    from submission.errors import error_with_code

    status, stack = entry.status, entry.stack
    stress = stack.stress if isinstance(stack, SubmissionStack) else {}
    return {
        "submission_id": status.submission_id,
        "status": status.state,
        "reason": status.reason or None,
        "model_repo": status.model_repo or None,
        "developer_uid": status.developer_uid or None,
        "url": status.url or None,
        "created": _timestamp(status.created),
        "updated": _timestamp(status.updated),
        "p90": stress.get("percentiles", {}).get("p90"),
        "bits_per_byte": stress.get("bits_per_byte"),
        **({"traffic": stack.traffic} if isinstance(stack, ChannelStack) else {}),
        **({"expired": True} if status.expired else {}),
        **({"code": status.code, "retryable": error_with_code(status.code, "").retryable} if status.code else {}),
        **({"stack": entry.foreign_stack} if entry.foreign_stack else {}),
    }


def _shares(traffic: dict[str, int]) -> str:
    from submission.channel import format_shares

    return format_shares(traffic)


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _row(entry: "Entry", document: dict[str, Any]) -> tuple[str, ...]:
    from stack_state.status import DEPLOYED_STATES

    status, answers = entry.status, {True: "yes", False: "no", None: ""}[document.get("answers")]
    reason = status.reason.partition("\n")[0]
    reason = f"last update failed: {reason}" if reason and status.state in DEPLOYED_STATES else reason
    reason = reason or ("expired" if status.expired else "")
    age = max(0, time.time() - status.updated)
    size, unit = next((s, u) for s, u in ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s")) if age >= s or s == 1)
    shortened = reason if len(reason) <= 70 else reason[:69] + "…"
    p90, bits = document["p90"], document["bits_per_byte"]
    figures = ("-" if p90 is None else f"{p90:.2f} s", "-" if bits is None else f"{bits:.3f}")
    return (
        status.submission_id,
        status.state,
        answers,
        f"{int(age // size)} {unit} ago",
        *figures,
        f"channel: {_shares(document['traffic'])}" if "traffic" in document else status.model_repo,
        shortened,
    )
