"""`slipway expire`: what the platform's lifetimes say is due."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.deploy import Parallel
from cli.options import JsonOption, PlatformOption, say, tell, tell_message

if TYPE_CHECKING:
    from fleet.automation.workspace import Listener
    from fleet.expiry import Due


def expire(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do it. Without this, nothing is changed.")] = False,
    parallel: Parallel = 2,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show which submissions are due to be deactivated or destroyed and, with --yes, do it."""
    from cli.batch import conclude, run_all
    from fleet import expiry
    from fleet.core import Fleet

    fleet = Fleet(platform)
    found = expiry.due(fleet, tell_message)

    def job(each: "Due", listener: "Listener") -> dict[str, Any]:
        outcome = expiry.expire(fleet, each, listener) if yes and not each.spared else each
        return vars(outcome) | {"spared": outcome.spared or None}

    if not found:
        has_rules = fleet.platform.lifetimes.model_dump(exclude={"protected"}, exclude_none=True)
        tell("Nothing is due." if has_rules else "Nothing expires, since the platform file sets no lifetimes.")
    conclude(run_all({each.submission_id: partial(job, each) for each in found}, parallel), _say, as_json, True)
    if not yes and not all(each.spared for each in found):
        tell("Nothing was changed. `slipway expire --yes` does it.")


def _say(outcome: dict[str, Any]) -> None:
    fate = {"deactivate": "deactivated", "destroy": "destroyed"}[outcome["action"]]
    name, reason = outcome["submission_id"], outcome["reason"]
    if outcome["spared"]:
        say(f"{name} is spared, though {reason}: {outcome['spared']}.")
    else:
        say(f"{name} {'was' if outcome['done'] else 'is due to be'} {fate}: {reason}.")
