"""The ratings of an arena's models, computed from its events."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from arena import tallies
from arena.bradley_terry import Effect, fit
from arena.duels import Duel
from arena.events import split_model_key
from arena.sql import Connection

# The fit's memory grows with the square of this, and its time with the cube.
MAX_RATED = 2000


@dataclass
class Standing:
    """One revision's figures. Those from battles are None until it has had one."""

    submission_id: str
    revision: str
    rating: float | None = None
    # The bounds of the rating's 95% interval.
    low: float | None = None
    high: float | None = None
    battles: int = 0
    # The rating that it would have if its replies were as long as its opponents'.
    length_adjusted_rating: float | None = None
    mean_characters: float | None = None
    mean_seconds: float | None = None
    against_incumbent: Duel = field(default_factory=Duel)
    thumbs_up: int = 0
    thumbs_down: int = 0
    retries: int = 0


@dataclass(frozen=True)
class Standings:
    # The best comes first.
    entries: list[Standing]
    votes: int
    first_position: Effect | None = None
    double_length: Effect | None = None
    # The number of revisions beyond `MAX_RATED`, whose battles are left out.
    unrated: int = 0


def compute_standings(connection: Connection, incumbent: str | None, live: Collection[str] = ()) -> Standings:
    """Rates the models in the views `votes` and `ratings`. Those in `live` are listed even without a vote."""
    totals, thumbs = tallies.model_totals(connection), tallies.thumbs(connection)
    duels = tallies.duels_against(connection, incumbent) if incumbent else {}
    rated = sorted(sorted(totals, key=lambda model: model not in live)[:MAX_RATED])
    entries = {
        model: Standing(*split_model_key(model)) for model in sorted({*rated, *live, *(thumbs.keys() - totals.keys())})
    }
    position = length = None
    if rated:
        pairs = tallies.pair_totals(connection, rated)
        plain = fit(pairs, len(rated))
        adjusted = fit(pairs, len(rated), with_length=True, start=plain)
        position, length = plain.first_position, adjusted.double_length
        columns = (plain.ratings.tolist(), plain.margins.tolist(), adjusted.ratings.tolist())
        for model, rating, margin, other in zip(rated, *columns, strict=True):
            entry, own = entries[model], totals[model]
            entry.rating, entry.low, entry.high = rating, rating - margin, rating + margin
            entry.battles, entry.mean_characters, entry.mean_seconds = own.battles, own.characters, own.seconds
            entry.length_adjusted_rating, entry.against_incumbent = other, duels.get(model, Duel())
    for model, entry in entries.items():
        entry.thumbs_up, entry.thumbs_down, entry.retries = thumbs.get(model, (0, 0, 0))
    ranked = sorted(entries.values(), key=lambda entry: math.inf if entry.rating is None else -entry.rating)
    votes = sum(each.battles for each in totals.values()) // 2
    return Standings(ranked, votes, position, length, unrated=len(totals) - len(rated))
