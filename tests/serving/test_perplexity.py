"""`:score` and the likelihood of replies, on the real 135M beside transformers."""

import math

import pytest
import requests
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from checks.compare.statistics import kl_divergence
from checks.scoring_texts import DIALOGUES, PASSAGES
from submission.settings.serving import LOGPROB_HEADER
from tests.serving.conftest import SMOLLM2
from tests.serving.predictors import run_predictor


@pytest.fixture(scope="module")
def server(smollm2):
    config = {"formatter": {"chat_template": True}, "generation_params": {"max_input_tokens": 160}}
    with run_predictor("--model", smollm2("none"), **config) as running:
        yield running.wait_until_ready()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.fixture(scope="module")
def logprobs():
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).requires_grad_(False)
    return lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1)


def score(server, **request):
    return requests.post(f"{server.url}/v1/models/model:score", json=request, timeout=300)


def test_only_the_bots_words_count_and_by_their_bytes(server, tokenizer, logprobs):
    chat = DIALOGUES[1].model_dump()
    chat["chat_history"][1]["message"] = "C'est la très belle ville de Paris 🗼."
    messages, loss, size = [{"role": "system", "content": chat["memory"]}], 0, 0
    for turn in chat["chat_history"]:
        is_bot = turn["sender"] == chat["bot_name"]
        if is_bot:
            before = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            words = tokenizer.encode(turn["message"])
            loss -= logprobs(before + words)[len(before) - 1 : -1][range(len(words)), words].sum().item()
            size += len(turn["message"].encode())
        messages.append({"role": "assistant" if is_bot else "user", "content": turn["message"]})
    found = score(server, conversations=[chat]).json()
    assert found["whole"] and found["bits_per_byte"] == pytest.approx(loss / math.log(2) / size, rel=0.01)


def test_a_conversation_that_was_cut_says_so(server):
    chat = DIALOGUES[1].model_dump()
    chat["chat_history"] *= 5
    assert score(server, conversations=[chat]).json()["whole"] is False


def test_the_likeliest_tokens_give_most_of_the_divergence(server, tokenizer, logprobs):
    found = score(server, text=PASSAGES[0], top_logprobs=512, as_saved=True).json()
    assert found["ids"] == tokenizer.encode(PASSAGES[0])
    assert found["decoded"] == found["decoded_as_saved"] == PASSAGES[0]
    exact = logprobs(found["ids"])[:-1]
    other = (exact + 0.7 * torch.randn(exact.shape, generator=torch.Generator().manual_seed(0))).log_softmax(-1)
    ours = [{int(token): value for token, value in place.items()} for place in found["top_logprobs"]]
    theirs = [dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)) for top in (r.topk(512) for r in other)]
    whole = (exact.exp() * (exact - other)).sum(-1).mean().item()
    assert 0.85 * whole < kl_divergence(ours, theirs) < 1.01 * whole


def test_a_replys_likelihood_is_the_models_own_whatever_the_temperature(server, tokenizer, logprobs):
    prompt = "The capital of France is"
    answer = server.predict(prompt, temperature=2, top_k=1, best_of=1, max_tokens=4, ignore_eos=True)
    ids = tokenizer.encode(prompt + answer.json()["predictions"][0])
    total, tokens = answer.headers[LOGPROB_HEADER].split(";tokens=")
    assert (float(total), tokens) == (pytest.approx(logprobs(ids)[range(-5, -1), ids[-4:]].sum().item(), abs=0.02), "4")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "either text or conversations"),
        ({"text": "a b", "conversations": [{}]}, "either text or conversations"),
        ({"text": "word " * 200, "top_logprobs": 1024}, "at most 131,072"),
    ],
)
def test_refusals(server, body, words):
    answer = score(server, **body)
    assert answer.status_code == 400 and words in answer.json()["error"]
