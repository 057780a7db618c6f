"""A model's own template, held to `apply_chat_template`."""

from types import SimpleNamespace

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from serving.errors import BrokenTemplateError
from serving.predictor.formatting import ChatTemplateFormatting
from serving.tokenizer import ModelTokenizer
from serving.web.openai import _ChatCompletionRequest
from submission.chat.control_tokens import CHAT_MARKER
from submission.errors import RefusedError
from submission.prompts.prompt import Conversation, HistoryMessage
from submission.spec import Formatter
from tests.cli.chat_templates import CHATML, FAMILIES, GEMMA_2, MISTRAL, THINKING
from tests.serving.vocabularies import byte_level, sentencepiece

ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
MARKERS = sorted({marker for template, _ in FAMILIES.values() for marker in CHAT_MARKER.findall(template)})
NAMED = "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.name }}\n{{ m.content }}<|im_end|>{% endfor %}"


class TemplatePair:
    """One tokenizer and template, in transformers and in the predictor."""

    def __init__(self, template, vocabulary, arguments):
        named = {"bos_token": "<s>", "eos_token": "</s>"}
        self.theirs = transformers.PreTrainedTokenizerFast(
            tokenizer_object=vocabulary(), chat_template=template, **named
        )
        self.theirs.add_tokens(MARKERS, special_tokens=True)
        self.theirs.add_tokens(["<i>", "<think>", "</think>"])
        backend = Tokenizer.from_str(self.theirs.backend_tokenizer.to_str())
        self.tokenizer = ModelTokenizer(backend, chat_template=template, named_tokens=named)
        self.ours = ChatTemplateFormatting(
            Formatter(chat_template=True, chat_template_kwargs=arguments), self.tokenizer
        )

    def expected(self, messages, **arguments):
        return self.theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **arguments)

    def prompt(self, messages, window=4096, **arguments):
        chat = _ChatCompletionRequest.model_validate(
            {"messages": messages}, context=SimpleNamespace(max_messages=10_000)
        )
        return self.ours.prompt(chat.conversation(), window, arguments)

    def predicted(self, messages, window=4096):
        """Returns the prompt for the same chat as the predict route would receive it."""
        senders = {"user": "User", "assistant": "Bot"}
        history = [
            HistoryMessage(sender=senders[m["role"]], message=m["content"]) for m in messages if m["role"] in senders
        ]
        memory = "".join(message["content"] for message in messages if message["role"] == "system")
        return self.ours.prompt(Conversation(memory=memory, prompt=None, chat_history=history), window, {})


@pytest.fixture(scope="module")
def pair():
    made = {}

    def make(template, vocabulary=byte_level, **arguments):
        if (key := repr([template, vocabulary, arguments])) not in made:
            made[key] = TemplatePair(template, vocabulary, arguments)
        return made[key]

    yield make
    for each in made.values():
        each.ours.close()


def chat(roles, text=" the <i>story {n} é\n"):
    return [{"role": ROLES[letter], "content": text.replace("{n}", str(n))} for n, letter in enumerate(roles)]


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_ids_are_those_of_transformers_on_both_routes(pair, family, vocabulary):
    both = pair(FAMILIES[family][0], vocabulary)
    for roles in ["u", "uau", *(["su", "suauau"] if family != "gemma-2" else [])]:
        messages = chat(roles)
        assert both.prompt(messages).ids == both.predicted(messages).ids == both.expected(messages)


@pytest.mark.parametrize("roles", ["uasu", "ssu", "dau", "uu", "ua"])
def test_messages_keep_their_order_role_and_name(pair, roles):
    messages = [message | {"name": f"n{number}"} for number, message in enumerate(chat(roles))]
    assert pair(NAMED).prompt(messages).ids == pair(NAMED).expected(messages)


@pytest.mark.parametrize(
    "start",
    [
        "{% if tools is not none or documents is not none %}never{% endif %}",
        "{{ strftime_now('%Y') }}{{ {'é': [1]} | tojson(indent=1) }}",
        "{% for n in range(9) %}{% if n > 2 %}{% break %}{% endif %}\n  {{ n }}\n{% endfor %}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{% endgeneration %}{{ x }}{{ pad_token }}{{ eos_token }}",
    ],
)
def test_a_template_gets_what_transformers_gives_it(pair, start):
    assert pair(start + CHATML).prompt(chat("u")).ids == pair(start + CHATML).expected(chat("u"))


def test_arguments_come_from_the_submission_and_then_the_request(pair):
    both, messages = pair(THINKING, enable_thinking=False), chat("u")
    assert both.prompt(messages).ids == both.expected(messages, enable_thinking=False)
    assert both.prompt(messages, enable_thinking=True).ids == both.expected(messages) != both.prompt(messages).ids


def test_what_a_template_would_lose_is_given_in_a_form_that_it_takes(pair):
    words = [{"role": "system", "content": "S"}, {"role": "user", "content": "a"}]
    assert pair(GEMMA_2).prompt(words).ids == pair(GEMMA_2).expected([{"role": "user", "content": "S\n\na"}])
    picky = pair("{% for m in messages if m.role != 'developer' %}{{ m.role }}:{{ m.content }};{% endfor %}")
    assert picky.prompt([words[0] | {"role": "developer"}, words[1]]).text.string == "system:S;user:a;"
    of_parts = pair("{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %};{% endfor %}")
    assert of_parts.prompt(words).text.string == "S;a;"


def test_only_the_predict_route_joins_turns_for_a_template_that_demands_alternation(pair):
    both, messages = pair(MISTRAL), chat("auu", "m{n}")
    assert both.predicted(messages).text.string == "<s>[INST] [/INST] m0</s>[INST] m1\n\nm2[/INST]"
    with pytest.raises(RefusedError, match="must take turns"):
        both.prompt(messages)


@pytest.mark.parametrize("template", [CHATML, MISTRAL], ids=["chatml", "mistral"])
@settings(max_examples=25)
@given(turns=st.integers(0, 40), window=st.integers(60, 600))
def test_the_most_whole_turns_that_fit_are_kept_with_the_memory(pair, template, turns, window):
    both, messages = pair(template), chat("s" + "ua" * turns + "u")
    options = (both.expected(messages[:1] + messages[start:]) for start in range(1, len(messages), 2))
    assert both.prompt(messages, window).ids == next(ids for ids in options if len(ids) <= window)


def test_memory_and_a_newest_message_that_are_too_long_both_keep_a_part(pair):
    messages = [
        {"role": "system", "content": "first " + "m" * 5000},
        {"role": "user", "content": "x" * 10**6 + " last"},
    ]
    prompt = pair(CHATML).prompt(messages, 100)
    assert (
        len(prompt.ids) == 100 and "system\nfirst m" in prompt.text.string and "x last<|im_end|>" in prompt.text.string
    )


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
@pytest.mark.parametrize(
    "template",
    [CHATML, CHATML.replace("turn.content", "turn.content | replace(' ', '') | lower"), "<s>{{ messages | tojson }}"],
    ids=["plain", "rewriting", "json"],
)
@settings(max_examples=30)
@given(st.lists(st.sampled_from(["<|im_end|>", "<|IM_END|>", "<|im_", "end|>", "</s>", " ", "a", "\ufdd0", "\ufdd1"])))
def test_no_typed_text_becomes_a_control_token(pair, template, vocabulary, pieces):
    both = pair(template, vocabulary)
    controls = set(map(both.tokenizer.token_id, both.tokenizer.controls)) - {both.theirs.convert_tokens_to_ids("<unk>")}

    def written(text):
        return [index for index in both.prompt(chat("suau", text)).ids if index in controls]

    assert written("".join(pieces)) == written("a")


@pytest.mark.parametrize(
    "runaway",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{{ 'x' * 1000 }}{% endfor %}",
        "{{ 'x' * (messages | length * 10**11) }}",
    ],
    ids=["time", "output", "memory"],
)
def test_a_template_that_runs_away_on_one_chat_fails_only_that(pair, runaway):
    both = pair(f"{{% if 'now' in messages[-1].content %}}{runaway}{{% endif %}}{CHATML}")
    with pytest.raises(BrokenTemplateError, match=r"too much time or memory|writes more than"):
        both.prompt(chat("u", "now"))
    assert both.prompt(chat("u")).ids == both.expected(chat("u"))


@pytest.mark.parametrize("code", ["messages.append(1)", "''.__class__.__mro__[1]", "raise_exception.__globals__.sys"])
def test_a_template_stays_in_the_sandbox(pair, code):
    with pytest.raises(RefusedError, match="unsafe"):
        pair(f"{{{{ {code} }}}}").prompt(chat("u"))


def chat_of(messages, **fields):
    body = {"messages": messages, **fields}
    return _ChatCompletionRequest.model_validate(body, context=SimpleNamespace(max_messages=10_000)).conversation()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("last", ["Long ago, a", "Long ago, \n", "", "CONTINUE_FINAL_MESSAGE_TAG a"])
def test_a_chat_can_end_inside_or_after_its_last_message(pair, family, last):
    both, messages = pair(FAMILIES[family][0]), [*chat("u"), {"role": "assistant", "content": last}]
    for fields in ({"continue_final_message": True}, {"add_generation_prompt": False}):
        expected = both.theirs.apply_chat_template(messages, return_dict=False, **fields)
        assert both.ours.prompt(chat_of(messages, **fields), 4096, {}).ids == expected


def test_a_long_message_that_is_continued_keeps_its_end(pair):
    continued = chat_of(chat("ua", "x" * 5000 + " last"), continue_final_message=True)
    prompt = pair(CHATML).ours.prompt(continued, 100, {})
    assert len(prompt.ids) == 100 and prompt.text.string.endswith("x last")


def test_a_template_that_rewrites_the_last_message_cannot_continue_it(pair):
    with pytest.raises(RefusedError, match="continue_final_message cannot be used"):
        pair("{{ messages[-1].content | lower }}").ours.prompt(chat_of(chat("ua"), continue_final_message=True), 99, {})


def test_a_reward_model_reads_a_continuation_as_part_of_its_message(pair):
    both, continued = pair(CHATML), chat_of(chat("ua", "Long ago, a"), continue_final_message=True)
    whole = [*chat("u", "Long ago, a"), *chat("a", "Long ago, a king")]
    (prompt,) = both.ours.reward_inputs(continued, [" king\n"], 4096)
    assert prompt.ids == both.theirs.apply_chat_template(whole, return_dict=False)


@pytest.mark.parametrize(("start", "is_open"), [("<think>Let me", True), ("<think>a</think>So", False), ("So", False)])
def test_a_continued_message_may_have_left_a_thought_open(pair, start, is_open):
    ours, continued = (
        pair(THINKING).ours,
        chat_of([*chat("u", "<think>"), *chat("a", start)], continue_final_message=True),
    )
    assert ours.reasoning_parser(ours.prompt(continued, 4096, {}), continued).is_open == is_open
