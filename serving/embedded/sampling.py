"""A candidate's next token, by vLLM's definitions and in its order: penalties, temperature, min_p, top_k, top_p."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from serving.asking import Place
from serving.checkpoint import Floats
from serving.engine import Job
from serving.errors import BrokenModelError
from serving.hardware import have_kernels

_BUCKETS = 1024
# A logit that an absurd penalty has blown up stays finite through the steps that follow.
_HUGE = 1e30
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


def logprobs_of(logits: Floats, token: int, count: int) -> Place:
    """Of `token`, and of the `count` likeliest."""
    count = min(count, len(logits))
    tokens = [token, *(np.argpartition(logits, -count)[-count:].tolist() if count else ())]
    return dict(zip(tokens, (logits[tokens].astype(float) - log_sum_exp(logits)).tolist(), strict=True))


class Sampler:
    """For one candidate. Each has its own random stream, so none depends on when the others finish."""

    def __init__(self, job: Job, number: int, enders: Sequence[int] = ()) -> None:
        """`enders` are the tokens that `min_tokens` keeps out."""
        self._job, self._params, self._temperature, self._enders = job, job.params, job.temperature, enders
        self._random = np.random.default_rng(None if job.params.seed is None else [job.params.seed, number])
        self.ids: list[int] = []
        self.places: list[Place] = []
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
        if self._job.likeliest is not None:
            self.places.append(logprobs_of(logits, token, self._job.likeliest))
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
        """Only the repetition penalty counts the prompt's tokens."""
        params, is_early = self._params, len(self.ids) < self._job.min_tokens
        presence, frequency, repetition = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
        if not (presence or frequency or repetition != 1 or is_early):
            return logits
        logits = logits.copy()
        if repetition != 1:
            seen = np.append(self._in_prompt, np.array(self.ids, np.intp))
            values = logits[seen].astype(np.float64)
            with np.errstate(over="ignore"):
                logits[seen] = np.where(values > 0, values / repetition, values * repetition).clip(-_HUGE, _HUGE)
        if self.ids and (presence or frequency):
            counts = Counter(self.ids)
            logits[list(counts)] -= presence + frequency * np.array(list(counts.values()), np.float32)
        if is_early:
            logits[[token for token in self._enders if token < len(logits)]] = -np.inf
        return logits

    @cached_property
    def _in_prompt(self) -> NDArray[np.intp]:
        return np.unique(np.array(self._job.prompt, np.intp))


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
