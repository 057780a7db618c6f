"""Token sampling with vLLM's definitions and order: penalties, temperature, min_p, top_k, top_p."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from serving.artifacts.checkpoint import Floats
from serving.datatypes import TokenLogprobs
from serving.engines.base import GenerationRequest
from serving.engines.hardware import has_cpu_kernels
from serving.errors import BrokenModelError

_BUCKETS = 1024  # `_top_indices` first splits the values into this many groups
# Penalized logits are clipped to this, so that they stay finite under an extreme penalty.
_MAX_LOGIT = 1e30
# With top_p alone, only this many top tokens are sorted, provided that they hold enough probability.
_TYPICAL_NUCLEUS_SIZE = 512


def portable_log_sum_exp(logits: Floats) -> float:
    peak = float(logits.max())
    if not math.isfinite(peak):
        return math.nan
    # Far below the peak, exp would produce denormal numbers, which are slow and add nothing.
    return peak + math.log(np.exp(np.maximum(logits - peak, -60)).sum())


# The normalizer that log-softmax subtracts from a row of logits.
log_sum_exp: Callable[[Floats], float] = portable_log_sum_exp
if has_cpu_kernels():
    from serving import _kernels

    log_sum_exp = _kernels.log_sum_exp


def token_logprobs(logits: Floats, token: int, count: int) -> TokenLogprobs:
    """Returns the log-probabilities of `token` and of the `count` most likely tokens."""
    count = min(count, len(logits))
    tokens = [token, *(np.argpartition(logits, -count)[-count:].tolist() if count else ())]
    return dict(zip(tokens, (logits[tokens].astype(float) - log_sum_exp(logits)).tolist(), strict=True))


class Sampler:
    """Samples one candidate's tokens from its own random stream, so that other candidates cannot affect them."""

    def __init__(self, request: GenerationRequest, index: int, stop_ids: Sequence[int] = ()) -> None:
        """Starts candidate number `index`. `stop_ids` are masked until it has `min_tokens` tokens."""
        self._request, self._stop_ids = request, stop_ids
        self._random = np.random.default_rng(None if request.params.seed is None else [request.params.seed, index])
        self.ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.cumulative_logprob = 0.0

    def sample(self, logits: Floats) -> int:
        normalizer = log_sum_exp(logits)
        if not math.isfinite(normalizer):
            raise BrokenModelError
        tokens, weights = self.distribution(logits)
        bounds = np.cumsum(weights, dtype=np.float64)
        token = int(tokens[min(int(bounds.searchsorted(self._random.random() * bounds[-1], "right")), len(tokens) - 1)])
        self.ids.append(token)
        self.cumulative_logprob += float(logits[token]) - normalizer
        if self._request.top_logprobs is not None:
            self.logprobs.append(token_logprobs(logits, token, self._request.top_logprobs))
        return token

    def distribution(self, logits: Floats) -> tuple[NDArray[np.intp], Floats]:
        """Returns the tokens that may come next, and weights proportional to their probabilities."""
        params = self._request.params
        logits = self._apply_penalties(logits)
        if not self._request.temperature:
            return logits.argmax(0, keepdims=True), np.ones(1, np.float32)
        # min_p and top_k each keep what is above a threshold, so taking top_k first changes nothing but the cost.
        tokens = _top_indices(logits, params.top_k) if 0 < params.top_k < len(logits) else np.arange(len(logits))
        kept = logits[tokens]
        weights = np.exp((kept - kept.max()) * np.float32(1 / self._request.temperature))
        if params.min_p:
            likely = weights >= params.min_p
            tokens, weights = tokens[likely], weights[likely]
        if params.top_p < 1:
            nucleus = _nucleus(weights, params.top_p)
            tokens, weights = tokens[nucleus], weights[nucleus]
        return tokens, weights

    def _apply_penalties(self, logits: Floats) -> Floats:
        """Applies the penalties and the `min_tokens` mask. Only the repetition penalty counts the prompt's tokens."""
        params, below_min_tokens = self._request.params, len(self.ids) < self._request.min_tokens
        presence, frequency, repetition = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
        if not (presence or frequency or repetition != 1 or below_min_tokens):
            return logits
        logits = logits.copy()
        if repetition != 1:
            seen = np.append(self._prompt_tokens, np.array(self.ids, np.intp))
            raw = logits[seen].astype(np.float64)
            with np.errstate(over="ignore"):
                logits[seen] = np.where(raw > 0, raw / repetition, raw * repetition).clip(-_MAX_LOGIT, _MAX_LOGIT)
        if self.ids and (presence or frequency):
            counts = Counter(self.ids)
            logits[list(counts)] -= presence + frequency * np.array(list(counts.values()), np.float32)
        if below_min_tokens:
            logits[[token for token in self._stop_ids if token < len(logits)]] = -np.inf
        return logits

    @cached_property
    def _prompt_tokens(self) -> NDArray[np.intp]:
        return np.unique(np.array(self._request.prompt, np.intp))


def _top_indices(values: Floats, count: int) -> NDArray[np.intp]:
    """Returns the indices of the `count` largest values, and of any that tie with the smallest of them."""
    indices = None
    if count <= _BUCKETS <= len(values):
        # At least `count` values reach the count-th largest of the buckets' maxima, and few more do.
        maxima = values[: len(values) // _BUCKETS * _BUCKETS].reshape(-1, _BUCKETS).max(axis=0)
        indices = np.flatnonzero(values >= np.partition(maxima, -count)[-count])
        values = values[indices]
    chosen = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return chosen if indices is None else indices[chosen]


def _nucleus(weights: Floats, share: float) -> NDArray[np.intp]:
    """Returns the smallest set of indices whose weights sum to `share` of the total."""
    needed = share * weights.sum(dtype=np.float64)
    indices = _top_indices(weights, min(_TYPICAL_NUCLEUS_SIZE, len(weights)))
    if weights[indices].sum(dtype=np.float64) < needed:
        indices = np.arange(len(weights))
    indices = indices[np.argsort(-weights[indices])]
    return indices[: np.cumsum(weights[indices], dtype=np.float64).searchsorted(needed) + 1]
