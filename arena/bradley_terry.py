"""Fits Bradley-Terry strengths, with terms for the first position and, if asked, for the longer reply."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Ratings are on Elo's scale: 400 points are odds of 10 to 1, and the mean is 1000.
POINTS_PER_LOGIT, MEAN_RATING = 400 / math.log(10), 1000
Z_95 = 1.959964

# A weak normal prior keeps the strength of a model that has won every battle finite.
_PRIOR_PRECISION = 0.25
_MAX_STEPS, _MAX_STEP_LOGITS, _TOLERANCE = 100, 2.0, 1e-3
_MIN_DISPERSION = 0.25


@dataclass(frozen=True)
class PairTotals:
    """The weighted sums of the votes on each ordered pair of models.

    A vote's score is 1 if the first reply won. Its length gap is the difference of the replies' lengths over their sum.
    """

    first: NDArray[np.int32]
    second: NDArray[np.int32]
    weight: Floats
    score: Floats
    ties: Floats
    gap: Floats
    gap_squared: Floats
    gap_score: Floats


@dataclass(frozen=True)
class Effect:
    """How often a reply with some advantage wins against an equal model's, with a 95% interval."""

    win_rate: float
    low: float
    high: float


@dataclass(frozen=True)
class Fit:
    # The strengths in logits, whose mean is 0, and then the effects of the first position and of the length gap.
    values: Floats
    errors: Floats

    @property
    def ratings(self) -> Floats:
        return MEAN_RATING + POINTS_PER_LOGIT * self.values[:-2]

    @property
    def margins(self) -> Floats:
        """Half the width of each rating's 95% interval."""
        return Z_95 * POINTS_PER_LOGIT * self.errors[:-2]

    @property
    def first_position(self) -> Effect:
        return self._effect(-2, 1)

    @property
    def double_length(self) -> Effect:
        return self._effect(-1, (2 - 1) / (2 + 1))

    def _effect(self, index: int, amount: float) -> Effect:
        logits = amount * (self.values[index] + np.array([0, -Z_95, Z_95]) * self.errors[index])
        return Effect(*(1 / (1 + np.exp(-logits))).tolist())


def fit(totals: PairTotals, models: int, *, with_length: bool = False, start: Fit | None = None) -> Fit:
    """Maximizes the posterior by Newton's method."""
    values = start.values.copy() if start else np.zeros(models + 2)
    # Two points with the same mean and variance stand for each pair's gaps, so the work does not grow with the votes.
    mean = totals.gap / totals.weight
    spread = np.sqrt(np.maximum(totals.gap_squared / totals.weight - mean**2, 0))
    points = [mean - spread, mean + spread] if with_length else [np.zeros(1)]
    for _ in range(_MAX_STEPS):
        gradient, information = _derivatives(totals, values, points)
        step = np.linalg.solve(information, gradient)
        largest = np.abs(step).max()
        values += step * min(1, _MAX_STEP_LOGITS / (largest or 1))
        if largest < _TOLERANCE:
            break
    # A tie varies less than a win or a loss does, so many ties narrow the intervals.
    dispersion = max(_MIN_DISPERSION, 1 - totals.ties.sum() / 4 / (information[-2, -2] + 1))
    covariance = np.linalg.inv(information)
    # The curvature overstates the precision where each parameter has few votes. This is the usual correction for the
    # degrees of freedom, counting only those that the votes, and not the prior, have decided.
    dispersion *= 1 + (len(values) - _PRIOR_PRECISION * covariance.trace()) / max(totals.weight.sum(), 1)
    variances, strengths = covariance.diagonal().copy(), covariance[:-2, :-2]
    variances[:-2] += strengths.mean() - 2 * strengths.mean(axis=1)  # of each strength less the mean of all
    return Fit(values, np.sqrt(dispersion * variances))


def _derivatives(totals: PairTotals, values: Floats, points: list[Floats]) -> tuple[Floats, Floats]:
    """Returns the log-posterior's gradient, and its negated Hessian."""
    first, second, size = totals.first, totals.second, len(values)

    def by_model(amounts: Floats) -> Floats:
        return np.asarray(np.bincount(first, amounts, size) - np.bincount(second, amounts, size))

    logits, weight = values[first] - values[second] + values[-2], totals.weight / len(points)
    residual, curvature, gap_curvature = totals.score.copy(), np.zeros(len(first)), np.zeros(len(first))
    length_gradient, length_curvature = totals.gap_score.sum() if len(points) > 1 else 0.0, 0.0
    for gap in points:
        probability = 1 / (1 + np.exp(-logits - values[-1] * gap))
        expected = weight * probability
        variance = expected * (1 - probability)
        residual -= expected
        curvature += variance
        gap_curvature += variance * gap
        length_gradient -= (expected * gap).sum()
        length_curvature += (variance * gap * gap).sum()

    gradient = by_model(residual)
    gradient[-2:] = residual.sum(), length_gradient
    shared = np.bincount(first.astype(np.int64) * size + second, curvature, size * size).reshape(size, size)
    shared = shared + shared.T
    information = np.diag(shared.sum(axis=1)) - shared
    information[-2, :] = information[:, -2] = by_model(curvature)
    information[-1, :] = information[:, -1] = by_model(gap_curvature)
    information[-2:, -2:] = [[curvature.sum(), gap_curvature.sum()], [gap_curvature.sum(), length_curvature]]
    information[np.diag_indices(size)] += _PRIOR_PRECISION
    return gradient - _PRIOR_PRECISION * values, information
