"""Requests as chat front ends and libraries send them, to a real predictor behind the local target's proxy."""

import importlib
import json

import openai
import pytest
import requests
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.serving.predictors import behind_proxy, run_predictor

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:deprecated")]

HELLO = [{"role": "user", "content": "hello"}]
TOOL = {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {"type": "object"}}}
PARAMS = {"best_of": 2, "max_output_tokens": 200, "max_input_tokens": 64, "stopping_words": [], "seed": 3}


@pytest.fixture(scope="module")
def folder(artifact):
    return artifact(profile="none")


@pytest.fixture(scope="module")
def url(folder, tmp_path_factory):
    with (
        run_predictor("--model", folder, name="acme-v1", generation_params=PARAMS) as server,
        behind_proxy(server.wait_until_ready("acme-v1").url, tmp_path_factory.mktemp("proxy")) as address,
    ):
        yield f"{address}/v1"


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        yield client


def reply_text(client, messages=HELLO, **more):
    return client.chat.completions.create(model="acme_v1", messages=messages, **more).choices[0].message.content


def test_the_id_names_the_model_as_its_name_does(client):
    assert [client.models.retrieve(name).id for name in ("acme-v1", "acme_v1")] == ["acme-v1", "acme_v1"]
    assert [model.id for model in client.models.list()] == ["acme-v1"]


def test_a_seed_of_minus_one_is_none_even_where_the_submission_has_one(client):
    assert reply_text(client) == reply_text(client)
    assert reply_text(client, seed=-1) != reply_text(client, seed=-1)


@pytest.mark.parametrize("choice", [{}, {"tool_choice": "auto"}, {"tool_choice": "none"}], ids=str)
def test_tools_that_are_only_offered_change_nothing(client, choice):
    assert reply_text(client, tools=[TOOL], **choice) == reply_text(client)


def test_langchain(client, url):
    from langchain_openai import ChatOpenAI, OpenAI

    options = {"base_url": url, "api_key": "unused", "model": "acme_v1", "temperature": 0, "max_retries": 0}
    chat, expected = (
        ChatOpenAI(**options, max_tokens=30, stream_usage=True),
        reply_text(client, temperature=0, max_tokens=30),
    )
    assert chat.invoke("hello").content == chat.bind_tools([TOOL]).invoke("hello").content == expected
    first, *rest = chat.stream("hello")
    whole = sum(rest, first)
    assert (whole.content, whole.usage_metadata) == (expected, chat.invoke("hello").usage_metadata)
    texts = [client.completions.create(model="acme-v1", prompt=text, temperature=0).choices[0].text for text in "ab"]
    assert OpenAI(**options).batch(["a", "b"]) == texts
    assert "".join(OpenAI(**options).stream("a")) == texts[0]
    with pytest.raises(openai.BadRequestError, match="forces a call of tools"):
        chat.bind_tools([TOOL], tool_choice="now").invoke("hello")


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm(client, url, provider, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or its import fetches a price list
    litellm = importlib.import_module("litellm")
    options = {"model": f"{provider}/acme_v1", "api_base": url, "api_key": "unused", "temperature": 0, "max_tokens": 30}
    expected = reply_text(client, temperature=0, max_tokens=30, extra_body={"repetition_penalty": 2})
    assert expected != reply_text(client, temperature=0, max_tokens=30)
    asked = options | {"messages": HELLO, "tools": [TOOL], "seed": -1, "repetition_penalty": 2}
    assert litellm.completion(**asked).choices[0].message.content == expected
    chunks = litellm.completion(**asked, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == expected
    with pytest.raises(litellm.NotFoundError, match="answers to acme-v1"):
        litellm.completion(**asked | {"model": f"{provider}/other"})


_SLIDERS = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "max_tokens": 300}
FRONT_ENDS = {
    "SillyTavern, a new chat with no greeting": (
        "chat/completions",
        {"messages": [{"role": "system", "content": "Be kind."}, {"role": "system", "content": "[Start a new Chat]"}]}
        | {"logit_bias": {}, "seed": -1, **_SLIDERS},
    ),
    "SillyTavern, text completion in a group": (
        "completions",
        {"prompt": "Ann:", "stop": [f"\nMember {n}:" for n in range(30)], "top_k": 0, "min_p": 0, "n": 1, "best_of": 1}
        | {"repetition_penalty": 1.1, "min_tokens": 0, "ignore_eos": False, "skip_special_tokens": True, **_SLIDERS}
        | {"guided_json": {}, "spaces_between_special_tokens": True, "logprobs": 5},
    ),
    "Open WebUI": (
        "chat/completions",
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "hello"}]}], "tools": [TOOL], "min_p": 0.0}
        | {"stream_options": {"include_usage": True}, "reasoning_effort": "low", "repeat_last_n": 64, **_SLIDERS},
    ),
}


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_a_front_ends_request_gets_a_stream(url, name):
    path, body = FRONT_ENDS[name]
    reply = requests.post(f"{url}/{path}", json={"model": "acme-v1", "stream": True, **body}, timeout=120)
    *events, last = (line.removeprefix("data: ") for line in reply.text.splitlines() if line)
    assert (reply.headers["Content-Type"].partition(";")[0], last) == ("text/event-stream", "[DONE]")
    assert any(choice["finish_reason"] for event in events for choice in json.loads(event)["choices"])


def test_echo_gives_transformers_log_probabilities_for_texts_and_token_ids(client, folder):
    texts, tokenizer = ["tell me a story about the river", "good night"], AutoTokenizer.from_pretrained(folder)
    model, rows = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokenizer(texts).input_ids
    request = {"model": "acme-v1", "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    by_ids, by_text = (client.completions.create(prompt=each, **request).choices for each in (rows, texts))
    for ids, text, choice, other in zip(rows, texts, by_ids, by_text, strict=True):
        expected, found = model(torch.tensor([ids])).logits[0].log_softmax(-1), choice.logprobs
        chosen = [*expected[range(len(ids) - 1), ids[1:]].tolist(), expected[-1].max().item()]
        assert found.token_logprobs == [None, *(pytest.approx(value, abs=1e-3) for value in chosen)]
        best = [max(top.values()) for top in found.top_logprobs[1:]]
        assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-3)
        assert found.text_offset == [len("".join(found.tokens[:n])) for n in range(len(ids) + 1)]
        assert other.text.startswith(text) and other.logprobs.tokens == found.tokens


def test_echo_alone_logprobs_alone_and_no_reply(client):
    def choice(**more):
        return client.completions.create(model="acme-v1", prompt="good night", temperature=0, **more).choices[0]

    plain, scored = choice(max_tokens=4), choice(max_tokens=4, logprobs=0)
    assert (choice(max_tokens=4, echo=True).text, plain.logprobs) == ("good night" + plain.text, None)
    assert [len(top) for top in scored.logprobs.top_logprobs] == [1] * 4 and scored.text == plain.text
    alone, more = (choice(max_tokens=count, echo=True, logprobs=2) for count in (0, 1))
    assert (alone.text, alone.logprobs.tokens) == ("good night", more.logprobs.tokens[:-1])
    single = client.completions.create(model="acme-v1", prompt=[5], echo=True, logprobs=1, max_tokens=0)
    assert single.choices[0].logprobs.token_logprobs == [None]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt": [5] * 65, "echo": True}, "more than 64 tokens"),
        ({"prompt": "the river " * 99, "echo": True}, "raise the submission's max_input_tokens"),
        ({"prompt": [5, 10**30]}, "has the token id"),
        ({"prompt": [5, -1]}, "prompt[0][1]"),
        ({"prompt": [[]]}, "The prompt is empty"),
        ({"logprobs": 21}, "logprobs: Input should be less than or equal to 20"),
        ({"max_tokens": 0}, "only with echo"),
    ],
)
def test_a_text_completion_that_cannot_be_given_names_the_cause(client, change, cause):
    with pytest.raises(openai.BadRequestError) as failure:
        client.completions.create(**{"model": "acme-v1", "prompt": "a"} | change)
    assert cause in failure.value.body["message"]
