"""One submission's journal as a page."""

import time

from checks.stress import messages
from checks.stress.results import PHASES
from cli import pages
from cli.report import data as report_data
from cli.report import plot as report_plot
from stack_state.events import Event
from stack_state.journal import RETENTION_DAYS
from stack_state.status import Status

_MOST_RUNS = 12


def page(status: Status, events: list[Event]) -> str:
    environment = pages.environment()
    environment.filters |= {"moment": _moment, "kind": messages.format_failure_kind}
    plan, checks, runs = report_data.last_plan(events), report_data.checks(events), report_data.runs(events)
    return environment.get_template("report/report.html").render(
        status=status,
        record=dict(report_data.fields(plan.get("spec", {}))),
        built=dict(report_data.fields({role: plan.get(role) for role in ("model", "reward")})),
        runs=runs[-_MOST_RUNS:],
        runs_left_out=max(0, len(runs) - _MOST_RUNS),
        checks=checks,
        profiles=report_data.profiles(events),
        worst_error=report_data.worst_error(events, plan),
        plot=report_plot.plot(checks[-1].verdict) if checks else None,
        frame=report_plot,
        phases=(*PHASES, "other"),
        logs=report_data.logs(events),
        kept_days=RETENTION_DAYS,
    )


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))
