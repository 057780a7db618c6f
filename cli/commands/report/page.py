"""Renders a submission's journal as an HTML page."""

from typing import Any

from checks.stress.results import PHASES
from cli.commands.report import journal_data, plot
from cli.output.channel_status import MEMBER_COLUMNS, channel_notes, member_rows
from cli.output.html import render_template
from stack_state.events import Event
from stack_state.journal import RETENTION_DAYS
from stack_state.status import Status

_MAX_RUNS = 12
_PLOT_WIDTHS = (plot.WIDTH, plot.NARROW_WIDTH)


def render_page(status: Status, events: list[Event], channel: dict[str, Any] | None = None) -> str:
    """`channel` is what `describe_channel` says of a running one."""
    plan = journal_data.last_plan(events)
    checks = journal_data.stress_checks(events)
    runs = journal_data.timeline_runs(events)
    return render_template(
        "commands/report/report.html",
        status=status,
        record=dict(journal_data.flatten(plan.get("spec", {}))),
        built=dict(journal_data.flatten({role: plan.get(role) for role in ("model", "reward")})),
        runs=runs[-_MAX_RUNS:],
        runs_left_out=max(0, len(runs) - _MAX_RUNS),
        checks=checks,
        profiles=journal_data.profiles_by_revision(events),
        worst_error=journal_data.worst_error(events, plan),
        plots=[plot.latency_plot(each.verdict, width) for each in checks[-1:] for width in _PLOT_WIDTHS],
        frame=plot,  # the module, for its size constants
        phases=(*PHASES, "other"),
        logs=journal_data.latest_logs(events),
        share_periods=journal_data.share_periods(events),
        member_columns=MEMBER_COLUMNS,
        member_rows=member_rows((channel or {}).get("members") or {}),
        channel_notes=channel_notes(status.submission_id, channel or {}),
        retention_days=RETENTION_DAYS,
    )
