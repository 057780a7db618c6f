"""`slipway stress`: runs the stress check on demand. The result changes neither the stack nor its status."""

from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ValidationError

from cli.options import IdArgument, JsonOption, PlatformOption
from cli.output.console import echo_result, log
from stack_state.events import Event
from stack_state.journal import StackJournal, stack_journal
from stack_state.records import SubmissionRecord
from submission.errors import RefusedError, SlipwayError
from submission.settings.gate import Gate

if TYPE_CHECKING:
    from checks.client import HttpEndpoint


def stress(
    identifier: IdArgument,
    run_sweep: Annotated[bool, typer.Option("--sweep", help="Find the highest throughput within budget.")] = False,
    requests: Annotated[int | None, typer.Option(help="Requests per attempt; the minimum per sweep level.")] = None,
    concurrency: Annotated[int | None, typer.Option(help="Requests in flight; with --sweep, the most (64).")] = None,
    rate: Annotated[float | None, typer.Option(help="Requests per second, instead of --concurrency.")] = None,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the stress check now, with the platform file's gate, or else the one that the stack last passed."""
    from fleet.channels import open_endpoint
    from fleet.core import Fleet

    if rate is not None and (run_sweep or concurrency is not None):
        raise RefusedError("--rate does not wait for replies, so it works with neither --concurrency nor --sweep.")
    fleet = Fleet(platform)
    with open_endpoint(fleet, name := fleet.find_id(identifier)) as (endpoint, record):
        gate, journal = fleet.platform.gate if platform else record.plan.platform.gate, stack_journal(record.site)
        if name != record.plan.submission_id:  # a channel's replies come from several models
            gate, journal = gate.for_traffic(), fleet.stack_journal(name)
        if run_sweep:
            highest = _with_overrides(gate, None, 64 if concurrency is None else concurrency, None).concurrency
            passed = _run_sweep(endpoint, record, _with_overrides(gate, requests, 1, None), highest, as_json)
        else:
            passed = _run_check(endpoint, record, journal, _with_overrides(gate, requests, concurrency, rate), as_json)
    if not passed:
        raise typer.Exit(1)


def _with_overrides(gate: Gate, requests: int | None, concurrency: int | None, rate: float | None) -> Gate:
    settings = dict(gate)
    if requests is not None:
        settings["requests"] = requests
    if concurrency is not None or rate is not None:
        settings |= {"concurrency": 1 if concurrency is None else concurrency, "rate": rate}
    try:
        return type(gate).model_validate(settings)
    except ValidationError as error:
        problems = (f"--{e['loc'][0]} is {e['input']}, but {e['msg'].removeprefix('Input ')}" for e in error.errors())
        raise RefusedError("; ".join(problems)) from None


def _run_check(
    endpoint: "HttpEndpoint", record: SubmissionRecord, journal: StackJournal, gate: Gate, as_json: bool
) -> bool:
    from checks.stress.runner import run_gate
    from checks.stress.table import format_stress_table
    from cli.commands.report.journal_data import ON_DEMAND

    verdict = run_gate(endpoint, gate, record.plan.generation_params, on_progress=log)
    data = verdict.model_dump(mode="json")
    try:
        event = Event(kind="verdict", name=ON_DEMAND, ok=verdict.passed, text=verdict.text, data=data)
        journal.write(event)
    except SlipwayError as error:
        log(f"warning: the verdict is not in the journal: {error}")
    table = "\n".join([*format_stress_table(verdict.summary()), "", verdict.text])
    echo_result({**verdict.summary(), "text": verdict.text}, table, as_json)
    return verdict.passed


def _run_sweep(endpoint: "HttpEndpoint", record: SubmissionRecord, gate: Gate, highest: int, as_json: bool) -> bool:
    from checks.stress.sweep import SweepLevel, run_sweep

    def log_level(level: SweepLevel) -> None:
        outcome = f"{level.replies_per_second:.2f} replies/s" if level.passed else level.problems[0]
        log(f"concurrency {level.concurrency}: {outcome}")

    result = run_sweep(endpoint, gate, record.plan.generation_params, highest, log_level)
    echo_result(result.model_dump(mode="json"), "\n".join(result.table(list(gate.latency))), as_json)
    return result.best is not None
