from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serving.engines.base import GenerationRequest
from serving.engines.embedded.sampling import Sampler, log_sum_exp, portable_log_sum_exp
from serving.errors import BrokenModelError
from submission.spec import GenerationParams


def sampler(number=0, **params):
    return Sampler(GenerationRequest([1, 1, 1], GenerationParams(**{"top_k": 0, "seed": 0} | params)), number)


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def reference_distribution(logits, generated, params):
    """vLLM's steps, one after the other, each on the whole vocabulary."""
    counts = np.bincount(generated, minlength=len(logits))
    seen, penalty = (counts > 0) | (np.arange(len(logits)) == 1), params["repetition_penalty"]
    logits = logits * np.where(seen, np.where(logits > 0, 1 / penalty, penalty), 1)
    logits = logits.astype(float) - params["frequency_penalty"] * counts - params["presence_penalty"] * (counts > 0)
    logits /= params["temperature"]
    logits[softmax(logits) < params["min_p"] * softmax(logits).max()] = -np.inf
    if 0 < params["top_k"] < len(logits):
        logits[logits < np.sort(logits)[-params["top_k"]]] = -np.inf
    rising = np.argsort(logits)
    logits[rising[:-1][softmax(logits)[rising].cumsum()[:-1] <= 1 - params["top_p"]]] = -np.inf
    return softmax(logits)


@settings(max_examples=200)
@given(
    st.sampled_from([5, 300, 5000]),
    st.integers(0, 1000),
    st.fixed_dictionaries(
        {
            "temperature": st.sampled_from([0.05, 0.7, 1.0, 3.0]),
            "top_k": st.sampled_from([-1, 0, 1, 3, 40, 2000, 10**6]),
            "top_p": st.sampled_from([0.01, 0.5, 0.95, 1.0]),
            "min_p": st.sampled_from([0.0, 0.05, 0.5]),
            "presence_penalty": st.sampled_from([-2.0, 0.0, 0.6]),
            "repetition_penalty": st.sampled_from([0.5, 1.0, 1.3]),
            "frequency_penalty": st.sampled_from([-0.5, 0.0, 2.0]),
        }
    ),
)
def test_the_distribution_is_vllms(size, seed, params):
    logits = np.random.default_rng(seed).normal(0, 2, size).astype(np.float32)
    subject, original = sampler(**params), logits.copy()
    subject.ids = [int(logits.argmax())] * 2 + [0]
    tokens, weights = subject.distribution(logits)
    probabilities = np.bincount(tokens, weights / weights.sum(), size)
    np.testing.assert_allclose(probabilities, reference_distribution(original, subject.ids, params), atol=1e-4)
    assert np.array_equal(logits, original)


def test_draws_follow_the_distribution():
    subject, logits = sampler(), np.log(np.float32([0.5, 0.3, 0.2]))
    counts = Counter(subject.sample(logits) for _ in range(4000))
    assert [counts[token] / 4000 for token in range(3)] == pytest.approx([0.5, 0.3, 0.2], abs=0.025)


def test_top_k_keeps_ties():
    assert sampler(top_k=2).distribution(np.float32([3, 1, 2, 2]))[0].tolist() == [0, 2, 3]


def test_greedy_takes_penalties_into_account_but_its_score_does_not():
    subject, logits = sampler(temperature=0, presence_penalty=1), np.log(np.float32([0.5, 0.3, 0.2]))
    assert [subject.sample(logits) for _ in range(4)] == [0, 1, 2, 0]
    assert subject.cumulative_logprob == pytest.approx(np.log(0.5 * 0.3 * 0.2 * 0.5))


def test_each_candidate_has_a_stream_of_its_own():
    def draws(number):
        subject = sampler(number)
        return [subject.sample(np.zeros(100, np.float32)) for _ in range(5)]

    assert draws(0) == draws(0) != draws(1)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_an_error(value):
    with pytest.raises(BrokenModelError):
        sampler().sample(np.float32([1, value, 2]))


@pytest.mark.parametrize("function", [log_sum_exp, portable_log_sum_exp], ids=["in use", "portable"])
@pytest.mark.parametrize("size", [2, 8, 21, 50_257])
def test_log_sum_exp(function, size):
    logits = np.random.default_rng(0).normal(100, 4, size).astype(np.float32)
    logits[1] = -np.inf
    assert function(logits) == pytest.approx(np.logaddexp.reduce(logits.astype(float)), abs=1e-4)
    for index in (0, size // 2, size - 1):
        for value in (np.nan, np.inf):
            assert np.isnan(function(np.where(np.arange(size) == index, np.float32(value), logits)))


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_an_absurd_repetition_penalty_still_draws_a_token(penalty):
    tokens, weights = sampler(repetition_penalty=penalty).distribution(np.float32([0.5, 2, -1]))
    assert np.isfinite(weights).all() and (weights[tokens == 1] > 0.2).all()
