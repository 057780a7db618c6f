"""A field of OpenAI's or vLLM's requests that changes the answer is honoured, or is a 400 that names it."""

import json
import shutil
from typing import get_type_hints

import pytest
from fastapi.testclient import TestClient
from openai.types import completion_create_params
from openai.types.chat import ChatCompletionAssistantMessageParam
from openai.types.chat import completion_create_params as chat_create_params
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from serving.web import unsupported_fields
from serving.web.app import create_app
from serving.web.openai import _ChatCompletionRequest, _CompletionRequest, _RequestMessage
from serving.web.service import PredictorService
from tests.cli.chat_templates import THINKING
from tests.serving.predictors import loaded_predictor

HELLO = [{"role": "user", "content": "hello"}]
PREFILL = [*HELLO, {"role": "assistant", "content": "tell me a"}]
TOOL = {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {"type": "object"}}}
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ reasoning_effort }}{{ messages | map(attribute='reasoning_content') | join }}"
)
PARAMS = {"best_of": 1, "max_output_tokens": 6, "max_input_tokens": 256, "temperature": 0}

# For each field, a value that changes the answer and one that does not.
REFUSED = {
    "logit_bias": ({"5": 100}, {}),
    "allowed_token_ids": ([5], []),
    "bad_words": (["the"], []),
    "structured_outputs": ({"choice": ["a"]}, {}),
    "guided_regex": ("a+", ""),
    "response_format": ({"type": "json_object"}, {"type": "text"}),
    "use_beam_search": (True, False),
    "length_penalty": (0, 1.0),
    "repetition_detection": ({"max_pattern_size": 2}, None),
    "thinking_token_budget": (0, -1),
    "truncate_prompt_tokens": (1, -1),
    "truncation_side": ("right", "left"),
    "include_stop_str_in_output": (True, False),
    "skip_special_tokens": (False, True),
    "prompt_logprobs": (0, None),
    "logprob_token_ids": ([0], []),
    "return_token_ids": (True, False),
    "return_tokens_as_token_ids": (True, False),
}
REFUSED_IN_CHATS = {
    "logprobs": (True, False),
    "top_logprobs": (1, 0),
    "echo": (True, False),
    "add_special_tokens": (True, False),
    "chat_template": ("{{ 1 }}", None),
    "documents": ([{"text": "a"}], []),
    "modalities": (["text", "audio"], ["text"]),
    "verbosity": ("low", "medium"),
    "web_search_options": ({}, None),
    "tools": ([TOOL], []),
    "functions": ([TOOL["function"]], []),
    "chat_template_kwargs": ({"continue_final_message": True}, {}),
}
# They concern bookkeeping, caching or scheduling, or only things that are refused.
WITHOUT_EFFECT = {
    *("metadata", "store", "user", "safety_identifier", "service_tier", "prediction", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}


def client_of(predictor):
    service = PredictorService(predictor.config)
    service.predictor = predictor
    return TestClient(create_app(service, None))


@pytest.fixture(scope="module")
def folder(artifact, tmp_path_factory):
    folder = shutil.copytree(artifact(profile="none"), tmp_path_factory.mktemp("fields") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE + THINKING)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def native(run, folder):
    """A predictor that was given no formatter, and so takes the model's own template."""
    with loaded_predictor(run, folder, generation_params=PARAMS) as predictor:
        assert predictor.config.generation_params.stopping_words == ()
        yield client_of(predictor)


@pytest.fixture(scope="module")
def templated(run, folder):
    with loaded_predictor(run, folder, formatter={}, generation_params=PARAMS) as predictor:
        assert predictor.config.generation_params.stopping_words == ("\n",)
        yield client_of(predictor)


def chat(client, messages=HELLO, **fields):
    return client.post("/v1/chat/completions", json={"messages": messages, **fields})


def complete(client, prompt="hello", **fields):
    return client.post("/v1/completions", json={"prompt": prompt, **fields})


def outcome(response):
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    return response.json()["usage"]["prompt_tokens"], choice["text"] if "text" in choice else choice["message"][
        "content"
    ]


def assert_refused(response, name):
    assert response.status_code == 400 and name in response.text


def test_every_field_of_the_openai_package_is_accounted_for():
    for theirs, ours, refused in (
        (chat_create_params.CompletionCreateParamsBase, _ChatCompletionRequest, unsupported_fields.CHAT),
        (completion_create_params.CompletionCreateParamsBase, _CompletionRequest, unsupported_fields.COMMON),
        (ChatCompletionAssistantMessageParam, _RequestMessage, unsupported_fields.MESSAGE),
    ):
        assert (
            set(get_type_hints(theirs)) - {*ours.model_fields, *refused, *WITHOUT_EFFECT, "max_completion_tokens"}
            == set()
        )


@pytest.mark.parametrize(
    ("route", "name"), [*((chat, name) for name in REFUSED | REFUSED_IN_CHATS), *((complete, name) for name in REFUSED)]
)
def test_a_field_that_cannot_be_honoured_is_refused_unless_it_is_neutral(native, route, name):
    changing, neutral = (REFUSED | REFUSED_IN_CHATS)[name]
    assert_refused(route(native, **{name: changing}), name)
    assert outcome(route(native, **{name: neutral})) == outcome(route(native, **{name: None})) == outcome(route(native))


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_calls": [{"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}]},
        {"function_call": {"name": "now", "arguments": "{}"}},
        {"refusal": "No."},
        {"audio": {"id": "1"}},
        {"prefix": True},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_of_a_message_that_cannot_be_honoured_is_refused(native, fields):
    (name,) = fields
    assert_refused(chat(native, [*HELLO, PREFILL[1] | fields]), f"messages[1]: this server does not support {name}")
    assert outcome(chat(native, [*HELLO, PREFILL[1] | {name: None}])) == outcome(chat(native, PREFILL))


def test_text_parts_are_joined_by_newlines_and_other_parts_are_refused(native):
    def chat_with_parts(*parts):
        return chat(native, [{"role": "user", "content": parts}])

    assert outcome(chat_with_parts({"type": "text", "text": "good"}, "night")) == outcome(
        chat_with_parts("good\nnight")
    )
    assert_refused(chat_with_parts({"type": "image_url", "text": "a", "image_url": {"url": "x"}}), "image_url")
    assert_refused(chat_with_parts({"text": "a", "image_url": "x"}), "image_url")
    assert_refused(chat_with_parts({"type": "refusal", "refusal": "No."}), "refusal")


@pytest.mark.parametrize(
    ("messages", "fields", "arguments"),
    [
        (PREFILL, {"continue_final_message": True, "add_generation_prompt": False}, None),
        (PREFILL, {"continue_final_message": True}, None),
        (PREFILL, {"add_generation_prompt": False}, None),
        (HELLO, {"reasoning_effort": "high"}, {"reasoning_effort": "high", "add_generation_prompt": True}),
        (
            HELLO,
            {"reasoning_effort": "none"},
            {"reasoning_effort": "none", "enable_thinking": False, "add_generation_prompt": True},
        ),
        (HELLO, {"tools": [TOOL], "tool_choice": "none"}, {"add_generation_prompt": True}),
        ([*HELLO, PREFILL[1] | {"reasoning": "the river"}, *HELLO], {}, {"add_generation_prompt": True}),
    ],
)
def test_the_prompt_is_that_of_apply_chat_template(native, folder, messages, fields, arguments):
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, return_dict=False, **arguments or fields)
    count, text = outcome(complete(native, ids))
    shown = text.rstrip() if fields.get("continue_final_message") else text.strip()
    assert outcome(chat(native, messages, **fields)) == (count, shown)


@pytest.mark.parametrize(
    ("fields", "ending"), [({"continue_final_message": True}, ""), ({"add_generation_prompt": False}, "\n")]
)
def test_the_five_templates_end_inside_or_after_the_last_message(templated, fields, ending):
    count, text = outcome(complete(templated, f"Bot's Persona: \n####\nUser: hello\nBot: tell me a{ending}"))
    assert outcome(chat(templated, PREFILL, **fields)) == (count, text.strip() if ending else text.rstrip())


def test_a_continuation_keeps_its_leading_space_also_in_a_stream(native):
    requests = ({"continue_final_message": True, "temperature": 2, "seed": seed} for seed in range(99))
    replies = ((fields, outcome(chat(native, PREFILL, **fields))[1]) for fields in requests)
    fields, text = next(pair for pair in replies if pair[1].startswith(" "))
    events = chat(native, PREFILL, **fields, stream=True).text.split("data: ")[1:-1]
    assert "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events) == text


def test_a_message_cannot_be_both_continued_and_answered(native):
    assert_refused(
        chat(native, PREFILL, continue_final_message=True, add_generation_prompt=True), "cannot both be true"
    )
    assert_refused(chat(native, [{"role": "system", "content": "a"}], continue_final_message=True), "needs a message")


def test_a_stop_token_ends_the_reply_before_it(native, folder):
    tokens = complete(native, logprobs=0).json()["choices"][0]["logprobs"]["tokens"]
    index = next(n for n, token in enumerate(tokens) if n and token.isascii() and token not in tokens[:n])
    ids = AutoTokenizer.from_pretrained(folder).encode(tokens[index], add_special_tokens=False)
    (choice,) = complete(native, stop_token_ids=ids, ignore_eos=True).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (outcome(complete(native, max_tokens=index))[1], "stop")
    assert_refused(chat(native, stop_token_ids=[512]), "stop_token_ids has the token id 512")


@pytest.mark.parametrize("adds", [True, False])
def test_add_special_tokens_decides_on_the_bos(native, folder, adds):
    ids = AutoTokenizer.from_pretrained(folder).encode("hello", add_special_tokens=adds)
    assert (ids[0] == 0) == adds
    assert outcome(complete(native, add_special_tokens=adds)) == outcome(complete(native, ids))


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("predict", {"instances": ["a"], "temperature": 0}, "temperature must be given under parameters"),
        ("predict", {"instances": ["a"], "continue_final_message": True}, "not support continue_final_message"),
        ("predict", {"instances": ["a"], "parameters": {"logit_bias": {"5": 1}}}, "parameters.logit_bias"),
        ("score", {"text": "a story", "chat_template": True}, "chat_template applies only to conversations"),
        ("score", {"conversations": [{}], "top_logprobs": 2}, "top_logprobs applies only to text"),
        ("score", {"conversations": [{}], "as_saved": True}, "as_saved applies only to text"),
    ],
)
def test_kserves_routes_ignore_nothing_that_asks_for_another_answer(native, route, body, message):
    assert_refused(native.post(f"/v1/models/model:{route}", json=body), message)
    assert native.post("/v1/models/model:predict", json={"instances": ["a"], "id": "7", "stream": False}).is_success
