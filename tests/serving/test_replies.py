from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.engines.replies import Reply, ReplyParser
from serving.tokenizer import ModelTokenizer
from submission.chat.reasoning import ReasoningParser
from tests.serving.vocabularies import byte_level, sentencepiece


class Vocabulary:
    def __init__(self, backend):
        self.backend, self.tokenizer = backend, ModelTokenizer(backend)

    def ids(self, text):
        """Returns the ids that `text` has when it follows a prompt."""
        return self.backend.encode(f"</s>{text}", add_special_tokens=False).ids[1:]

    def parser(self, *stop_words):
        return ReplyParser(self.tokenizer, stop_words, {self.backend.token_to_id("</s>")})

    def generate(self, ids, *stop_words):
        parser = self.parser(*stop_words)
        return parser.parse(next((ids[:n] for n in range(1, len(ids)) if parser.has_ended(ids[:n])), ids))


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def vocabulary(request):
    return Vocabulary(request.param())


@pytest.mark.parametrize(
    ("generated", "stop_words", "shown"),
    [
        (" hello there\nUser: hello", ["\n"], " hello there"),
        (" hello there my friend", ["re m"], " hello the"),
        (" hello there", ["there", "o there"], " hell"),
        (" hello<|im_end|>more", ["<|"], " hello"),
        (" hello<|im_end|>more", ["im_end"], " hello"),
        (" hello<|im_end|>more", ["lo<|im"], " hel"),
        (" hello<|im_end|>x", ["ox"], " hell"),
        (" hello</s> there", [], " hello"),
        ("\n hello", ["\n"], ""),
        (" hello🙂🙃", ["🙃"], " hello🙂"),
    ],
)
def test_a_reply_ends_before_its_first_stop(vocabulary, generated, stop_words, shown):
    reply = vocabulary.generate(vocabulary.ids(generated), *stop_words)
    assert (reply.text, reply.stopped) == (shown, True)


@pytest.mark.parametrize("before", [" hello there" * 20, "🙂" * 20, "é🙂名" * 9, "🙂名" * 9 + "é"])
@pytest.mark.parametrize("word", ["\n", "🙃", "Zqxjk名名Zqxjk"])
def test_a_long_reply_ends_at_the_very_token_that_completes_a_stop_word(vocabulary, before, word):
    reply = vocabulary.generate(vocabulary.ids(f"{before}{word} hello"), word)
    assert reply == Reply(before, len(vocabulary.ids(before + word)), stopped=True)


def test_a_special_token_that_stops_nothing_is_left_out(vocabulary):
    ids = vocabulary.ids(" hello<s> there")
    assert vocabulary.generate(ids, "\n") == Reply(" hello there", len(ids), stopped=False)


@pytest.mark.parametrize("missing", [1, 2, 3])
def test_an_unfinished_character_is_dropped_and_the_one_before_it_kept(vocabulary, missing):
    assert vocabulary.generate(vocabulary.ids(" hello🙂🙃")[:-missing]).text == " hello🙂"


@given(st.lists(st.integers(0, 290), max_size=30), st.lists(st.sampled_from(["e", "\n", "<|", "a ", "é", "s>"])))
def test_no_reply_holds_a_stop_word_or_a_broken_character(vocabulary, ids, stop_words):
    text = vocabulary.generate(ids, *stop_words).text
    assert not any(part in text for part in [*stop_words, "\ufffd", "<|im_end|>"])


@given(
    st.lists(st.lists(st.integers(0, 290), min_size=1, max_size=12), max_size=5),
    st.lists(st.sampled_from(["e", "\n", "<|", "a ", "é", "s>"]), max_size=2),
    st.integers(0, 6),
)
def test_a_reply_ends_at_the_same_token_however_its_tokens_are_grouped(vocabulary, chunks, stop_words, min_tokens):
    parser, ids = replace(vocabulary.parser(*stop_words), min_tokens=min_tokens), []
    for chunk in chunks:
        checked, ids = len(ids), ids + chunk
        one_by_one = next((length for length in range(1, len(ids) + 1) if parser.has_ended(ids[:length])), None)
        assert parser.find_end(ids, checked) == one_by_one
        if one_by_one:
            break


def test_stop_tokens_are_the_ends_and_the_special_tokens_that_hold_a_stop_word(vocabulary):
    tokens = [vocabulary.backend.id_to_token(index) for index in vocabulary.parser("end|", "\n").stop_tokens()]
    assert tokens == ["</s>", "<|im_end|>"]


def test_text_without_tokens_is_read_by_the_same_rules(vocabulary):
    assert vocabulary.parser("\n").parse_text("a<s>b\ufffd\nc", 5, False) == Reply("ab", 5, stopped=True)


@pytest.mark.parametrize(
    ("prompt", "generated", "reply"),
    [
        ("assistant\n", "<think>a\nb</think>\n\nthe story\nmore", "the story"),
        ("<think>\n", "a\nb</think> the story", "the story"),
        ("<think>\n", "still a thought", ""),
        ("assistant\n", "<think>still a thought", ""),
        ("<think></think>\n", "the story<think>more", "the story"),
        ("a user's <think></s>", "the story", "the story"),
    ],
)
def test_reasoning_is_never_the_reply_and_a_stop_word_does_not_end_it(vocabulary, prompt, generated, reply):
    parser = replace(
        vocabulary.parser("\n"), reasoning=ReasoningParser.from_template("'</think>'", ()).for_prompt(prompt)
    )
    ids = vocabulary.ids(generated)
    assert parser.parse(next((ids[:n] for n in range(1, len(ids)) if parser.has_ended(ids[:n])), ids)).text == reply
    assert parser.parse_text(generated, 1, False).text == reply


@pytest.mark.parametrize(
    "generated",
    [
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
        "<|channel>thought\nhm<channel|>Yes",
        "[THINK]hm[/THINK]Yes",
    ],
)
def test_other_families_mark_reasoning_in_their_own_way(generated):
    reasoning = ReasoningParser.from_template(generated, ())
    assert generated[slice(*reasoning.reply_span(generated))] == "Yes"
    unfinished = generated[: generated.index("hm") + 2]
    assert unfinished[slice(*reasoning.reply_span(unfinished))] == ""
