"""Renders a conversation with the model's chat template, and drops old turns until it fits `window` tokens."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

from submission.chat.capabilities import TemplateCapabilities
from submission.chat.messages import Messages, merge_messages, message_variants, split_messages
from submission.chat.sandbox import Render, RenderError, SandboxedTemplate
from submission.chat.token_tracker import ControlTokenTracker
from submission.errors import RefusedError
from submission.prompts.prompt import Conversation, OpenAIChat, Prompt, PromptEnding, clearly_exceeds, prompt_ending
from submission.prompts.tagged_text import Encoder, TaggedText

# A chat with at most this many characters per token of the window is first tried whole, and of a longer one first
# a sample. A message's markup counts as some characters. These affect only speed.
_FITTING_CHARS_PER_TOKEN, _SAMPLE_CHARS_PER_TOKEN, _MARKUP_CHARACTERS = 5, 2, 24
# A reward model's window is filled long before this many characters for each token.
_MAX_CHARS_PER_TOKEN = 32
# Marks where a message that is to be continued ends. It is the tag that transformers uses.
_END_TAG = "CONTINUE_FINAL_MESSAGE_TAG "


class ChatFormatter:
    """Builds prompts with a chat template. Its methods raise `TemplateError`.

    `arguments` are the submission's template variables, which are trusted to contain control tokens.
    """

    def __init__(self, template: SandboxedTemplate, arguments: Mapping[str, Any], controls: Collection[str]) -> None:
        self.template, self._arguments, self._tracker = template, arguments, ControlTokenTracker(controls)
        self._capabilities: TemplateCapabilities | None = None

    def prompt(
        self, conversation: Conversation, tokenizer: Encoder, window: int, arguments: Mapping[str, Any] | None = None
    ) -> Prompt:
        """Returns a prompt of at most `window` tokens. `tokenizer` must add no BOS. A request gives `arguments`."""
        with self._renderer(conversation, arguments or {}, prompt_ending(conversation)) as renderer:
            offers_tools = isinstance(conversation, OpenAIChat) and conversation.offers_tools
            if offers_tools and renderer.capabilities.renders_tools(renderer.render):
                raise RefusedError(
                    "This server does not support tools (or functions), which this model's chat template would use. "
                    "Leave them out, or set tool_choice to none."
                )
            return _WindowFitter(renderer, tokenizer, window).fit(*split_messages(conversation))

    def text(self, conversation: Conversation, arguments: Mapping[str, Any] | None = None) -> TaggedText:
        """Returns the prompt's text without truncation."""
        with self._renderer(conversation, arguments or {}, prompt_ending(conversation)) as renderer:
            return renderer.render_messages(*split_messages(conversation))

    def with_reply(self, conversation: Conversation, reply: str, window: int) -> TaggedText:
        """Returns the conversation and the reply for a reward model, without turns that lie far beyond `window`."""
        instructions, history = split_messages(conversation)
        start, budget = len(history), window * _MAX_CHARS_PER_TOKEN
        while start and (budget > 0 or history[start]["role"] != "user"):
            start -= 1
            budget -= len(history[start]["content"]) + 1
        if prompt_ending(conversation) == "continued":
            finished = [*history[start:-1], history[-1] | {"content": history[-1]["content"] + reply.rstrip()}]
        else:
            finished = [*history[start:], {"role": "assistant", "content": reply.strip()}]
        with self._renderer(conversation, {}, "closed") as renderer:
            return renderer.render_messages(instructions, finished, alternate=True)

    @contextmanager
    def _renderer(
        self, conversation: Conversation, request_arguments: Mapping[str, Any], ending: PromptEnding
    ) -> Iterator["_MessageRenderer"]:
        with self.template.renderer() as render:

            def with_arguments(variables: Mapping[str, Any]) -> str:
                return render({**self._arguments, **variables, "add_generation_prompt": ending == "new_reply"})

            self._capabilities = self._capabilities or TemplateCapabilities.probe(with_arguments)
            alternate = not isinstance(conversation, OpenAIChat)
            yield _MessageRenderer(
                with_arguments, self._tracker, request_arguments, self._capabilities, alternate, ending == "continued"
            )


@dataclass(frozen=True)
class _MessageRenderer:
    render: Render
    tracker: ControlTokenTracker
    request_arguments: Mapping[str, Any]
    capabilities: TemplateCapabilities
    # True if turns may be merged so that roles alternate. A chat with explicit roles is refused instead.
    alternate: bool
    # True if the text must end where the last message's content does.
    continues: bool

    def render_messages(self, instructions: Messages, history: Messages, alternate: bool = False) -> TaggedText:
        rejections = []
        for variant in message_variants(instructions, history, alternate or self.alternate):
            last = [message | {"content": message["content"] + _END_TAG * self.continues} for message in variant[-1:]]
            messages = [self.capabilities.adapt(message) for message in variant[:-1] + last]
            try:
                text = self.tracker.render_tagged(self.render, {**self.request_arguments, "messages": messages})
            except RenderError as error:
                rejections.append(error)
            else:
                return _before_end_tag(text) if self.continues else text
        raise rejections[-1]


def _before_end_tag(text: TaggedText) -> TaggedText:
    """Cuts the text at the tag. As in transformers, a template that trims the tag's space trims the message's too."""
    end = text.string.rfind(_END_TAG.strip())
    if end < 0:
        raise RenderError("does not write the last message as it is, so continue_final_message cannot be used")
    return text[: end if text.string.startswith(_END_TAG, end) else len(text.string[:end].rstrip())]


@dataclass(frozen=True)
class _WindowFitter:
    renderer: _MessageRenderer
    tokenizer: Encoder
    window: int

    def fit(self, instructions: Messages, history: Messages) -> Prompt:
        """Drops the oldest turns. What is kept starts with a user's turn, as many templates require."""
        users = [number for number, message in enumerate(history) if message["role"] == "user"]
        last = users[-1] if users else 0
        starts = sorted({0, *users, *range(last, len(history))}, reverse=True)
        # The weight of the chat from each start on, in characters.
        suffixes = list(accumulate(map(_weight, reversed(history)), initial=sum(map(_weight, instructions))))
        weights = [suffixes[len(history) - start] for start in starts]

        @cache
        def keeping(count: int) -> Prompt | None:
            start = starts[count - 1]
            return self._render_if_fits(instructions, history[start:], alternate=start > last)

        if weights[-1] <= self.window * _FITTING_CHARS_PER_TOKEN and (whole := keeping(len(starts))):
            return whole
        # Each attempt renders and encodes a window of text. A short one shows about how many turns will fit.
        guess = max(1, bisect_right(weights, self.window * _SAMPLE_CHARS_PER_TOKEN))
        if sample := keeping(guess):
            guess = bisect_right(weights, weights[guess - 1] * self.window / max(1, len(sample.ids)))
        prompt = _largest_fitting(keeping, 1, len(starts), guess, step=1)
        return prompt or self._truncate_newest(merge_messages(instructions), history[-1])

    def _truncate_newest(self, instructions: Messages, newest: dict[str, str]) -> Prompt:
        """Cuts the system message (`memory`) to half the window, then the newest message's start, then more memory."""
        memory, message = instructions[0]["content"] if instructions else "", newest["content"]

        def keeping(memory_chars: int, message_chars: int) -> Prompt | None:
            start = [instructions[0] | {"content": memory[:memory_chars]}] if memory_chars else []
            end = [newest | {"content": message[len(message) - message_chars :]}]
            return self._render_if_fits(start, end, alternate=True)

        def within_half(count: int) -> Prompt | None:
            return self._encode_if_fits(TaggedText.untrusted(memory[:count]), self.window // 2)

        half_memory = _largest_fitting(within_half, 0, len(memory), self.window)
        half, least = len(half_memory.text) if half_memory else 0, min(1, len(message))
        prompt = (
            _largest_fitting(lambda count: keeping(count, len(message)), half, len(memory), half)
            or _largest_fitting(lambda count: keeping(half, count), least, len(message), self.window)
            or _largest_fitting(lambda count: keeping(count, least), 0, half, half)
        )
        if prompt is None:
            raise RefusedError(
                f"The chat template leaves no room for a message in {self.window} tokens. Raise max_input_tokens."
            )
        return prompt

    def _render_if_fits(self, instructions: Messages, history: Messages, alternate: bool) -> Prompt | None:
        return self._encode_if_fits(self.renderer.render_messages(instructions, history, alternate), self.window)

    def _encode_if_fits(self, text: TaggedText, limit: int) -> Prompt | None:
        if clearly_exceeds(text, self.tokenizer, limit):
            return None
        ids = self.tokenizer.encode(text).ids
        return Prompt(text, ids) if len(ids) <= limit else None


def _weight(message: dict[str, str]) -> int:
    return len(message["content"]) + _MARKUP_CHARACTERS


def _largest_fitting(
    attempt: Callable[[int], Prompt | None], low: int, high: int, first: int, step: int | None = None
) -> Prompt | None:
    """Returns the prompt for the largest number in `low..high` that gives one.

    It moves from `first` by a `step` that doubles, by default as large as `first`, and then bisects.
    """
    attempt, good, bad = cache(attempt), low - 1, high + 1
    number = min(max(first, low), high)
    step = step or number + 1
    while bad - good > 1:
        good, bad = (number, bad) if attempt(number) else (good, number)
        number = max(bad - step, low) if good < low else min(good + step, high) if bad > high else (good + bad) // 2
        step *= 2
    return attempt(good) if good >= low else None
