"""Confidence intervals for win rates, and distances between two models' token probabilities."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np

# The chance that a comparison of equally good submissions names any winner.
_SIGNIFICANCE = 0.05
_RESAMPLES = 200_000
# Two losses and two wins are added to each sample. Without them, three wins in three would be a certainty.
_PSEUDO_OUTCOMES = (0.0, 0.0, 1.0, 1.0)
_EPSILON = 1e-9

# The top token ids at one position of a text, with their log-probabilities.
TopLogprobs = dict[int, float]


def win_rate_interval(outcomes: Sequence[float], pair_count: int = 1) -> tuple[float, float]:
    """Returns a bootstrap interval for the win rate. An outcome is 1 for a win, 0.5 for a tie and 0 for a loss.

    The interval is widened (Bonferroni) so that the intervals of all `pair_count` pairs of submissions hold together.
    """
    counts = Counter([*outcomes, *_PSEUDO_OUTCOMES])
    values = sorted(counts)
    shares = [counts[value] / counts.total() for value in values]
    means = np.random.default_rng(0).multinomial(counts.total(), shares, _RESAMPLES) @ values / counts.total()
    tail, observed = _SIGNIFICANCE / pair_count / 2, fmean(outcomes)
    low, high = np.quantile(means, tail, method="lower"), np.quantile(means, 1 - tail, method="higher")
    return min(float(low), observed), max(float(high), observed)


def top1_agreement(first: Sequence[TopLogprobs], second: Sequence[TopLogprobs]) -> float:
    """Returns the share of positions at which both models have the same top token."""
    return fmean(_top_token(p) == _top_token(q) for p, q in zip(first, second, strict=True))


def kl_divergence(first: Sequence[TopLogprobs], second: Sequence[TopLogprobs]) -> float:
    """Returns a lower bound of KL(first ‖ second) in nats per token. Tokens that either omits are pooled as one."""
    return max(0.0, fmean(_divergence_at(p, q) for p, q in zip(first, second, strict=True)))


def _top_token(logprobs: TopLogprobs) -> int:
    return max(logprobs, key=lambda token: (logprobs[token], -token), default=-1)


def _divergence_at(p: TopLogprobs, q: TopLogprobs) -> float:
    shared = p.keys() & q.keys()
    p_rest, q_rest = (max(_EPSILON, 1 - sum(math.exp(side[token]) for token in shared)) for side in (p, q))
    listed = sum(math.exp(p[token]) * (p[token] - q[token]) for token in shared)
    return listed + p_rest * math.log(p_rest / q_rest)
