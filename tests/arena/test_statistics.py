"""The ratings, their intervals, the test of a win and the pairing, against `arena-rank` and known strengths."""

import math
import random

import numpy as np
import pytest

from arena import standings
from arena.duels import Duel
from arena.pairing import Matchmaker
from tests.arena import simulation
from tests.arena.stored import standings_of

# What arena-rank 0.1.1 gives for `simulation.recorded_votes()`; `benchmarks.arena_statistics` prints it.
ARENA_RANK = {
    "rating": [788.76, 857.7, 903.83, 938.05, 976.56, 966.07, 1016.38, 1022.37, 1067.97, 1097.45, 1155.79, 1209.07],
    "low": [766.96, 838.35, 884.41, 919.44, 956.82, 947.37, 997.67, 1004.15, 1049.06, 1077.22, 1134.58, 1187.17],
    "high": [810.57, 877.05, 923.24, 956.66, 996.29, 984.77, 1035.08, 1040.6, 1086.89, 1117.69, 1177.01, 1230.98],
}


def vote(number, first, second, winner, **more):
    return {"id": number, "model_a": f"{first}@r", "model_b": f"{second}@r", "winner": f"model_{winner}", **more}


def by_name(found):
    return {entry.submission_id: entry for entry in found.entries}


def test_ratings_and_intervals_agree_with_arena_rank(tmp_path):
    entries = sorted(standings_of(tmp_path, simulation.recorded_votes()).entries, key=lambda each: each.submission_id)
    for key, expected in ARENA_RANK.items():
        assert [getattr(each, key) for each in entries] == pytest.approx(expected, abs=1)


def test_the_first_position_explains_no_rank(tmp_path):
    """Of two equal models, one comes first nine times in ten, and the first reply wins three times in four."""
    votes = [vote(n, *(("ab") if n % 10 else "ba"), "a" if n // 10 % 4 else "b") for n in range(4000)]
    found = standings_of(tmp_path, votes)
    assert [each.rating for each in found.entries] == pytest.approx([1000, 1000], abs=1)
    assert found.first_position.win_rate == pytest.approx(0.75, abs=0.005)


def test_what_length_explains_is_shown_apart(tmp_path):
    """The voters care for length alone, and one model tends to write more."""
    rng, votes = random.Random(1), []
    for number in range(20_000):
        pair = rng.sample(["long", "short"], 2)
        first, second = (rng.randrange(20, 400 if name == "long" else 150) for name in pair)
        wins = rng.random() < 1 / (1 + math.exp(-2 * (first - second) / (first + second)))
        votes.append(vote(number, *pair, "a" if wins else "b", characters_a=first, characters_b=second))
    long, short = (found := standings_of(tmp_path, votes)).entries
    assert (long.submission_id, long.low > 1040) == ("long", True)
    assert [long.length_adjusted_rating, short.length_adjusted_rating] == pytest.approx([1000, 1000], abs=6)
    assert found.double_length.win_rate == pytest.approx(1 / (1 + math.exp(-2 / 3)), abs=0.01)
    assert (long.mean_characters, long.mean_seconds) == pytest.approx((210, 0.2), rel=0.02)


@pytest.mark.parametrize("opponents", [["good"], ["good", *(f"other{n}" for n in range(20))]])
def test_one_users_many_votes_decide_no_rank(tmp_path, opponents):
    def preferring(number, liked, other, user):
        return vote(number, *((liked, other, "a") if number % 2 else (other, liked, "b")), user=user)

    honest = [preferring(n, "good", "bad", user=n + 2) for n in range(12)]
    flood = [preferring(n, "bad", opponents[n % len(opponents)], user=1) for n in range(100, 3100)]
    found = by_name(standings_of(tmp_path, honest + flood, incumbent="good@r"))
    assert found["good"].rating > found["bad"].rating and found["bad"].battles == 3012
    assert found["bad"].against_incumbent == Duel(wins=1, losses=12)


def test_a_model_that_always_wins_has_a_finite_rating_and_a_wide_interval(tmp_path):
    votes = [vote(n, *(("a", "b", "a") if n % 2 else ("b", "a", "b"))) for n in range(4)]
    best, worst, new = standings_of(tmp_path, [*votes], live=["new@r"]).entries
    assert 1100 < best.rating < 1400 and best.low < worst.high
    assert (new.submission_id, new.rating, new.battles) == ("new", None, 0)


def test_beyond_the_limit_the_live_and_the_latest_are_rated(tmp_path, monkeypatch):
    monkeypatch.setattr(standings, "MAX_RATED", 3)
    votes = [vote(1, "old", "live", "a"), vote(2, "live", "older", "a"), vote(3, "x", "y", "a")]
    found = standings_of(tmp_path, votes, live=["live@r"])
    assert (set(by_name(found)), found.unrated) == ({"live", "x", "y"}, 2)


def test_the_intervals_cover_known_strengths_under_chosen_pairs_and_a_position_bias():
    assert 0.93 <= simulation.coverage(simulation.field(20), range(40), 3000) <= 0.97


def test_an_equal_newcomer_seldom_wins_however_often_it_is_looked_at():
    assert np.mean([bool(simulation.votes_until_promotion(0, seed, 1000)) for seed in range(500)]) <= 0.05
    assert all(simulation.votes_until_promotion(0.4, seed, 2000) for seed in range(50))
    assert not Duel(wins=0, losses=10**7).is_won and Duel(wins=10**7).is_won and not Duel(ties=10**7).is_won


@pytest.mark.slow
def test_the_best_is_found_with_at_most_half_the_votes_of_uniform_pairs():
    strengths = simulation.field(100)
    chosen = simulation.votes_to_find_the_best(strengths, range(20), 1000)
    assert chosen <= simulation.votes_to_find_the_best(strengths, range(20), 1000, is_uniform=True) / 2


def test_a_newcomer_comes_first_and_each_side_is_as_likely():
    season = simulation.Season(simulation.field(30), seed=3).play(5000)
    pairs = [season.matchmaker.pair([*season.names, "new"], incumbent=15) for _ in range(1000)]
    assert sum(30 in pair for pair in pairs) > 600 and all(first != second for first, second in pairs)
    assert sum(pair[0] == 30 for pair in pairs) == pytest.approx(sum(pair[1] == 30 for pair in pairs), rel=0.2)
    assert sorted(Matchmaker(random.Random(0)).pair(["a", "b"])) == [0, 1]
