"""Tearing down the stacks that git no longer has a file for."""

from pathlib import Path

from components.admission import in_any_clone
from components.planning import as_deployed
from components.record import Recorded, path_in_git
from fleet.core import Fleet
from fleet.files import File, Removed, RemovedChannel, shown
from fleet.listing import Entry
from fleet.state import StackState
from fleet.teardown import Teardown, destroy
from fleet.workspace import Listener, ignore
from submission.errors import SlipwayError
from submission.reading import completed
from submission.spec import Spec


def prune(fleet: Fleet, removed: Removed, listener: Listener = ignore) -> Teardown:
    """A stack that did not come from the file is kept. One whose successor has not passed is kept, and is an error."""
    identifier = removed.content.submission_id

    def objection(entry: Entry, state: StackState | None) -> str | None:
        if entry.held and not entry.held.is_managed:
            return f"it is part of the Pulumi stack {entry.held.stack}"
        if state and state.record:
            if not (reason := why_not_from(state.record, removed.versions)):
                _must_be_replaced(fleet, removed)
            return reason
        developers = {completed(spec, identifier).developer_uid for _, spec in removed.versions}
        if entry.held and (entry.held.holding.checked or entry.status.developer_uid not in ("", *developers)):
            return f"nothing shows that it came from {shown(removed.path)}"
        return None

    done = destroy(fleet, identifier, listener, if_exists=True, objection=objection)
    if done.status != "kept":  # a file that comes back is a changed file
        fleet.site(identifier).journal().forget_expiry(identifier)
    return done


def prune_channel(fleet: Fleet, removed: RemovedChannel, listener: Listener = ignore) -> Teardown:
    def objection(entry: Entry, state: StackState | None) -> str | None:
        if state and state.resources and not state.is_channel:
            return "it is no channel"
        return removed.why_not_of(state.channel.origin, state.channel.spec) if state and state.channel else None

    return destroy(fleet, removed.spec.channel, listener, if_exists=True, objection=objection)


def why_not_from(record: Recorded, versions: tuple[tuple[Path, Spec], ...]) -> str | None:
    """None if the stack came from one of these versions of a file. One that knows of no file is judged by its spec."""
    plan, name = record.plan, shown(versions[0][0])
    specs = [(path, as_deployed(spec, plan.submission_id, plan.platform)) for path, spec in versions]
    own = [(path, spec) for path, spec in specs if spec.developer_uid == plan.spec.developer_uid]
    if not own:
        return f"it belongs to the developer {plan.spec.developer_uid}, but {name} was from {specs[0][1].developer_uid}"
    if record.origin:
        is_ours = any(path_in_git(path) == record.origin for path, _ in own)
        return None if is_ours else f"it was deployed from {record.origin}, not from {name}"
    is_ours = any(in_any_clone(spec) == in_any_clone(plan.spec) for _, spec in own)
    return None if is_ours else f"it was deployed with other settings than {name} had"


def _must_be_replaced(fleet: Fleet, removed: Removed) -> None:
    if removed.successors and not any(_has_passed(fleet, file) for file in removed.successors):
        raise SlipwayError(
            f"{removed.content.submission_id} is kept, since {' or '.join(file.name for file in removed.successors)}, "
            "which replaces it, is not serving. Mend that, or name it to `slipway destroy`."
        )


def _has_passed(fleet: Fleet, file: File) -> bool:
    if file.content is None or file.error:
        return False
    state = fleet.state(file.content.submission_id)
    if not (state and state.record and any(each.checked and each.checked.url for each in state.holdings)):
        return False
    return why_not_from(state.record, ((file.path, file.content.spec),)) is None
