"""Runs one job for each stack, several at a time, and reports the results. A failed job stops no other."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import typer

from cli.output.console import echo_json, log
from cli.output.progress import open_display
from components.progress import INTERRUPTED
from fleet.automation import interrupts
from fleet.automation.workspace import Listener
from submission.errors import SlipwayError
from submission.unexpected_errors import to_slipway_error

Outputs = dict[str, Any]
Job = Callable[[Listener], Outputs]


def run_all(*phases: dict[str, Job], parallel: int) -> dict[str, Outputs | SlipwayError]:
    """Runs the jobs of each phase in parallel. A phase starts when the previous one has finished."""
    jobs = {name: job for phase in phases for name, job in phase.items()}
    with interrupts.deferred(), open_display() as display, ThreadPoolExecutor(parallel) as pool:

        def run(name: str) -> Outputs | SlipwayError:
            if interrupts.requested.is_set():
                return SlipwayError(f"{INTERRUPTED} It was not started.")
            try:
                return jobs[name](partial(display.show, f"{name} " if len(jobs) > 1 else ""))
            except Exception as error:
                return to_slipway_error(error)

        return {name: result for phase in phases for name, result in zip(phase, pool.map(run, phase), strict=True)}


def report_results(
    results: dict[str, Outputs | SlipwayError], print_result: Callable[[Outputs], None], as_json: bool, as_list: bool
) -> None:
    """Prints the results and sets the exit code, which is 2 only if every failure was a refusal."""
    documents = []
    for name, result in results.items():
        if isinstance(result, SlipwayError):
            log(f"error: {name}: {result}" if as_list and name not in str(result) else f"error: {result}")
            documents.append({"submission_id": name, **result.as_json()})
        else:
            documents.append(result)
            if not as_json:
                print_result(result)
    if as_json:
        echo_json(documents if as_list else documents[0])
    if codes := [result.exit_code for result in results.values() if isinstance(result, SlipwayError)]:
        raise typer.Exit(min(codes))
