"""A conversation through the model's own chat template, fitted to the window by whole turns."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from submission.chat.habits import Habits
from submission.chat.messages import Messages, as_one, forms, messages_of
from submission.chat.origins import Origins
from submission.chat.sandbox import RejectionError, Render, Template
from submission.errors import RefusedError
from submission.prompts.prompt import Chat, Conversation, Ending, Prompt, ending_of, overflows
from submission.prompts.text import Text, Tokenizer

# No more characters for each token of the window than this, and a chat is first tried whole. It decides speed only.
_LIKELY_TO_FIT = 6
# A reward model's window is filled long before this many characters for each token.
_BEYOND_REACH = 32
# Marks where a message that is to be continued ends. It is the tag that transformers uses.
_END_TAG = "CONTINUE_FINAL_MESSAGE_TAG "


class ChatFormatter:
    """Raises `TemplateError`. `arguments` are the submission's, in which control tokens count as in any template."""

    def __init__(self, template: Template, arguments: Mapping[str, Any], controls: Collection[str]) -> None:
        self.template, self._arguments, self._origins = template, arguments, Origins(controls)
        self._habits: Habits | None = None

    def prompt(
        self, conversation: Conversation, tokenizer: Tokenizer, window: int, arguments: Mapping[str, Any] | None = None
    ) -> Prompt:
        """`tokenizer` adds no tokens of its own. `arguments` are a request's."""
        with self._writer(conversation, arguments or {}, ending_of(conversation)) as writer:
            if (
                isinstance(conversation, Chat)
                and conversation.offers_tools
                and writer.habits.shows_tools(writer.render)
            ):
                raise RefusedError(
                    "This server does not support tools (or functions), which this model's chat template would use. "
                    "Leave them out, or set tool_choice to none."
                )
            return _Fitting(writer, tokenizer, window).fit(*messages_of(conversation))

    def text(self, conversation: Conversation, arguments: Mapping[str, Any] | None = None) -> Text:
        """The prompt, however long."""
        with self._writer(conversation, arguments or {}, ending_of(conversation)) as writer:
            return writer.write(*messages_of(conversation))

    def with_reply(self, conversation: Conversation, reply: str, window: int) -> Text:
        """The finished conversation, for `cut_from_left`: whole, but for turns far beyond the reach of `window`."""
        instructions, history = messages_of(conversation)
        start, room = len(history), window * _BEYOND_REACH
        while start and (room > 0 or history[start]["role"] != "user"):
            start -= 1
            room -= len(history[start]["content"]) + 1
        if ending_of(conversation) == "continued":
            finished = [*history[start:-1], history[-1] | {"content": history[-1]["content"] + reply.rstrip()}]
        else:
            finished = [*history[start:], {"role": "assistant", "content": reply.strip()}]
        with self._writer(conversation, {}, "closed") as writer:
            return writer.write(instructions, finished, alternate=True)

    @contextmanager
    def _writer(self, conversation: Conversation, asked: Mapping[str, Any], ending: Ending) -> Iterator["_Writer"]:
        with self.template.renderer() as render:

            def with_arguments(variables: Mapping[str, Any]) -> str:
                return render({**self._arguments, **variables, "add_generation_prompt": ending == "new_reply"})

            self._habits = self._habits or Habits.of(with_arguments)
            alternate = not isinstance(conversation, Chat)
            yield _Writer(with_arguments, self._origins, asked, self._habits, alternate, ending == "continued")


@dataclass(frozen=True)
class _Writer:
    render: Render
    origins: Origins
    asked: Mapping[str, Any]
    habits: Habits
    # Turns may be joined. A chat that comes with roles is rather refused.
    alternate: bool
    # The text ends where the last message's content does.
    continues: bool

    def write(self, instructions: Messages, history: Messages, alternate: bool = False) -> Text:
        rejections = []
        for form in forms(instructions, history, alternate or self.alternate):
            last = [message | {"content": message["content"] + _END_TAG * self.continues} for message in form[-1:]]
            messages = [self.habits.suited(message) for message in form[:-1] + last]
            try:
                text = self.origins.rendered(self.render, {**self.asked, "messages": messages})
            except RejectionError as error:
                rejections.append(error)
            else:
                return _before_end_tag(text) if self.continues else text
        raise rejections[-1]


def _before_end_tag(text: Text) -> Text:
    """As in transformers, a template that trims the tag's own space also trims the message's."""
    end = text.string.rfind(_END_TAG.strip())
    if end < 0:
        raise RejectionError("does not write the last message as it is, so continue_final_message cannot be used")
    return text[: end if text.string.startswith(_END_TAG, end) else len(text.string[:end].rstrip())]


@dataclass(frozen=True)
class _Fitting:
    writer: _Writer
    tokenizer: Tokenizer
    window: int

    def fit(self, instructions: Messages, history: Messages) -> Prompt:
        """A chat can begin where the user speaks, which templates that demand alternating roles accept."""
        users = [number for number, message in enumerate(history) if message["role"] == "user"]
        last = users[-1] if users else 0
        starts = sorted({0, *users, *range(last, len(history))}, reverse=True)
        characters = sum(len(message["content"]) for message in instructions + history)

        def keeping(count: int) -> Prompt | None:
            start = starts[count - 1]
            return self._fitted(instructions, history[start:], alternate=start > last)

        first = len(starts) if characters <= self.window * _LIKELY_TO_FIT else 1
        return _most(keeping, 1, len(starts), first) or self._squeeze(as_one(instructions), history[-1])

    def _squeeze(self, instructions: Messages, newest: dict[str, str]) -> Prompt:
        """Memory gives way down to half the window, then the newest message loses its start, then memory the rest."""
        memory, words = instructions[0]["content"] if instructions else "", newest["content"]

        def keeping(of_memory: int, of_words: int) -> Prompt | None:
            start = [instructions[0] | {"content": memory[:of_memory]}] if of_memory else []
            return self._fitted(start, [newest | {"content": words[len(words) - of_words :]}], alternate=True)

        def within_half(count: int) -> Prompt | None:
            return self._counted(Text.typed(memory[:count]), self.window // 2)

        held = _most(within_half, 0, len(memory), self.window)
        half, least = len(held.text) if held else 0, min(1, len(words))
        prompt = (
            _most(lambda count: keeping(count, len(words)), half, len(memory), half)
            or _most(lambda count: keeping(half, count), least, len(words), self.window)
            or _most(lambda count: keeping(count, least), 0, half, half)
        )
        if prompt is None:
            raise RefusedError(
                f"The chat template leaves no room for a message in {self.window} tokens. Raise max_input_tokens."
            )
        return prompt

    def _fitted(self, instructions: Messages, history: Messages, alternate: bool) -> Prompt | None:
        return self._counted(self.writer.write(instructions, history, alternate), self.window)

    def _counted(self, text: Text, limit: int) -> Prompt | None:
        if overflows(text, self.tokenizer, limit):
            return None
        ids = self.tokenizer.encode(text).ids
        return Prompt(text, ids) if len(ids) <= limit else None


def _most(attempt: Callable[[int], Prompt | None], low: int, high: int, first: int) -> Prompt | None:
    """That of the largest number from `low` to `high` which gives one. It doubles from `first`, then bisects."""
    attempt, good, bad = cache(attempt), low - 1, high + 1
    number = min(max(first, low), high)
    while bad - good > 1:
        good, bad = (number, bad) if attempt(number) else (good, number)
        further = min(2 * good + 1, high) if bad > high else (good + bad) // 2
        number = low if good < low else further
    return attempt(good) if good >= low else None
