"""Reads a channel's arena: its leaderboard, whether a submission beats the incumbent, and its preference pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from arena.duels import REQUIRED_EVIDENCE, Duel
from arena.events import model_key
from fleet.channels import deployed_channel
from fleet.core import Fleet
from stack_state.site import Site
from submission.channel import incumbent_of
from submission.errors import NotProvenError, RefusedError
from submission.settings.arena import ArenaSettings
from targets.buckets import events_store
from targets.channels import ChannelState
from targets.hosts import host_for

if TYPE_CHECKING:
    from arena.standings import Standing, Standings

# A revision has "left" once it is deactivated, destroyed or replaced by another.
Role = Literal["incumbent", "member", "entrant", "left"]


@dataclass(frozen=True)
class Leaderboard:
    channel: str
    standings: "Standings"
    # The member with the largest share.
    incumbent: str
    # The role of each revision that is still in the arena, by its model key.
    roles: dict[str, Role]

    def role_of(self, entry: "Standing") -> Role:
        return self.roles.get(model_key(entry.submission_id, entry.revision), "left")

    @property
    def contenders(self) -> list["Standing"]:
        """The rated revisions still in the arena, ordered by `low`, so that a few lucky wins do not lead."""
        rated = (each for each in self.standings.entries if each.low is not None and self.role_of(each) != "left")
        return sorted(rated, key=lambda each: -(each.low or 0))


def leaderboard(fleet: Fleet, name: str, seconds: float | None = None) -> Leaderboard:
    """Rates the channel's revisions by all the votes that are kept, or by those of the last `seconds`."""
    return read_leaderboard(*_arena_of(fleet, name), seconds)


def read_leaderboard(site: Site, state: ChannelState, seconds: float | None = None) -> Leaderboard:
    from arena.database import open_events
    from arena.standings import compute_standings

    published, incumbent = host_for(site).endpoints.published(site), str(incumbent_of(state.shares, ""))
    roles: dict[str, Role] = dict.fromkeys(state.entrants, "entrant")
    roles |= dict.fromkeys(state.members, "member")
    roles[incumbent] = "incumbent"
    keys = {name: model_key(name, published[name].revision) for name in roles if name in published}
    kept = _retention(state)
    with open_events(events_store(site), ("votes", "ratings"), min(kept, round(seconds or kept))) as connection:
        standings = compute_standings(connection, keys.get(incumbent), set(keys.values()))
    return Leaderboard(state.channel, standings, incumbent, {key: roles[name] for name, key in keys.items()})


def require_win(site: Site, state: ChannelState, newcomer: str, incumbent: str) -> str:
    """Raises unless the votes show that the newcomer's current revision beats the incumbent's. Returns the score."""
    from arena.database import open_events
    from arena.tallies import duels_against

    if not state.arena:
        raise RefusedError(f"{state.channel} has no arena, so no votes say whether {newcomer} beats {incumbent}.")
    if newcomer not in state.entrants | state.members:
        raise RefusedError(f"{newcomer} is not in the arena of {state.channel}. Add it to arena.entrants.")
    keys = {name: model_key(name, each.revision) for name, each in host_for(site).endpoints.published(site).items()}
    with open_events(events_store(site), ["votes"], _retention(state)) as connection:
        duel = duels_against(connection, keys.get(incumbent, "")).get(keys.get(newcomer, ""), Duel())
    score = (
        f"by each user's first vote, it has won {duel.wins:,}, lost {duel.losses:,} and tied {duel.ties:,}. "
        f"That is evidence of {min(duel.evidence, 1e6):,.1f}, and a win takes {REQUIRED_EVIDENCE}"
    )
    if not duel.is_won:
        raise NotProvenError(f"{newcomer} has not beaten {incumbent}: {score}. You may try again as often as you like.")
    return f"{newcomer} has beaten {incumbent}: {score}."


def winning_leader(fleet: Fleet, name: str) -> str | None:
    """Returns the id of the first of the `contenders`, if it has beaten the incumbent."""
    leader = next(iter(leaderboard(fleet, name).contenders), None)
    return leader.submission_id if leader and leader.against_incumbent.is_won else None


def export_pairs(fleet: Fleet, name: str, write: Callable[[bytes], object]) -> int:
    """Writes the decided battles as JSON lines in TRL's preference format, and returns their number."""
    from arena.database import open_events
    from arena.preference_pairs import write_pairs

    site, state = _arena_of(fleet, name)
    if not (state.arena and state.arena.store_text) and not next(events_store(site).entries("texts/"), None):
        raise RefusedError(f"{name} stores no text, so it has no pairs to export. Set arena.store_text in its file.")
    with open_events(events_store(site), ("votes", "texts"), _retention(state)) as connection:
        return write_pairs(connection, write)


def _arena_of(fleet: Fleet, name: str) -> tuple[Site, ChannelState]:
    site = deployed_channel(fleet, name).record.site
    state = host_for(site).channels.router(site).read()
    if state is None:
        raise RefusedError(f"The router of {name} is missing. Run `slipway up {name}`.")
    if not (state.arena or next(events_store(site).entries(), None)):
        raise RefusedError(f'{name} has no arena. Add `arena: {{entrants: ["*"]}}` to its file, and run `slipway up`.')
    return site, state


def _retention(state: ChannelState) -> int:
    return (state.arena or ArenaSettings()).retention_seconds
