"""The test of whether one model beats another. It stays valid however often it is looked at.

The replies' order is random, so an equal model wins each decided battle with probability 1/2, whatever the position's
effect. The likelihood ratio of any better win rate is then a martingale, and so is a mean of such ratios. By Ville's
inequality it ever reaches 20 with a probability of at most 5%.
"""

import math
from dataclasses import dataclass

REQUIRED_EVIDENCE = 20
_WIN_RATES = (0.51, 0.52, 0.535, 0.55, 0.575, 0.6, 0.65, 0.7, 0.8, 0.9)
_MAX_LOG_RATIO = 50


@dataclass(frozen=True)
class Duel:
    """A model's battles against one other. Only each user's first counts, since a user's votes are not independent."""

    wins: int = 0
    losses: int = 0
    ties: int = 0

    @property
    def win_rate(self) -> float | None:
        """A tie counts as half a win."""
        battles = self.wins + self.losses + self.ties
        return (self.wins + self.ties / 2) / battles if battles else None

    @property
    def evidence(self) -> float:
        logs = (self.wins * math.log(2 * rate) + self.losses * math.log(2 - 2 * rate) for rate in _WIN_RATES)
        return sum(math.exp(min(each, _MAX_LOG_RATIO)) for each in logs) / len(_WIN_RATES)

    @property
    def is_won(self) -> bool:
        return self.evidence >= REQUIRED_EVIDENCE
