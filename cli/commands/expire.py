"""`slipway expire`: deactivates or destroys the submissions that have outlived their `lifetimes` or their arenas."""

from functools import partial
from typing import Annotated, Any

import typer

from cli.options import JsonOption, ParallelOption, PlatformOption
from cli.output.console import echo, log, log_message


def expire(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Apply the changes. Default: only list them.")] = False,
    parallel: ParallelOption = 2,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the submissions that are due to be deactivated or destroyed. With --yes, expire them."""
    from cli.batch import report_results, run_all
    from fleet import expiry
    from fleet.automation.workspace import Listener
    from fleet.core import Fleet
    from fleet.finished_entrants import delete_old_events

    fleet = Fleet(platform)
    due = expiry.due(fleet, log_message)

    def job(item: expiry.Due, listener: Listener) -> dict[str, Any]:
        outcome = expiry.expire(fleet, item, listener) if yes and not item.spared else item
        fields = {key: value for key, value in vars(outcome).items() if key != "finished_revision"}
        return fields | {"spared": outcome.spared or None}

    if not due:
        has_rules = fleet.platform.lifetimes.model_dump(exclude={"protected"}, exclude_none=True)
        log("Nothing is due." if has_rules else "Nothing is due, and the platform file sets no lifetimes.")
    if yes:
        delete_old_events(fleet, log_message)
    results = run_all({item.submission_id: partial(job, item) for item in due}, parallel=parallel)
    report_results(results, _print_outcome, as_json, as_list=True)
    if not yes and not all(item.spared for item in due):
        log("Nothing was changed. `slipway expire --yes` does it.")


def _print_outcome(outcome: dict[str, Any]) -> None:
    action = {"deactivate": "deactivated", "destroy": "destroyed"}[outcome["action"]]
    name, reason = outcome["submission_id"], outcome["reason"]
    if outcome["spared"]:
        echo(f"{name} is spared, though {reason}: {outcome['spared']}.")
    else:
        echo(f"{name} {'was' if outcome['done'] else 'is due to be'} {action}: {reason}.")
