"""The queries that sum the `votes` and `ratings` views up."""

from dataclasses import dataclass

from arena.bradley_terry import PairTotals
from arena.database import tabulate_frequent
from arena.duels import Duel
from arena.events import MAX_VOTES_PER_USER
from arena.sql import Connection

_SCORE = "CASE winner WHEN 'model_a' THEN 1 WHEN 'tie' THEN 0.5 ELSE 0 END::DOUBLE"


@dataclass(frozen=True)
class ModelTotals:
    battles: int
    # The means over its replies in those battles.
    characters: float
    seconds: float


def model_totals(connection: Connection) -> dict[str, ModelTotals]:
    """Returns each model's totals, the one with the latest vote first."""
    sides = (
        f"SELECT model_{side}, count(*), sum(characters_{side}), sum(milliseconds_{side}), max(time) "
        "FROM votes GROUP BY ALL"
        for side in "ab"
    )
    rows = connection.execute(f"""
        SELECT model, sum(battles), sum(characters) / sum(battles), sum(milliseconds) / sum(battles) / 1000
        FROM ({" UNION ALL ".join(sides)}) AS sides(model, battles, characters, milliseconds, latest)
        GROUP BY model ORDER BY max(latest) DESC, model
    """).fetchall()
    return {model: ModelTotals(*figures) for model, *figures in rows}


def pair_totals(connection: Connection, models: list[str]) -> PairTotals:
    """Sums the votes among `models`. A user's votes on one model together weigh `MAX_VOTES_PER_USER` at most."""
    connection.execute(
        "CREATE TABLE numbers AS SELECT unnest($models) AS model, unnest(range(len($models)))::INTEGER AS number",
        {"models": models},
    )
    keys = (f'SELECT hash("user", model_{side}) AS id FROM votes WHERE "user" IS NOT NULL' for side in "ab")
    tabulate_frequent(connection, "capped", " UNION ALL ".join(keys), more_than=MAX_VOTES_PER_USER)
    # DuckDB cannot tell that the votes are by far the largest table, and would otherwise hold them in a hash table.
    columns = connection.execute(f"""
        SET disabled_optimizers = 'join_order,build_side_probe_side';
        SELECT first, second, sum(weight) AS weight, sum(weight * score) AS score,
            sum(weight * (score = 0.5)::INTEGER) AS ties, sum(weight * gap) AS gap,
            sum(weight * gap * gap) AS gap_squared, sum(weight * gap * score) AS gap_score
        FROM (
            SELECT a.number AS first, b.number AS second, {_SCORE} AS score,
                {MAX_VOTES_PER_USER} / greatest({MAX_VOTES_PER_USER}, capped_a.count, capped_b.count) AS weight,
                (characters_a - characters_b) / greatest(characters_a + characters_b, 1) AS gap
            FROM votes
            JOIN numbers a ON a.model = model_a
            JOIN numbers b ON b.model = model_b
            LEFT JOIN capped capped_a ON capped_a.id = hash("user", model_a)
            LEFT JOIN capped capped_b ON capped_b.id = hash("user", model_b)
        )
        GROUP BY first, second
    """).fetchnumpy()
    return PairTotals(**columns)


def duels_against(connection: Connection, opponent: str) -> dict[str, Duel]:
    """Returns each model's record against `opponent`. A vote with no user counts as that of a user of its own."""
    rows = connection.execute(
        f"""
        SELECT model, count_if(score = 1), count_if(score = 0), count_if(score = 0.5)
        FROM (
            SELECT if(model_a = $opponent, model_b, model_a) AS model, coalesce("user", id) AS voter,
                arg_min(if(model_a = $opponent, 1 - {_SCORE}, {_SCORE}), time) AS score
            FROM votes WHERE model_a = $opponent OR model_b = $opponent GROUP BY model, voter
        )
        GROUP BY model
        """,
        {"opponent": opponent},
    ).fetchall()
    return {model: Duel(*counts) for model, *counts in rows}


def thumbs(connection: Connection) -> dict[str, tuple[int, int, int]]:
    """Returns how many of each model's ordinary replies were rated up, down and retry."""
    counts = ", ".join(f"count_if(rating = '{rating}')" for rating in ("up", "down", "retry"))
    rows = connection.execute(f"SELECT model, {counts} FROM ratings GROUP BY model").fetchall()
    return {model: (up, down, retry) for model, up, down, retry in rows}
