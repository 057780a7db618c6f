"""`slipway stress`: the gate, on demand. Its outcome changes neither the stack nor its status."""

from typing import TYPE_CHECKING, Annotated

import typer

from cli.options import IdArgument, JsonOption, PlatformOption, say, say_json, tell
from stack_state.journal import stack_journal
from stack_state.records import SubmissionRecord
from submission.errors import RefusedError, SlipwayError

if TYPE_CHECKING:
    from checks.client import HttpEndpoint
    from checks.stress.sweep import SweepLevel
    from submission.settings.gate import Gate


def stress(
    identifier: IdArgument,
    run_sweep: Annotated[bool, typer.Option("--sweep", help="Find the highest throughput within budget.")] = False,
    requests: Annotated[int | None, typer.Option(help="In each attempt, or at least in each level of a sweep.")] = None,
    concurrency: Annotated[int | None, typer.Option(help="Requests in flight; a sweep's highest (64).")] = None,
    rate: Annotated[float | None, typer.Option(help="Requests a second, in place of --concurrency.")] = None,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the stress check now, with the platform file's gate, or else the one that the stack last passed."""
    from fleet.core import Fleet

    if rate is not None and (run_sweep or concurrency is not None):
        raise RefusedError("--rate waits for no reply, so it goes with neither --concurrency nor --sweep.")
    fleet = Fleet(platform)
    with fleet.endpoint(fleet.find_id(identifier)) as (endpoint, record):
        gate = fleet.platform.gate if platform else record.plan.platform.gate
        if run_sweep:
            highest = _changed(gate, None, 64 if concurrency is None else concurrency, None).concurrency
            passed = _sweep(endpoint, record, _changed(gate, requests, 1, None), highest, as_json)
        else:
            passed = _check(endpoint, record, _changed(gate, requests, concurrency, rate), as_json)
    if not passed:
        raise typer.Exit(1)


def _changed(gate: "Gate", requests: int | None, concurrency: int | None, rate: float | None) -> "Gate":
    from pydantic import ValidationError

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


def _check(endpoint: "HttpEndpoint", record: "SubmissionRecord", gate: "Gate", as_json: bool) -> bool:
    from checks.stress.runner import run_gate
    from checks.stress.table import format_stress_table
    from cli.report.data import ON_DEMAND
    from stack_state.events import Event

    verdict = run_gate(endpoint, gate, record.plan.generation_params, on_progress=tell)
    data = verdict.model_dump(mode="json")
    try:
        event = Event(kind="verdict", name=ON_DEMAND, ok=verdict.passed, text=verdict.text, data=data)
        stack_journal(record.site).write(event)
    except SlipwayError as error:
        tell(f"warning: the verdict is not in the journal: {error}")
    if as_json:
        say_json({**verdict.summary(), "text": verdict.text})
    else:
        say("\n".join([*format_stress_table(verdict.summary()), "", verdict.text]))
    return verdict.passed


def _sweep(endpoint: "HttpEndpoint", record: "SubmissionRecord", gate: "Gate", highest: int, as_json: bool) -> bool:
    from checks.stress.sweep import run_sweep

    def progress(level: "SweepLevel") -> None:
        outcome = f"{level.replies_per_second:.2f} replies/s" if level.passed else level.problems[0]
        tell(f"concurrency {level.concurrency}: {outcome}")

    found = run_sweep(endpoint, gate, record.plan.generation_params, highest, progress)
    if as_json:
        say_json(found.model_dump(mode="json"))
    else:
        say("\n".join(found.table(list(gate.latency))))
    return found.best is not None
