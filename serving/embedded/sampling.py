"""A candidate's next token, by vLLM's definitions and in its order: penalties, temperature, min_p, top_k, top_p."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from serving.checkpoint import Floats
from serving.engine import Job
from serving.errors import BrokenModelError
from serving.hardware import have_kernels

_BUCKETS = 1024
# With top_p alone, only this many of the likeliest tokens are sorted, if they hold enough probability.
_USUAL_NUCLEUS = 512


def portable_log_sum_exp(logits: Floats) -> float:
    peak = float(logits.max())
    if not math.isfinite(peak):
        return math.nan
    # Far below the peak, exp would produce denormal numbers, which are slow and add nothing.
    return peak + math.log(np.exp(np.maximum(logits - peak, -60)).sum())


# What log-softmax subtracts from one row of logits.
log_sum_exp: Callable[[Floats], float] = portable_log_sum_exp
if have_kernels():
    from serving import _kernels

    log_sum_exp = _kernels.log_sum_exp


def logprobs_of(logits: Floats, token: int, count: int) -> dict[int, float]:
    """Of `token`, and of the `count` likeliest."""
    count = min(count, len(logits))
    tokens = [token, *(np.argpartition(logits, -count)[-count:].tolist() if count else ())]
    return dict(zip(tokens, (logits[tokens].astype(float) - log_sum_exp(logits)).tolist(), strict=True))


class Sampler:
    """For one candidate. Each has its own random stream, so none depends on when the others finish."""

    def __init__(self, job: Job, number: int) -> None:
        self._params, self._temperature = job.params, job.temperature
        self._random = np.random.default_rng(None if job.params.seed is None else [job.params.seed, number])
        self.ids: list[int] = []
        self.logprob = 0.0

    def draw(self, logits: Floats) -> int:
        normalizer = log_sum_exp(logits)
        if not math.isfinite(normalizer):
            raise BrokenModelError
        tokens, weights = self.distribution(logits)
        bounds = np.cumsum(weights, dtype=np.float64)
        token = int(tokens[min(int(bounds.searchsorted(self._random.random() * bounds[-1], "right")), len(tokens) - 1)])
        self.ids.append(token)
        self.logprob += float(logits[token]) - normalizer
        return token

    def distribution(self, logits: Floats) -> tuple[NDArray[np.intp], Floats]:
        """The tokens that may come next, and weights in proportion to their probabilities."""
        params = self._params
        logits = self._penalized(logits)
        if not self._temperature:
            return logits.argmax(0, keepdims=True), np.ones(1, np.float32)
        # min_p and top_k each keep what is above a threshold, so taking top_k first changes nothing but the cost.
        tokens = _top(logits, params.top_k) if 0 < params.top_k < len(logits) else np.arange(len(logits))
        kept = logits[tokens]
        weights = np.exp((kept - kept.max()) * np.float32(1 / self._temperature))
        if params.min_p:
            likely = weights >= params.min_p
            tokens, weights = tokens[likely], weights[likely]
        if params.top_p < 1:
            nucleus = _nucleus(weights, params.top_p)
            tokens, weights = tokens[nucleus], weights[nucleus]
        return tokens, weights

    def _penalized(self, logits: Floats) -> Floats:
        """Penalties count the reply's own tokens, not the prompt's."""
        presence, frequency = self._params.presence_penalty, self._params.frequency_penalty
        if not self.ids or not (presence or frequency):
            return logits
        counts = Counter(self.ids)
        logits = logits.copy()
        logits[list(counts)] -= presence + frequency * np.array(list(counts.values()), np.float32)
        return logits


def _top(values: Floats, count: int) -> NDArray[np.intp]:
    """The places of the `count` largest values, and of any that tie with the last."""
    places = None
    if count <= _BUCKETS <= len(values):
        # At least `count` values reach the count-th largest of the buckets' maxima, and few more do.
        maxima = values[: len(values) // _BUCKETS * _BUCKETS].reshape(-1, _BUCKETS).max(axis=0)
        places = np.flatnonzero(values >= np.partition(maxima, -count)[-count])
        values = values[places]
    chosen = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return chosen if places is None else places[chosen]


def _nucleus(weights: Floats, share: float) -> NDArray[np.intp]:
    """The fewest likeliest places that hold `share` of the weight."""
    needed = share * weights.sum(dtype=np.float64)
    places = _top(weights, min(_USUAL_NUCLEUS, len(weights)))
    if weights[places].sum(dtype=np.float64) < needed:
        places = np.arange(len(weights))
    places = places[np.argsort(-weights[places])]
    return places[: np.cumsum(weights[places], dtype=np.float64).searchsorted(needed) + 1]
