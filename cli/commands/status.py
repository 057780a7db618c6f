"""`slipway ls`, `status` and `logs`, which show the state of submissions and channels."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.arguments import resolve_name
from cli.options import IdArgument, JsonOption, PlatformOption
from cli.output.channel_status import MEMBER_COLUMNS, channel_notes, member_rows
from cli.output.console import echo, echo_json, log, log_message
from cli.output.tables import format_table
from stack_state.stacks import ChannelStack, SubmissionStack
from stack_state.status import DEPLOYED_STATES, Status
from submission.channel import format_shares
from submission.errors import error_with_code
from submission.names import matches_pattern

if TYPE_CHECKING:
    from fleet.core import Fleet
    from fleet.listing import Entry

StateName = StrEnum("StateName", ["pending", "deployed", "stopped", "failed", "inactive", "torndown"])

_COLUMNS = ("ID", "STATUS", "ANSWERS", "CHANGED", "P90", "BITS/BYTE", "MODEL", "")
# The keys of the JSON document that `status` does not print as `name: value` lines.
_UNLISTED_KEYS = (
    "stress",
    "timings",
    "engine_start",
    "reason",
    "retryable",
    "expired",
    "problem",
    "p90",
    "bits_per_byte",
)
_STARTS = {
    "cached": "with what vLLM compiled for an earlier model",
    "spare": "loaded anew in a spare",
    "swapped": "swapped into a spare",
}


def ls(
    pattern: Annotated[str, typer.Argument(help="Part of an id or a repo; * is a wildcard.")] = "",
    states: Annotated[list[StateName] | None, typer.Option("--status", help="Filter by status; repeatable.")] = None,
    developer: Annotated[str | None, typer.Option(help="Filter by developer_uid.")] = None,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    check: Annotated[bool, typer.Option("--check", help="Also check that each deployed URL answers.")] = False,
) -> None:
    """List submissions and channels, the latest change first."""
    from fleet.core import Fleet
    from fleet.listing import channels_by_name

    def matches_filters(status: Status) -> bool:
        texts = (status.submission_id, status.model_repo)
        matches = any(matches_pattern(text, f"*{pattern}*") for text in texts)
        by_developer = developer is None or developer.casefold() == status.developer_uid.casefold()
        return matches and (not states or status.state in states) and by_developer

    pattern, entries = resolve_name(pattern), Fleet(platform).entries(log_message)
    selected = [entry for entry in entries if matches_filters(entry.status)]
    with ThreadPoolExecutor(16) as pool:
        documents = list(pool.map(_probed_document, selected) if check else map(_document, selected))
    channels = channels_by_name(entries)
    for document in documents:
        if names := sorted(name for name, stack in channels.items() if document["submission_id"] in stack.traffic):
            document["channels"] = names
    if as_json:
        echo_json(documents)
    elif not selected:
        log("No submissions match." if pattern or states or developer else "No submissions yet.")
    else:
        rows: list[tuple[str, ...]] = [_COLUMNS, *map(_table_row, selected, documents)]
        echo(format_table(rows if check else [row[:2] + row[3:] for row in rows]))


def status(identifier: IdArgument, platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Show a submission or a channel: its status, why it failed, what is serving, and whether it answers."""
    from checks.stress.table import format_stress_table
    from fleet.channel_status import describe_channel
    from fleet.core import Fleet

    fleet = Fleet(platform)
    entry = fleet.require_entry(resolve_name(identifier, fleet))
    outputs, reason = entry.outputs, entry.status.reason
    document = _probed_document(entry) | _lora_base(fleet, entry) | outputs | {"url": entry.status.url or None}
    if replicas := entry.replicas():
        document["replicas"] = dict(zip(("ready", "wanted"), replicas, strict=True))
    if start := _engine_start(fleet, entry):
        document["engine_start"] = start
    live = describe_channel(entry.stack.site) if isinstance(entry.stack, ChannelStack) else {}
    document |= live
    if as_json:
        echo_json(document)
        return
    for name, value in (document | _formatted_fields(document)).items():
        if value and name not in _UNLISTED_KEYS and (name == "traffic" or name not in live):
            echo(f"{name + ':':15}{value}")
    if timings := outputs.get("timings"):
        echo(f"{'timings:':15}" + ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in timings.items()))
    if start:
        phases = ", ".join(f"{phase['name']} {phase['seconds']:.1f} s" for phase in start["phases"])
        echo(f"{'engine start:':15}{_STARTS.get(start['kind'], start['kind'])}, in {start['seconds']:.1f} s ({phases})")
    if outputs.get("stress"):
        echo("\n" + "\n".join(format_stress_table(outputs["stress"])))
    if live.get("members"):
        echo("\n" + format_table([tuple(map(str.upper, MEMBER_COLUMNS)), *member_rows(live["members"])]))
    if notes := channel_notes(entry.status.submission_id, live):
        echo("\n" + "\n".join(notes))
    if reason:
        echo(f"\n{'Its last update failed' if entry.status.state in DEPLOYED_STATES else 'Reason'}: {reason}")
    if hint := _recovery_hint(entry):
        echo(f"\n{hint}")


def logs(
    identifier: IdArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until Ctrl-C.")] = False,
    platform: PlatformOption = None,
) -> None:
    """Show the logs of a submission's build and servers, or a router's; after a teardown, the journal's copy."""
    from fleet.core import Fleet
    from targets.hosts import host_for

    fleet = Fleet(platform)
    entry = fleet.require_entry(resolve_name(identifier, fleet))
    if entry.stack:
        site = entry.stack.site
        for line in host_for(site).endpoints.logs(site, follow):
            echo(line)
        return
    for event in fleet.events(entry):
        if event.kind == "log" or (event.kind == "stage" and not event.ok):
            for line in event.text.splitlines():
                echo(f"[{event.name}] {line}")


def _formatted_fields(document: dict[str, Any]) -> dict[str, str]:
    """Returns the text for the fields that `status` does not print as they are. An empty text hides its field."""
    replicas = document.get("replicas")
    # A channel whose teardown has begun is no longer a `ChannelStack`, but can still have a channel's outputs.
    if "traffic" in document:
        fields = {"submission_id": "", "traffic": format_shares(document["traffic"])}
        if replicas:
            fields["replicas"] = f"{replicas['min']} to {replicas.get('max') or replicas['min']} each"
        elif "replicas" in document:
            fields["replicas"] = "the platform's"
    else:
        fields = {"replicas": f"{replicas['ready']} of {replicas['wanted']} ready" if replicas else ""}
    if document["answers"] is not None:
        fields["answers"] = "yes" if document["answers"] else f"no: {document['problem']}"
    return fields


def _lora_base(fleet: "Fleet", entry: "Entry") -> dict[str, Any]:
    """Returns a LoRA's `base_repo` and `base_commit` from the journal, if the stack's outputs lack them."""
    stack = entry.stack if isinstance(entry.stack, SubmissionStack) else None
    if isinstance(entry.stack, ChannelStack) or (stack and (not stack.base_commit or "base_repo" in entry.outputs)):
        return {}
    for event in reversed(fleet.events(entry)):
        facts = event.data.get("model", {}).get("facts", {}) if event.kind == "plan" else None
        if facts is not None and (not stack or facts.get("base_commit") == stack.base_commit):
            return {key: facts[key] for key in ("base_repo", "base_commit") if key in facts}
    return {"base_commit": stack.base_commit} if stack else {}


def _engine_start(fleet: "Fleet", entry: "Entry") -> dict[str, Any] | None:
    """Returns how the submission's engine started, with each phase's offset from the first. Phases overlap."""
    if not (name := entry.outputs.get("engine")):
        return None
    starts = (event.data for event in reversed(fleet.events(entry)) if event.kind == "stage" and event.name == "engine")
    if not (data := next((each for each in starts if each.get("engine") == name and each.get("phases")), None)):
        return None
    began = min(phase["started"] for phase in data["phases"])
    phases = [
        {"name": phase["name"], "offset": round(phase["started"] - began, 2), "seconds": phase["seconds"]}
        for phase in sorted(data["phases"], key=lambda phase: phase["started"])
    ]
    seconds = round(max(phase["offset"] + phase["seconds"] for phase in phases), 2)
    return {"kind": data["start"], "seconds": seconds, "phases": phases}


def _recovery_hint(entry: "Entry") -> str:
    name = entry.status.submission_id
    if entry.status.state == "stopped":
        command = f"up {name}" if isinstance(entry.stack, ChannelStack) else f"redeploy {name}"
        return f"Its processes are not running, as after a reboot. `slipway {command}` starts them."
    return f"It has expired. `slipway redeploy {name}` brings it back." if entry.status.expired else ""


def _probed_document(entry: "Entry") -> dict[str, Any]:
    problem = entry.probe() if entry.status.url else None
    return _document(entry) | {"answers": problem is None if entry.status.url else None, "problem": problem}


def _document(entry: "Entry") -> dict[str, Any]:
    """Returns the entry as `ls --json` prints it."""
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


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _table_row(entry: "Entry", document: dict[str, Any]) -> tuple[str, ...]:
    status, answers = entry.status, {True: "yes", False: "no", None: ""}[document.get("answers")]
    reason = status.reason.partition("\n")[0]
    reason = f"last update failed: {reason}" if reason and status.state in DEPLOYED_STATES else reason
    reason = reason or ("expired" if status.expired else "")
    age = max(0, time.time() - status.updated)
    size, unit = next((s, u) for s, u in ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s")) if age >= s or s == 1)
    shortened = reason if len(reason) <= 70 else reason[:69] + "…"
    p90, bits = document["p90"], document["bits_per_byte"]
    figures = ("-" if p90 is None else f"{p90:.2f} s", "-" if bits is None else f"{bits:.3f}")
    stack = entry.stack
    model = f"channel: {format_shares(stack.traffic)}" if isinstance(stack, ChannelStack) else status.model_repo
    return (status.submission_id, status.state, answers, f"{int(age // size)} {unit} ago", *figures, model, shortened)
