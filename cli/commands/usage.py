"""`slipway usage`: what submissions, developers or engines have used and cost."""

import time
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from cli.options import JsonOption, PlatformOption
from cli.output.console import echo, echo_json, log, log_message
from cli.output.tables import format_table, or_dash, without_empty_columns
from submission.ages import parse_duration
from submission.errors import RefusedError

if TYPE_CHECKING:
    from fleet.usage import Usage

_SHOWN_NAMES = 10


def usage(
    by: Annotated[Literal["submission", "developer", "engine"], typer.Option(help="What a row is.")] = "submission",
    since: Annotated[
        str, typer.Option(metavar="WHEN", help="An age such as 24h, or a date such as 2026-03-01.")
    ] = "7d",
    until: Annotated[str, typer.Option(metavar="WHEN", help="The end of the period, in the same form.")] = "0s",
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show real requests, tokens, idle time, GPU-hours and cost. A shared engine's time is split by use."""
    from fleet import usage as fleet_usage
    from fleet.core import Fleet

    start, end = _parse_time("--since", since), _parse_time("--until", until)
    if start >= end:
        raise RefusedError(f"--since {since} is not before --until {until}.")
    report = fleet_usage.usage(fleet := Fleet(platform), start, end, by, log_message)
    key = {"submission": "submission_id", "developer": "developer_uid", "engine": "engine"}[by]
    if as_json:
        entries = [{key: each.name} | {k: v for k, v in asdict(each).items() if k != "name"} for each in report.entries]
        echo_json({"since": report.since, "until": report.until, "by": by, "entries": entries})
    else:
        period = " to ".join(time.strftime("%F %H:%M", time.gmtime(each)) for each in (report.since, report.until))
        if rows := [_row(by, each) for each in report.entries]:
            echo(format_table(without_empty_columns(rows), left_columns=1) + "\n")
        echo(f"From {period} UTC." if rows else f"No engine has reported any use from {period} UTC.")
    is_current = by == "submission" and time.time() - end < 60
    if is_current and (silent := fleet_usage.silent_submissions(fleet, {each.name for each in report.entries})):
        names = ", ".join(silent[:_SHOWN_NAMES]) + (" and more" if len(silent) > _SHOWN_NAMES else "")
        log(
            f"warning: No use is reported for {names}. One that an earlier release deployed reports from its next "
            "change on. For any other, `slipway logs ID` says why."
        )


def _parse_time(option: str, text: str) -> float:
    try:
        if text[-1:] in "smhdw":
            return max(0, time.time() - parse_duration(text))
        moment = datetime.fromisoformat(text)
        return max(0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    except (ValueError, OverflowError):
        raise RefusedError(
            f"{option} is {text!r:.100}: give an age such as 24h, or a date such as 2026-03-01."
        ) from None


def _row(by: str, use: "Usage") -> dict[str, str]:
    return {
        by.upper(): use.name or ("(spares)" if by == "engine" else "(unassigned)"),
        "REQUESTS": f"{use.requests:,}",
        "TOKENS IN": f"{use.prompt_tokens:,}",
        "TOKENS OUT": f"{use.completion_tokens:,}",
        "HOURS": f"{use.deployed_hours:,.2f}",
        "IDLE HOURS": f"{use.idle_hours:,.2f}",
        "GPU-HOURS": f"{use.gpu_hours:,.3f}",
        "COST": or_dash(use.cost, ",.2f"),
    }
