"""Simulated voters with known strengths, for the tests and the benchmark of the arena's statistics."""

import math
import random
from statistics import NormalDist

import numpy as np

from arena.bradley_terry import PairTotals, fit
from arena.duels import Duel
from arena.pairing import Matchmaker

# The first reply wins 57% of the battles between equals.
POSITION_BIAS = 0.3


def field(size=100, spread=0.5):
    """Returns strengths in logits, at the quantiles of a normal distribution. The last is the best."""
    return np.array([NormalDist(0, spread).inv_cdf((index + 0.5) / size) for index in range(size)])


def first_wins(rng, first, second):
    return rng.random() < 1 / (1 + math.exp(second - first - POSITION_BIAS))


class Season:
    """Votes on the pairs of the router's matchmaker, or on uniform ones. The middle entrant is the incumbent."""

    def __init__(self, strengths, seed, is_uniform=False):
        self.strengths, self.rng, size = strengths.tolist(), random.Random(seed), len(strengths)
        self.matchmaker, self.names = None if is_uniform else Matchmaker(self.rng), list(map(str, range(size)))
        self.battles, self.wins = np.zeros((size, size)), np.zeros((size, size))

    def play(self, votes):
        matchmaker, size = self.matchmaker, len(self.names)
        for _ in range(votes):
            first, second = matchmaker.pair(self.names, size // 2) if matchmaker else self.rng.sample(range(size), 2)
            score = first_wins(self.rng, self.strengths[first], self.strengths[second])
            self.battles[first, second] += 1
            self.wins[first, second] += score
            if matchmaker:
                matchmaker.record(self.names[first], self.names[second], score)
        return self

    def fit(self):
        pairs = np.nonzero(self.battles)
        none = np.zeros(len(pairs[0]))
        return fit(PairTotals(*pairs, self.battles[pairs], self.wins[pairs], none, none, none, none), len(self.names))


def coverage(strengths, seeds, votes, is_uniform=False):
    """Returns the share of the 95% intervals that hold the true strength."""
    fits = (Season(strengths, seed, is_uniform).play(votes).fit() for seed in seeds)
    return np.mean([np.abs(each.ratings - 1000 - strengths * 400 / math.log(10)) <= each.margins for each in fits])


def votes_to_find_the_best(strengths, seeds, step, is_uniform=False, confidence=0.9):
    """Returns the number of votes after which the best has the highest rating in `confidence` of the seasons."""
    seasons, votes = [Season(strengths, seed, is_uniform) for seed in seeds], 0
    while True:
        votes += step
        if np.mean([each.play(step).fit().ratings.argmax() == strengths.argmax() for each in seasons]) >= confidence:
            return votes


def votes_until_promotion(advantage, seed, votes):
    """Looks at the test after every vote. Returns None if the newcomer never passes it."""
    rng, wins = random.Random(seed), 0
    for count in range(1, votes + 1):
        has_won = first_wins(rng, advantage, 0) if rng.random() < 0.5 else not first_wins(rng, 0, advantage)
        wins += has_won
        # The evidence rises only with a win, and cannot be enough while the lead is this small.
        if has_won and (2 * wins - count) ** 2 > 4 * count and Duel(wins, count - wins).is_won:
            return count
    return None


def recorded_votes(seed=7, size=12, count=6000):
    """Returns votes with ties and no position bias, which `arena-rank` has no term for."""
    rng, strengths = random.Random(seed), field(size, 0.7)
    for number in range(count):
        first, second = rng.sample(range(size), 2)
        chance = 1 / (1 + math.exp(strengths[second] - strengths[first]))
        tie, draw = 0.8 * chance * (1 - chance), rng.random()
        winner = "tie" if draw < tie else "model_a" if draw < chance + tie / 2 else "model_b"
        yield {"id": number, "model_a": f"m{first:02}@r", "model_b": f"m{second:02}@r", "winner": winner}
