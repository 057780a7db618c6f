"""Chooses the two contestants of a battle, by rough running estimates of their strengths.

The estimates steer only the pairing. The leaderboard is fitted to the stored votes, and does not depend on them.
"""

import math
import random
from collections.abc import Sequence

from pydantic import BaseModel

# Strengths are in logits, and a newcomer's is normal with this precision.
_PRIOR_PRECISION = 1.0
# These fractions of the battles are between two that may be the best, and between one of those and the incumbent.
# The rest go to those of whom least is known, against anyone. Opponents of the same estimated strength would stretch
# the fitted scale, and the intervals would cover the truth only 87% of the time.
_CONTENDERS, _CHALLENGES = 0.15, 0.15


class Evidence(BaseModel):
    """What votes have said of each model: a precision, and that times a mean. That of several replicas adds up."""

    models: dict[str, tuple[float, float]] = {}

    def add(self, model: str, precision: float, weighted_mean: float) -> None:
        old_precision, old_mean = self.models.get(model, (0, 0))
        self.models[model] = old_precision + precision, old_mean + weighted_mean

    def merge(self, other: "Evidence") -> None:
        for model, figures in other.models.items():
            self.add(model, *figures)


class Matchmaker:
    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        # `unshared` is the part of `evidence` that the other replicas have not been given yet.
        self.evidence, self.unshared = Evidence(), Evidence()

    def estimate(self, model: str) -> tuple[float, float]:
        """Returns the mean and variance of the model's strength."""
        precision, weighted_mean = self.evidence.models.get(model, (0, 0))
        variance = 1 / (_PRIOR_PRECISION + precision)
        return weighted_mean * variance, variance

    def record(self, first: str, second: str, score: float) -> None:
        """Takes in a vote as Glicko does. `score` is 1 if the first has won, and 0.5 for a tie."""
        (first_mean, first_variance), (second_mean, second_variance) = self.estimate(first), self.estimate(second)
        damping = 1 / math.sqrt(1 + math.pi * (first_variance + second_variance) / 8)
        expected = (1 + math.tanh(damping * (first_mean - second_mean) / 2)) / 2
        precision, surprise = damping**2 * expected * (1 - expected), damping * (score - expected)
        for evidence in (self.evidence, self.unshared):
            evidence.add(first, precision, precision * first_mean + surprise)
            evidence.add(second, precision, precision * second_mean - surprise)

    def pair(self, models: Sequence[str], incumbent: int | None = None) -> list[int]:
        """Returns the indices of two of `models`, in random order."""
        estimates, mode = list(map(self.estimate, models)), self._rng.random()
        if mode < _CONTENDERS + _CHALLENGES:
            first = incumbent if incumbent is not None and mode < _CHALLENGES else self._draw_best(estimates)
            second = self._draw_best(estimates, without=first)
        else:
            [first] = self._rng.choices(range(len(models)), [variance**2 for _, variance in estimates])
            second = (first + self._rng.randrange(1, len(models))) % len(models)
        return self._rng.sample([first, second], 2)

    def _draw_best(self, estimates: list[tuple[float, float]], without: int = -1) -> int:
        """Returns an index with the probability that it is the best, as Thompson sampling does."""
        gauss = self._rng.gauss
        return max((gauss(mean, math.sqrt(var)), i) for i, (mean, var) in enumerate(estimates) if i != without)[1]
