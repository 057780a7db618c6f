"""One operation on several submissions, a few at a time. One failure stops none of the others."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import typer

from cli.display import open_display
from cli.options import say_json, tell
from components.progress import INTERRUPTED
from fleet.automation import interrupts
from fleet.automation.workspace import Listener
from submission.errors import SlipwayError
from submission.unexpected_errors import to_slipway_error

Outputs = dict[str, Any]
Job = Callable[[Listener], Outputs]


def run_all(jobs: dict[str, Job], parallel: int) -> dict[str, Outputs | SlipwayError]:
    return run_in_turns([jobs], parallel)


def run_in_turns(turns: list[dict[str, Job]], parallel: int) -> dict[str, Outputs | SlipwayError]:
    """A turn begins when all of the one before have ended."""
    jobs = {name: job for turn in turns for name, job in turn.items()}
    with interrupts.deferred(), open_display() as display, ThreadPoolExecutor(parallel) as pool:

        def run(name: str) -> Outputs | SlipwayError:
            if interrupts.requested.is_set():
                return SlipwayError(f"{INTERRUPTED} It was not started.")
            try:
                return jobs[name](partial(display.show, f"{name} " if len(jobs) > 1 else ""))
            except Exception as error:
                return to_slipway_error(error)

        return {name: result for turn in turns for name, result in zip(turn, pool.map(run, turn), strict=True)}


def conclude(
    results: dict[str, Outputs | SlipwayError], show: Callable[[Outputs], None], as_json: bool, as_list: bool
) -> None:
    """Prints the results and sets the exit code: 2 only if every failure was a refusal."""
    documents = []
    for name, result in results.items():
        if isinstance(result, SlipwayError):
            tell(f"error: {name}: {result}" if as_list and name not in str(result) else f"error: {result}")
            documents.append({"submission_id": name, **result.as_json()})
        else:
            documents.append(result)
            if not as_json:
                show(result)
    if as_json:
        say_json(documents if as_list else documents[0])
    if codes := [result.exit_code for result in results.values() if isinstance(result, SlipwayError)]:
        raise typer.Exit(min(codes))
