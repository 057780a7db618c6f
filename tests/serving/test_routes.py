"""A real predictor, through the real kserve and openai clients and plain HTTP."""

import json
import re
import shutil
import socket

import kserve
import openai
import pytest
import requests
from transformers import AutoTokenizer

from serving.tokenizer import ModelTokenizer
from serving.web.openai import _ChatCompletionRequest
from submission.prompts.prompt import format_prompt
from submission.settings.serving import API_KEY_VARIABLE, REVISION_HEADER, ServingSettings
from submission.spec import Formatter
from tests.cli.chat_templates import THINKING
from tests.serving.predictors import run_predictor
from tests.serving.vocabularies import byte_level

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says the client of /v1/completions

KEY = "a-key-for-tests"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
CHAT = {
    "memory": "kind",
    "prompt": "a park",
    "chat_history": [{"sender": "Guest", "message": "tell me a {story}"}],
    "bot_name": "Guide",
    "user_name": "Guest",
}
MESSAGES = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def server(artifact):
    config = {
        "name": "acme-v1",
        "model_name": "acme_v1",
        "revision": "1a2b3c4d",
        "generation_params": {"best_of": 4, "max_output_tokens": 8, "max_input_tokens": 128, "stopping_words": []},
        "serving": {"aliases": ["chat"], "max_body_bytes": 100_000, "max_instances": 3, "max_messages": 1500},
    }
    with run_predictor("--model", artifact(), environment={API_KEY_VARIABLE: KEY}, **config) as running:
        yield running.wait_until_ready("acme-v1")


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def predict(server, *instances, **parameters):
    return server.predict(*instances, name="acme-v1", headers=AUTHORIZED, **parameters)


def post(server, path, data):
    return requests.post(server.url + path, data=data, headers=AUTHORIZED, timeout=120)


def test_a_prediction(server):
    response = predict(server, CHAT, ignore_eos=True)
    (prediction,) = response.json()["predictions"]
    assert prediction.pop("model_output")
    assert prediction["usage"].pop("prompt_tokens") > 20
    assert prediction == {
        "model_input": "Guide's Persona: kind\n####\na park\n<START>\nGuest: tell me a {story}\nGuide:",
        "reward_input": None,
        "model_name": "acme_v1",
        "usage": {"completion_tokens": 32},
    }
    timing = ", ".join(rf"{stage};dur=\d+\.\d" for stage in ("queue", "prefill", "decode", "reward"))
    assert re.fullmatch(timing, response.headers["Server-Timing"])


def test_candidates_are_listed_on_request_with_the_winner_first(server):
    for prediction in predict(server, CHAT, "a string", candidates=True, seed=1).json()["predictions"]:
        scores = [candidate["score"] for candidate in prediction["candidates"]]
        assert (len(scores), scores) == (4, sorted(scores, reverse=True))
        assert prediction["candidates"][0]["text"] == prediction["model_output"]


def test_a_string_is_a_finished_prompt_and_gets_a_string(server):
    (whole,) = predict(server, CHAT, seed=3).json()["predictions"]
    assert predict(server, whole["model_input"], seed=3).json() == {"predictions": [whole["model_output"]]}


def test_a_long_history_is_cut_to_the_window(server):
    history = [{"sender": "Guest", "message": f"message {number}"} for number in range(1500)]
    (prediction,) = predict(server, CHAT | {"chat_history": history}).json()["predictions"]
    assert 124 <= prediction["usage"]["prompt_tokens"] <= 128
    assert prediction["model_input"].endswith("Guest: message 1499\nGuide:")


def test_a_request_cannot_ask_for_a_longer_reply(server):
    (prediction,) = predict(server, CHAT, max_tokens=9999, best_of=1, ignore_eos=True).json()["predictions"]
    assert prediction["usage"]["completion_tokens"] == 8


def test_score(server):
    scored = post(server, "/v1/models/chat:score", json.dumps({"text": "the story of the river"})).json()
    assert scored["tokens"] == 5
    assert 50 < scored["perplexity"] < 5000
    assert post(server, "/v1/models/chat:score", '{"text": ""}').status_code == 400


@pytest.mark.parametrize("name", ["acme-v1", "chat"])
def test_the_kserve_client(server, run, name):
    async def use():
        client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v1", timeout=120))
        try:
            assert await client.is_server_live(server.url)
            assert await client.is_model_ready(server.url, name)
            return await client.infer(server.url, {"instances": [CHAT]}, name, headers=dict(AUTHORIZED))
        finally:
            await client.close()

    assert run(use())["predictions"][0]["model_name"] == "acme_v1"


def test_both_kinds_of_client_list_the_names(server, client):
    assert (
        server.get("/v1/models").json()["models"] == [model.id for model in client.models.list()] == ["acme-v1", "chat"]
    )


def test_a_chat_completion_goes_through_the_submissions_templates(server, client):
    messages = [
        {"role": "system", "content": "kind"},
        {"role": "assistant", "content": "hello", "name": "Guide"},
        {"role": "user", "content": [{"type": "text", "text": "a story"}]},
    ]
    completion = client.chat.completions.create(model="chat", messages=messages, seed=2)
    prompt = "Guide's Persona: kind\n####\nGuide: hello\nUser: a story\nGuide:"
    (expected,) = predict(server, prompt, seed=2, candidates=True).json()["predictions"]
    assert completion.choices[0].message.content == expected["model_output"].strip()
    assert completion.usage.total_tokens == sum(expected["usage"].values())


def test_a_chat_stream_carries_the_same_winner(client):
    request = {"model": "acme-v1", "messages": MESSAGES, "seed": 2, "max_completion_tokens": 5}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None, "length"]
    assert last.usage == whole.usage
    assert whole.usage.completion_tokens <= 20


def test_text_completions_give_the_n_best_of_each_prompt(server, client):
    request = {"model": "chat", "prompt": ["the river", "a story"], "n": 2, "seed": 4}
    predictions = predict(server, *request["prompt"], seed=4, candidates=True).json()["predictions"]
    expected = [candidate["text"] for one in predictions for candidate in one["candidates"][:2]]
    assert [choice.text for choice in client.completions.create(**request).choices] == expected
    streamed = [""] * 4
    for chunk in client.completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_a_requests_stop_word_applies(client):
    request = {"model": "chat", "prompt": "the river", "temperature": 0}
    whole = client.completions.create(**request).choices[0].text
    (choice,) = client.completions.create(**request, stop=whole[-1]).choices
    assert (choice.text, choice.finish_reason) == (whole[: whole.index(whole[-1])], "stop")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": "other"}, openai.NotFoundError, "answers to acme-v1, chat"),
        ({"n": 5}, openai.BadRequestError, "only 4 candidates"),
        ({"top_p": 7}, openai.BadRequestError, "top_p: Input should be less than or equal to 1"),
        (
            {"tools": [{"type": "function"}], "tool_choice": "required"},
            openai.BadRequestError,
            "forces a call of tools",
        ),
        ({"function_call": {"name": "now"}}, openai.BadRequestError, "function_call that forces"),
        ({"logprobs": True}, openai.BadRequestError, "does not support logprobs"),
        ({"extra_body": {"min_tokens": 9}}, openai.BadRequestError, "min_tokens is 9, but a reply has at most 8"),
        ({"extra_body": {"repetition_penalty": 0}}, openai.BadRequestError, "repetition_penalty: Input should be"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, openai.BadRequestError, "only text"),
        ({"messages": MESSAGES * 1501}, openai.BadRequestError, "1,501 messages"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, openai.AuthenticationError, "needs its API key"),
    ],
)
def test_the_openai_client_gets_errors_that_it_understands(client, change, error, message):
    with pytest.raises(error) as failure:
        client.chat.completions.create(**{"model": "chat", "messages": MESSAGES} | change)
    assert message in failure.value.body["message"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("", "Invalid JSON"),
        (b"\xff\xfe", "Invalid JSON"),
        ("[" * 5000, "Invalid JSON"),
        ('{"instances": ["\\ud800"]}', "Invalid JSON"),
        ("[]", "The body: Input should be an object"),
        ("{}", "instances: Field required"),
        ({"instances": []}, "at least 1 item"),
        ({"instances": [""]}, "The prompt is empty"),
        ({"instances": ["a"] * 4}, "instances: has 4 instances, and the limit is 3"),
        ({"instances": ["a", 7]}, "instances[1]: Input should be"),
        ({"instances": [{"chat_histroy": []}]}, "instances[0].chat_histroy: Extra inputs"),
        ({"instances": [{"chat_history": [{"sender": "a", "message": 1}]}]}, "instances[0].chat_history[0].message"),
        ({"instances": [{"chat_history": [0] * 1501}]}, "has 1,501 messages, and the limit is 1,500"),
        ({"instances": [{"bot_name": "🙂" * 200}]}, "leaves no room for a message"),
        ({"instances": ["a"], "parameters": {"best_of": 5}}, "makes at most 4"),
        ({"instances": ["a"], "parameters": {"temperature": -1}}, "temperature: Input should be greater"),
        ({"instances": ["a"], "parameters": {"stop": ""}}, "parameters.stop[0]"),
        ({"instances": ["a"], "parameters": {"candidate": True}}, "parameters.candidate: Extra inputs"),
        ('{"instances": ["a"], "parameters": {"top_p": NaN}}', "finite number"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_400_and_the_reason(server, body, message):
    response = post(server, "/v1/models/chat:predict", json.dumps(body) if isinstance(body, dict) else body)
    assert response.status_code == 400
    assert message in response.json()["error"]


def test_a_large_body_gets_413_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=120) as connection:
        head = f"POST /v1/models/chat:predict HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
        connection.sendall(f"{head}Content-Length: 999999999\r\n\r\n".encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("chunked", [True, False])
def test_a_large_body_gets_413_that_its_sender_can_read(server, chunked):
    body = b" " * 5_000_000
    response = post(server, "/v1/models/chat:predict", iter([body]) if chunked else body)
    assert (response.status_code, "100,000 bytes" in response.json()["error"]) == (413, True)


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer ", f"Basic {KEY}", "Bearer é"])
@pytest.mark.parametrize("path", ["/v1/models/chat:predict", "/v1/models/chat:score", "/v1/completions"])
def test_work_needs_the_key(server, path, header):
    response = requests.post(server.url + path, json={}, headers={"Authorization": header}, timeout=120)
    assert (response.status_code, response.headers[REVISION_HEADER]) == (401, "1a2b3c4d")


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/healthz", 200),
        ("/metrics", 200),
        ("/v1/models/chat", 200),
        ("/v1/models/other", 404),
        ("/nothing", 404),
        ("/v1/models/chat:predict", 405),
    ],
)
def test_every_response_names_the_revision_and_probes_need_no_key(server, path, status):
    response = server.get(path)
    assert (response.status_code, response.headers[REVISION_HEADER]) == (status, "1a2b3c4d")
    assert status == 200 or isinstance(response.json()["error"], str)


def test_metrics_count_requests_and_tokens(server):
    names = [
        'slipway_requests_total{route="predict",status="200"}',
        'slipway_stage_seconds_count{stage="decode"}',
        'slipway_tokens_total{kind="completion"}',
        'slipway_tokens_total{kind="cached"}',
    ]
    prompt_tokens = predict(server, CHAT).json()["predictions"][0]["usage"]["prompt_tokens"]
    before = [server.metric(name) for name in names]
    predict(server, CHAT, ignore_eos=True)
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [1, 1, 32, prompt_tokens - 1]
    assert server.metric("slipway_ready") == 1


def test_neither_messages_nor_the_key_are_logged(server):
    predict(server, CHAT | {"memory": "confidential"})
    predict(server, {"memory": ["confidential"]})
    assert server.get("/healthz").ok
    assert "predict 200" in server.log
    assert "confidential" not in server.log + server.get("/metrics").text
    assert KEY not in server.log
    assert "Traceback" not in server.log


def test_with_five_templates_only_leading_instructions_are_memory_and_speakers_stay_apart():
    said = [("system", None), ("assistant", "Ann"), ("assistant", "Bo"), ("system", None), ("user", None)]
    messages = [{"role": role, "name": name, "content": f"m{n}"} for n, (role, name) in enumerate(said)]
    chat = _ChatCompletionRequest.model_validate({"messages": messages}, context=ServingSettings()).conversation()
    prompt = format_prompt(chat, Formatter(), ModelTokenizer(byte_level()), 512)
    assert prompt.text.string == "Bo's Persona: m0\n####\nAnn: m1\nBo: m2\nm3\n<START>\nUser: m4\nBo:"


def test_both_routes_use_the_models_own_template(artifact, tmp_path):
    folder = shutil.copytree(artifact(), tmp_path / "model")
    runaway = "{% if slow %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
    (folder / "chat_template.jinja").write_text(runaway + "{{ raise_exception('not so') if refuse }}" + THINKING)
    theirs, formatter = AutoTokenizer.from_pretrained(folder), {"chat_template": True}
    instance = {"chat_history": [{"sender": "User", "message": "hello"}]}
    with run_predictor("--model", folder, formatter=formatter, generation_params={"max_output_tokens": 2}) as server:

        def complete(**arguments):
            body = {"messages": MESSAGES, "chat_template_kwargs": arguments}
            return requests.post(f"{server.url}/v1/chat/completions", json=body, timeout=120)

        server.wait_until_ready()
        for arguments, status, cause in (({"slow": 1}, 500, "too much time"), ({"refuse": 1}, 400, "not so")):
            response = complete(**arguments)
            assert response.status_code == status and cause in response.json()["error"]["message"]
        assert complete(messages=[]).status_code == 400
        for arguments in ({}, {"enable_thinking": False}):
            text = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False, **arguments)
            (prediction,) = server.predict(instance, chat_template_kwargs=arguments).json()["predictions"]
            assert prediction["model_input"] == text
            assert complete(**arguments).json()["usage"]["prompt_tokens"] == len(theirs.encode(text))
