"""Win rates and how far they can be trusted, and how far two models' predictions lie apart."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np

# The chance that a comparison of equals names any winner.
RISK = 0.05
_RESAMPLES = 200_000
# Without them, three wins in three would be a certainty.
_DOUBT = (0.0, 0.0, 1.0, 1.0)
_TINY = 1e-9

# Each of the likeliest tokens, with its log-probability.
Place = dict[int, float]


def win_interval(outcomes: Sequence[float], pairs: int = 1) -> tuple[float, float]:
    """A paired bootstrap over the conversations, of which each is 1 for a win, 0.5 for a tie and 0 for a loss.

    It is wide enough for all of a comparison's `pairs` to hold together.
    """
    counts = Counter([*outcomes, *_DOUBT])
    values = sorted(counts)
    shares = [counts[value] / counts.total() for value in values]
    means = np.random.default_rng(0).multinomial(counts.total(), shares, _RESAMPLES) @ values / counts.total()
    tail, seen = RISK / pairs / 2, fmean(outcomes)
    low, high = np.quantile(means, tail, method="lower"), np.quantile(means, 1 - tail, method="higher")
    return min(float(low), seen), max(float(high), seen)


def agreement(first: Sequence[Place], second: Sequence[Place]) -> float:
    """The share of places at which both would choose the same token."""
    return fmean(_likeliest(ours) == _likeliest(theirs) for ours, theirs in zip(first, second, strict=True))


def divergence(first: Sequence[Place], second: Sequence[Place]) -> float:
    """KL(first ‖ second) in nats a token. Tokens that either leaves out count as one, so it is a lower bound."""
    return max(0.0, fmean(_divergence_at(ours, theirs) for ours, theirs in zip(first, second, strict=True)))


def _likeliest(place: Place) -> int:
    return max(place, key=lambda token: (place[token], -token), default=-1)


def _divergence_at(ours: Place, theirs: Place) -> float:
    shared = ours.keys() & theirs.keys()
    rest, their_rest = (max(_TINY, 1 - sum(math.exp(side[token]) for token in shared)) for side in (ours, theirs))
    listed = sum(math.exp(ours[token]) * (ours[token] - theirs[token]) for token in shared)
    return listed + rest * math.log(rest / their_rest)
