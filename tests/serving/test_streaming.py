"""Streams from a real predictor on each engine, through OpenAI's own client."""

import openai
import pytest

from checks.client import HttpEndpoint
from checks.stress.runner import run_gate
from serving.web.streaming import TextStream
from submission.settings.gate import Gate
from submission.spec import GenerationParams
from tests.serving.predictors import REAL_VLLM, run_predictor, stand_in_python
from tests.support.gates import TINY_GATE
from tests.support.minio import wait_until

pytestmark = pytest.mark.heavy

PARAMS = {"best_of": 2, "max_input_tokens": 128, "max_output_tokens": 24, "stopping_words": []}
STORY = [{"role": "user", "content": "Tell me a long story about a river."}]


@pytest.fixture(scope="module", params=["embedded", "stand-in", pytest.param("vllm", marks=pytest.mark.vllm)])
def server(request, smollm2, tmp_path_factory):
    python = REAL_VLLM if request.param == "vllm" else stand_in_python(tmp_path_factory.mktemp("vllm"))
    serving = {} if request.param == "embedded" else {"engine": "vllm", "vllm": {"python": python}}
    config = {"serving": serving, "formatter": {"chat_template": True}, "generation_params": PARAMS}
    with run_predictor("--model", smollm2("w8a8"), **config) as running:
        yield running.wait_until_ready()


@pytest.fixture
def chat(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield lambda messages=STORY, **more: client.chat.completions.create(model="model", messages=messages, **more)


def deltas(stream):
    return [chunk.choices[0].delta.content for chunk in stream if chunk.choices and chunk.choices[0].delta.content]


def test_one_candidate_comes_in_pieces_that_make_the_whole_reply(chat):
    whole = chat(temperature=0)
    chunks = list(chat(temperature=0, stream=True, stream_options={"include_usage": True}))
    assert len(deltas(chunks)) > 2 and "".join(deltas(chunks)) == whole.choices[0].message.content
    assert [chunk.choices[0].delta.role for chunk in chunks[:-1]].count("assistant") == 1
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage) == ("length", whole.usage)


def test_no_part_of_a_stop_word_is_sent_and_a_false_start_is(chat):
    whole = chat(temperature=0).choices[0].message.content
    word = whole[30:48]
    assert "".join(deltas(chat(temperature=0, stream=True, stop=[word]))) == whole[:30].strip()
    assert "".join(deltas(chat(temperature=0, stream=True, stop=[word + "never"]))) == whole


def test_characters_of_several_tokens_arrive_whole(chat):
    messages = [{"role": "user", "content": "Repeat this: 🦊🦊 こんにちは 🦊🦊 こんにちは"}]
    text = "".join(deltas(chat(messages, temperature=0, stream=True)))
    assert not text.isascii() and text == chat(messages, temperature=0).choices[0].message.content


def test_of_several_candidates_the_winner_is_sent_whole(chat):
    assert len(deltas(chat(stream=True))) == 1


def test_a_client_that_leaves_a_stream_frees_the_engine(server, chat):
    with chat(stream=True, temperature=0, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    wait_until(lambda: server.metric("slipway_requests_in_flight") == 0)
    assert chat(max_tokens=2, temperature=0).usage.completion_tokens == 2
    assert "Traceback" not in server.log


def test_the_gate_budgets_the_first_token(server):
    def verdict(seconds, **params):
        gate = Gate(**TINY_GATE, attempts=1, first_token={"p90": seconds})
        return run_gate(HttpEndpoint(f"{server.url}/v1/models/model:predict", None), gate, GenerationParams(**params))

    passed = verdict(120, best_of=1)
    assert passed.passed and passed.summary()["first_token"]["p90"] > 0 and "first token p90" in passed.text
    assert "The first token is too late" in verdict(1e-6, best_of=1).text
    assert verdict(1e-6, best_of=4).notes == ["Note: with best_of 4 nothing streams, so first_token is not judged."]


def test_a_model_that_outruns_its_reader_still_sends_each_piece(run):
    async def work(on_text):
        for text in ("a", "ab", "ab", "abc"):
            on_text(text)

    async def read():
        stream = TextStream(work, str)
        await stream.task
        return await stream.wait_for_text(), [piece async for piece in stream.deltas()], stream.take_unsent("abcd")

    assert run(read()) == (True, ["a", "b", "c"], "d")
