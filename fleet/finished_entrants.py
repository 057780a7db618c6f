"""Finds the entrants that are finished, by the rules of their arenas."""

from collections.abc import Mapping

from arena.events import delete_expired
from components.progress import Message
from fleet.automation.workspace import Listener
from fleet.core import Fleet
from fleet.leaderboard import Leaderboard, read_leaderboard
from stack_state.stacks import ChannelStack, SubmissionStack
from submission.ages import format_duration, parse_duration
from submission.errors import SlipwayError
from submission.settings.arena import ArenaSettings
from targets.buckets import events_store
from targets.hosts import host_for

# Before this many battles, an interval is too rough to call an entrant clearly behind.
_MIN_BATTLES_BEHIND = 20


def finished_entrants(stacks: Mapping[str, SubmissionStack], listener: Listener) -> dict[str, str]:
    """Returns the reason for each of these active submissions that is finished in every arena that it has entered."""
    if not stacks:
        return {}
    site, reasons, unfinished = next(iter(stacks.values())).site, dict[str, str](), set[str]()
    try:
        for state in host_for(site).channels.states(site):
            entered = {
                name: stack
                for name, stack in stacks.items()
                if state.has_entrant(stack.site) and name not in state.members
            }
            found = {}
            if entered and state.arena and state.arena.finishes_entrants:
                own = site.with_stack(state.channel, state.owner_id)
                board = read_leaderboard(own.model_copy(update={"models_bucket": state.events_bucket}), state)
                found = reasons_to_finish(board, state.arena, entered)
            reasons |= found
            unfinished |= entered.keys() - found.keys()
    except SlipwayError as error:
        listener(Message(kind="warning", text=f"No entrant counts as finished, since an arena cannot be read. {error}"))
        return {}
    return {name: reason for name, reason in reasons.items() if name not in unfinished}


def reasons_to_finish(
    board: Leaderboard, rules: ArenaSettings, stacks: Mapping[str, SubmissionStack]
) -> dict[str, str]:
    leaders, reasons = board.contenders[: rules.leaders], {}
    for entry in board.standings.entries:
        stack = stacks.get(entry.submission_id)
        if stack is None or stack.revision != entry.revision or entry in leaders:
            continue
        is_behind = entry.battles >= _MIN_BATTLES_BEHIND and leaders and (entry.high or 0) < (leaders[-1].low or 0)
        if rules.drop_behind and is_behind:
            reason = f"it is clearly behind {leaders[-1].submission_id}"
        elif rules.max_battles and entry.battles >= rules.max_battles:
            reason = f"it has had {entry.battles:,} battles"
        elif rules.max_age and stack.age > parse_duration(rules.max_age):
            reason = f"it has spent {format_duration(stack.age)}"
        else:
            continue
        reasons[entry.submission_id] = f"{reason} in the arena of {board.channel}"
    return reasons


def delete_old_events(fleet: Fleet, listener: Listener) -> None:
    """Deletes the channels' expired events. A router does that itself only while its arena is on."""
    for stack in (entry.stack for entry in fleet.entries()):
        if isinstance(stack, ChannelStack):
            try:
                delete_expired(events_store(stack.site), ArenaSettings().retention_seconds)
            except SlipwayError as error:
                listener(Message(kind="warning", text=f"Old events stay for now. {error}"))
