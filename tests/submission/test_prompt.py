import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from submission.errors import RefusedError
from submission.prompts.prompt import Conversation, HistoryMessage, format_conversation, format_prompt, truncate_left
from submission.prompts.tagged_text import TaggedText, Tokens
from submission.spec import Formatter

CHATML = {
    "memory_template": "<s>system\n{memory}<e>\n",
    "prompt_template": "<s>user\n{prompt}<e>\n",
    "bot_template": "<s>assistant\n{bot_name}: {message}<e>\n",
    "user_template": "<s>user\n{user_name}: {message}<e>\n",
    "response_template": "<s>assistant\n{bot_name}:",
}


class WordTokenizer:
    """Like a real tokenizer, it adds a BOS, merges across seams, and spends three tokens on a rare character."""

    def __init__(self):
        self.characters_read = 0

    def encode(self, text):
        self.characters_read += len(text)
        starts = [-1]
        for piece in re.finditer(r"<[se]>| ?[a-zA-Z]{1,9}|\s{1,30}|.", text.string, re.DOTALL):
            starts += [piece.start()] * (1 if piece[0].isascii() else 3)
        return Tokens(list(range(len(starts))), starts)


def count_tokens(string):
    return len(WordTokenizer().encode(TaggedText.trusted(string)).ids)


def chat(*messages, **fields):
    history = [HistoryMessage(sender=("User", "Bot")[index % 2], message=text) for index, text in enumerate(messages)]
    return Conversation(chat_history=history, **fields)


def prompt_text(conversation, window=1000, **formatter):
    return format_prompt(conversation, Formatter(**formatter), WordTokenizer(), window).text.string


texts = st.lists(
    st.sampled_from(["a", " word", " extraordinary", "\n", "  ", "é", "🙂", "<e>", "{memory}", "}"]), max_size=60
)
texts = st.builds(lambda pieces, times: "".join(pieces) * times, texts, st.sampled_from([1, 1, 1, 20]))
conversations = st.builds(
    lambda messages, memory, prompt: chat(*messages, memory=memory, prompt=prompt),
    st.lists(texts, min_size=1, max_size=12),
    texts,
    texts,
)
formatters = st.builds(
    lambda templates, whole: Formatter(**templates, truncate_by_message=whole),
    st.sampled_from([{}, CHATML]),
    st.booleans(),
)


def test_the_parts_follow_each_other_with_nothing_between():
    conversation = chat("Hi", "Hello", "Bye", memory="Kind.", prompt="A park.")
    assert (
        prompt_text(conversation)
        == "Bot's Persona: Kind.\n####\nA park.\n<START>\nUser: Hi\nBot: Hello\nUser: Bye\nBot:"
    )


def test_any_sender_but_the_bot_takes_the_users_template():
    history = [HistoryMessage(sender=sender, message="x") for sender in ("Guide", "guide", "Narrator")]
    conversation = Conversation(chat_history=history, bot_name="Guide", user_name="Guest", prompt=None)
    assert prompt_text(conversation, memory_template="") == "Guide: x\nGuest: x\nGuest: x\nGuide:"


def test_braces_in_values_are_text():
    conversation = chat("{bot_name} {0} {", memory="{message}", prompt=None, user_name="{message}", bot_name="{memory}")
    assert prompt_text(conversation) == "{memory}'s Persona: {message}\n####\n{message}: {bot_name} {0} {\n{memory}:"


def test_other_braces_in_a_template_are_text():
    assert (
        prompt_text(chat("x", prompt=None), memory_template="", user_template='{"say": "{message}"}')
        == '{"say": "x"}Bot:'
    )


def test_values_and_names_are_marked_as_typed():
    text = format_conversation(chat("hi", memory="m", prompt="p"), Formatter(**CHATML), 100)
    assert "".join(c for place, c in enumerate(text.string) if text.is_untrusted(place, place + 1)) == "mpUserhiBot"


@settings(max_examples=300)
@given(conversations, formatters, st.integers(16, 300))
def test_it_always_fits_and_keeps_the_newest_message(conversation, formatter, window):
    prompt = format_prompt(conversation, formatter, WordTokenizer(), window)
    text, newest = prompt.text.string, conversation.chat_history[-1].message
    assert len(prompt.ids) == count_tokens(text) <= window
    response = formatter.response_template.replace("{bot_name}", "Bot")
    closing = formatter.user_template.partition("{message}")[2]
    kept = newest if count_tokens(newest) + 20 <= window // 2 else newest[-1:]
    assert text.endswith((kept + closing + response, kept + response))


@settings(max_examples=200)
@given(conversations, formatters, st.integers(60, 300))
def test_only_what_must_go_is_cut(conversation, formatter, window):
    conversation = conversation.model_copy(update={"memory": "Short."})
    text = format_prompt(conversation, formatter, WordTokenizer(), window).text.string
    whole = format_conversation(conversation, formatter, 10**6).string
    assert text.startswith(whole[: whole.index("Short.") + 7])
    if count_tokens(whole) <= window:
        assert text == whole
    elif not formatter.truncate_by_message:
        assert count_tokens(text) >= window - 5


@given(st.lists(st.integers(0, 12), min_size=1, max_size=40), st.integers(80, 200))
def test_by_message_keeps_the_most_whole_messages_that_fit(lengths, window):
    conversation = chat(*("x" + " word" * length for length in lengths), memory="m", prompt=None)
    formatter = Formatter(**CHATML, truncate_by_message=True)
    shorter = (conversation.model_copy(update={"chat_history": conversation.chat_history[n:]}) for n in range(40))
    options = (format_conversation(option, formatter, 10**6) for option in shorter)
    expected = next(option for option in options if count_tokens(option.string) <= window)
    assert format_prompt(conversation, formatter, WordTokenizer(), window).text == expected


def test_otherwise_a_message_is_cut_anywhere():
    conversation = chat("one two three four five six", "seven", prompt="gone")
    assert prompt_text(conversation, 12, memory_template="M\n") == "M\n five six\nBot: seven\nBot:"


def test_memory_is_held_to_half_the_window_and_keeps_its_start_and_its_template():
    text = prompt_text(chat("hi", memory="first" + " word" * 500), 100, **CHATML)
    memory = text[: text.index("<e>\n") + 4]
    assert memory.startswith("<s>system\nfirst word")
    assert count_tokens(memory) == 50


def test_a_memory_template_that_is_too_long_by_itself_is_cut():
    assert prompt_text(chat("hi", prompt=None), 20, memory_template="be" + " kind" * 50 + "{memory}") == (
        "be" + " kind" * 8 + "User: hi\nBot:"
    )


@pytest.mark.parametrize("whole", [True, False])
def test_a_huge_newest_message_keeps_its_end_and_its_template(whole):
    text = prompt_text(chat("old", "older", "start" + " word" * 9000 + " end"), 64, **CHATML, truncate_by_message=whole)
    assert re.fullmatch(r"<s>system\n<e>\n<s>user\nUser: ( word)+ end<e>\n<s>assistant\nBot:", text)


def test_with_no_history_the_prompt_keeps_its_end():
    assert prompt_text(chat(prompt="word " * 100 + "end"), 16, memory_template="").endswith("word end\n<START>\nBot:")


def test_a_response_template_that_fills_the_window_is_refused():
    with pytest.raises(RefusedError, match="leaves no room for a message in 16 tokens"):
        prompt_text(chat("hi", bot_name="名" * 40), 16)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    "conversation",
    [
        lambda size: chat(*["a few words here"] * size),
        lambda size: chat("hi", "a few words here " * size),
        lambda size: chat("hi", memory="a few words here " * size),
    ],
)
def test_the_tokenizers_work_does_not_grow_with_the_conversation(conversation, whole):
    def work(size):
        tokenizer = WordTokenizer()
        format_prompt(conversation(size), Formatter(truncate_by_message=whole), tokenizer, 256)
        return tokenizer.characters_read

    assert work(20_000) <= work(500) < 10_000


def test_a_template_that_multiplies_a_name_is_written_only_for_the_last_messages():
    formatter = Formatter(user_template="{user_name}" * 300 + "{message}")
    conversation = chat(*["hi"] * 4001, user_name="name " * 50)
    assert len(format_conversation(conversation, formatter, 256)) < 200_000
    assert format_prompt(conversation, formatter, WordTokenizer(), 256).text.string.endswith("iBot:")


@given(texts, st.integers(4, 100))
def test_cutting_from_the_left_keeps_the_end(string, window):
    prompt = truncate_left(TaggedText.untrusted(string), WordTokenizer(), window)
    assert string.endswith(prompt.text.string)
    assert min(count_tokens(string), window - 3) <= len(prompt.ids) <= window
