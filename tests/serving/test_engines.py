"""The contract of an engine. The same tests run on each, and hold for any model."""

import asyncio
import math
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from serving.artifacts.checkpoint import ArtifactCheckpoint
from serving.engines.base import GenerationRequest
from serving.engines.embedded.factory import open_decoder
from submission.prompts.tagged_text import TaggedText
from submission.settings.serving import EmbeddedSettings
from submission.spec import GenerationParams
from tests.serving.predictors import REAL_VLLM, loaded_predictor, needs_kernels, stand_in_python

STORY = "Tell me a story about the river and the forest. Once there was a"
QUESTION = "<|im_start|>user\nWhat is the capital of France? Answer in one word.<|im_end|>\n<|im_start|>assistant\n"


class EngineUnderTest:
    def __init__(self, run, predictor, folder, tolerance):
        self.run, self.engine, self.tokenizer = run, predictor.engine, predictor.tokenizer
        self.folder, self.tolerance = folder, tolerance

    def ids(self, text=STORY):
        return self.tokenizer.encode(TaggedText.trusted(text)).ids

    def job(self, prompt=STORY, ignore_eos=True, **params):
        defaults = {"best_of": 3, "max_output_tokens": 12, "stopping_words": (), "seed": 1}
        return GenerationRequest(self.ids(prompt), GenerationParams(**defaults | params), ignore_eos)

    def candidates(self, *arguments, **params):
        return self.run(self.engine.generate(self.job(*arguments, **params))).candidates

    def replies(self, *arguments, **params):
        return [candidate.reply for candidate in self.candidates(*arguments, **params)]

    def texts(self, *arguments, **params):
        return [reply.text for reply in self.replies(*arguments, **params)]

    def greedy(self, *arguments, **params):
        (reply,) = self.replies(*arguments, temperature=0, **params)
        return reply

    def logits(self, ids):
        """Returns the logits after each token, from the decoder that is tested against transformers."""
        decoder = open_decoder(EmbeddedSettings(), ArtifactCheckpoint(self.folder), len(ids))
        return decoder.prefill(decoder.new_cache(None, 0, len(ids)), 0, ids, "all")

    def reference(self, ids):
        logits = self.logits(ids)
        return logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("native", marks=needs_kernels),
        "torch",
        "stand-in",
        pytest.param("vllm", marks=pytest.mark.vllm),
    ],
)
def subject(request, run, artifact, smollm2, tmp_path_factory):
    serving = {
        "native": {},
        "torch": {"embedded": {"kernels": False, "threads": 1}},
        "stand-in": {"engine": "vllm", "vllm": {"python": stand_in_python(tmp_path_factory.mktemp("vllm"))}},
        "vllm": {"engine": "vllm", "vllm": {"python": REAL_VLLM}},
    }[request.param]
    # vLLM also rounds a w8a8 artifact's activations to 8 bits.
    folder, tolerance = (smollm2("w8a8"), 0.4) if request.param == "vllm" else (artifact(), 0.01)
    with loaded_predictor(run, folder, serving=serving, generation_params={"max_output_tokens": 512}) as predictor:
        yield EngineUnderTest(run, predictor, folder, tolerance)


def test_it_makes_best_of_different_candidates_of_at_most_the_length_asked(subject):
    replies = subject.replies(best_of=4)
    assert [(reply.tokens, reply.stopped) for reply in replies] == [(12, False)] * 4
    assert len({reply.text for reply in replies}) == 4
    assert not any("\ufffd" in reply.text for reply in replies)


def test_one_token_is_enough(subject):
    assert [reply.tokens for reply in subject.replies(max_output_tokens=1)] == [1, 1, 1]


def test_temperature_zero_makes_one_candidate_whatever_the_seed(subject):
    assert subject.greedy(seed=1) == subject.greedy(seed=2)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-6}], ids=str)
def test_each_filter_at_its_narrowest_is_greedy(subject, narrow):
    params = {"temperature": 2.0, "top_k": 0, "max_output_tokens": 4} | narrow
    assert set(subject.texts(**params)) == {subject.greedy(max_output_tokens=4).text}


@pytest.mark.parametrize(
    "extreme",
    [{"top_p": 1e-300}, {"repetition_penalty": 1e-300}, {"repetition_penalty": 1e300}, {"seed": 2**53 - 1}],
    ids=str,
)
def test_values_beyond_float32_still_give_tokens_of_the_vocabulary(subject, extreme):
    for candidate in subject.candidates(**{"temperature": 0.01, "top_k": 0} | extreme):
        assert len(candidate.ids) == 12 and max(candidate.ids) < subject.tokenizer.size
        assert math.isfinite(candidate.mean_logprob)


def test_more_log_probabilities_than_there_are_tokens_can_be_asked_for(subject):
    tops = subject.run(subject.engine.prompt_top_logprobs(subject.ids()[:3], 2 * subject.tokenizer.size))
    assert [0 < len(top) <= subject.tokenizer.size for top in tops] == [True, True]


def test_top_k_draws_from_the_likeliest(subject):
    top_logprobs = sorted(subject.reference(subject.ids())[-1])[-2:]
    drawn = subject.candidates(top_k=2, temperature=2.0, best_of=16, max_output_tokens=1)
    scores = sorted(candidate.mean_logprob for candidate in drawn)
    assert scores[0] < scores[-1]
    assert [scores[0], scores[-1]] == pytest.approx(top_logprobs, abs=subject.tolerance)


def test_a_seed_repeats_the_candidates(subject):
    first = subject.texts(seed=5, max_output_tokens=6)
    assert subject.texts(seed=5, max_output_tokens=6) == first
    assert subject.texts(seed=99, max_output_tokens=6) != first
    assert subject.texts(seed=None) != subject.texts(seed=None)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_negative_penalty_repeats_more_than_a_positive_one(subject, penalty):
    def variety(value):
        return len(set(subject.ids(subject.greedy(max_output_tokens=32, **{penalty: value}).text)))

    assert variety(-2) < variety(2)


def test_the_repetition_penalty_counts_the_prompt_as_transformers_does(subject):
    import torch
    from transformers import RepetitionPenaltyLogitsProcessor

    prompt, changed = subject.ids("the river the river the river the river the"), 0
    for penalty in (0.01, 50.0):
        job = replace(subject.job(temperature=0, max_output_tokens=1, repetition_penalty=penalty), prompt=prompt)
        ((token,),) = (one.ids for one in subject.run(subject.engine.generate(job)).candidates)
        logits = torch.tensor(subject.logits(prompt)[-1:])
        assert token == RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([prompt]), logits.clone()).argmax()
        changed += token != logits.argmax()
    assert changed


def test_min_tokens_keeps_out_the_end_of_text(subject):
    params = {"ignore_eos": False, "best_of": 16, "max_output_tokens": 100, "top_k": 0}
    assert min(reply.tokens for reply in subject.replies(QUESTION, **params)) <= 90
    assert min(reply.tokens for reply in subject.replies(QUESTION, min_tokens=90, **params)) > 90


def test_a_stop_word_counts_only_if_it_ends_after_min_tokens(subject):
    whole = subject.greedy(max_output_tokens=24)
    word = whole.text[-9:]
    last = subject.greedy(max_output_tokens=24, stopping_words=[word]).tokens
    assert subject.greedy(max_output_tokens=last, stopping_words=[word], min_tokens=last - 1).stopped
    kept = subject.greedy(max_output_tokens=last, stopping_words=[word], min_tokens=last)
    assert word in kept.text and not kept.stopped


def test_candidates_name_the_likeliest_tokens_before_any_penalty(subject):
    job = replace(subject.job(max_output_tokens=3, repetition_penalty=2, temperature=2), top_logprobs=5)
    for candidate in subject.run(subject.engine.generate(job)).candidates:
        rows = subject.reference([*job.prompt, *candidate.ids])[-4:-1]
        for token, top, row in zip(candidate.ids, candidate.logprobs, rows, strict=True):
            assert token in top and len(top) in (5, 6)
            assert fmean(abs(row[list(top)] - list(top.values()))) < 2 * subject.tolerance


@pytest.mark.parametrize("others", [0, 6])
def test_a_stop_word_ends_the_reply_across_tokens_and_is_not_shown(subject, others):
    whole = subject.greedy(max_output_tokens=24)
    starts = subject.tokenizer.encode(TaggedText.untrusted(whole.text)).starts
    seam = starts[len(starts) // 2]
    word = whole.text[seam - 2 : seam + 2]
    reply = subject.greedy(max_output_tokens=24, stopping_words=[*(f"never {n}" for n in range(others)), word])
    assert (reply.text, reply.stopped) == (whole.text[: whole.text.index(word)], True)
    assert reply.tokens < whole.tokens


def test_a_stop_word_matches_inside_a_special_token(subject):
    params = {"best_of": 16, "max_output_tokens": 48, "top_k": 0}
    free, stopped = subject.replies(QUESTION, **params), subject.replies(QUESTION, stopping_words=["<|"], **params)
    assert not any(reply.stopped for reply in free)
    assert any(reply.stopped for reply in stopped)
    assert not any("<|" in reply.text for reply in free + stopped)


def test_the_end_of_text_ends_a_candidate_and_the_others_go_on(subject):
    replies = subject.replies(QUESTION, ignore_eos=False, best_of=16, max_output_tokens=100, top_k=0)
    assert any(reply.stopped for reply in replies)
    assert len({reply.tokens for reply in replies}) > 1


def test_a_candidates_score_is_under_the_model_itself(subject):
    (candidate,) = subject.candidates(top_k=1, temperature=2.0, best_of=1, max_output_tokens=1)
    assert candidate.mean_logprob == pytest.approx(subject.reference(subject.ids())[-1].max(), abs=subject.tolerance)


def test_it_scores_a_text(subject):
    ids = subject.ids(STORY * 6)
    expected = subject.reference(ids)[range(len(ids) - 1), ids[1:]]
    logprobs = subject.run(subject.engine.prompt_logprobs(ids))
    assert len(logprobs) == len(expected)
    assert all(map(math.isfinite, logprobs))
    assert fmean(abs(logprobs - expected)) < subject.tolerance


def test_it_names_the_likeliest_tokens(subject):
    ids = subject.ids()
    positions = subject.run(subject.engine.prompt_top_logprobs(ids, 50))
    assert min(map(len, positions)) >= 50
    best = [max(top.values()) for top in positions]
    assert fmean(abs(best - subject.reference(ids)[:-1].max(axis=1))) < subject.tolerance


def test_calls_at_once_do_not_mix(subject):
    jobs = [subject.job(prompt, temperature=0, max_output_tokens=3) for prompt in (STORY, QUESTION, "The weather")]

    async def together():
        return await asyncio.gather(*map(subject.engine.generate, jobs))

    alone = [subject.run(subject.engine.generate(job)).candidates[0].reply for job in jobs]
    assert [generation.candidates[0].reply for generation in subject.run(together())] == alone


def test_it_works_on_after_a_cancelled_call(subject):
    expected = subject.greedy()

    async def abandon():
        call = asyncio.ensure_future(subject.engine.generate(subject.job(best_of=16, max_output_tokens=512)))
        await asyncio.sleep(0.02)
        call.cancel()
        await asyncio.wait([call])

    subject.run(abandon())
    assert subject.greedy() == expected
    assert subject.engine.failure_reason() is None
