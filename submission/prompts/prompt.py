"""Conversations, and their formatting with a `Formatter`'s five templates into a prompt of at most `window` tokens.

Tokens are always counted on the whole prompt, since they merge across the boundaries of its parts. Only about a
window's worth of text is ever tokenized, however long the history is.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from submission.base_model import FrozenModel
from submission.errors import RefusedError
from submission.prompts.tagged_text import Encoder, TaggedText
from submission.spec import PLACEHOLDER, Formatter

# A first guess at the characters per token. It affects only speed.
_CHARACTERS_PER_TOKEN = 5
# No text averages more characters per token than this.
_MAX_CHARACTERS_PER_TOKEN = 256
# Extra tokens to encode beyond the window, so that a token split by that guess is always cut off.
_MARGIN = 32
_EMPTY = TaggedText()

SYSTEM_ROLES = ("system", "developer")

SpeakerName = Annotated[str, Field(max_length=256)]
# How a prompt ends: with the opening of the bot's next turn, after the last message, or inside that message.
PromptEnding = Literal["new_reply", "closed", "continued"]


class HistoryMessage(FrozenModel):
    model_config = ConfigDict(extra="ignore")

    sender: SpeakerName
    message: str


class Conversation(FrozenModel):
    memory: str = ""  # the bot's persona, like a system message
    # The scene that opens the chat. None leaves out `prompt_template`, which an empty text does not.
    prompt: str | None = ""
    chat_history: tuple[HistoryMessage, ...] = ()
    bot_name: SpeakerName = "Bot"
    user_name: SpeakerName = "User"


class Turn(HistoryMessage):
    """A message with an explicit role. The five templates use `sender`, and a chat template gets `name`."""

    role: Literal["system", "developer", "user", "assistant"]
    name: SpeakerName | None = None
    # The assistant's reasoning before this message. Only a chat template uses it.
    reasoning: str | None = None


class OpenAIChat(Conversation):
    """A conversation of `Turn`s, from an OpenAI request. Its memory is the text of the leading system messages."""

    instructions: tuple[Turn, ...] = ()
    ending: PromptEnding = "new_reply"
    # True if the request lets the model call tools.
    offers_tools: bool = False


def prompt_ending(conversation: Conversation) -> PromptEnding:
    return conversation.ending if isinstance(conversation, OpenAIChat) else "new_reply"


@dataclass(frozen=True)
class Prompt:
    text: TaggedText
    ids: list[int]


@dataclass(frozen=True)
class _Segment:
    """A filled template: the memory, prompt or message, and the template's text before and after it."""

    before: TaggedText
    content: TaggedText
    after: TaggedText

    @property
    def whole(self) -> TaggedText:
        return self.before + self.content + self.after

    def with_content(self, content: str | None) -> "_Segment":
        return _Segment(self.before, TaggedText.untrusted(content or ""), self.after)


def format_prompt(conversation: Conversation, formatter: Formatter, tokenizer: Encoder, window: int) -> Prompt:
    """Returns the memory, prompt, history and response template, truncated to `window` tokens."""
    memory, parts, response = _fill_all(conversation, formatter)
    response = _EMPTY if prompt_ending(conversation) == "closed" else response
    head = _truncate_memory(memory, tokenizer, window // 2)
    *older, newest = parts or [_Segment(_EMPTY, _EMPTY, _EMPTY)]
    texts = _recent_texts(older, window)
    cuts = list(accumulate(map(len, texts), initial=0)) if formatter.truncate_by_message else None
    prompt = _keep_end(head, TaggedText.join(texts), newest.whole + response, tokenizer, window, cuts)
    return prompt or _truncate_newest(head, newest, response, tokenizer, window)


def format_conversation(conversation: Conversation, formatter: Formatter, window: int) -> TaggedText:
    """Returns the text for a reward model. It is untruncated, except for a start far beyond `window` tokens."""
    memory, parts, response = _fill_all(conversation, formatter)
    return TaggedText.join(_recent_texts([memory, *parts], window)) + response


def truncate_left(text: TaggedText, tokenizer: Encoder, window: int) -> Prompt:
    """Returns the end of `text` that fits in `window` tokens, which is empty if not even one character fits."""
    return _keep_end(_EMPTY, text, _EMPTY, tokenizer, window) or Prompt(_EMPTY, [])


def _fill_all(conversation: Conversation, formatter: Formatter) -> tuple[_Segment, list[_Segment], TaggedText]:
    names = {"bot_name": conversation.bot_name, "user_name": conversation.user_name}

    @cache
    def filler(role: str, name: str | None) -> Callable[[str], _Segment]:
        # A system message within the history is narration, so it takes the prompt template.
        narrates = role in SYSTEM_ROLES and "{prompt}" in formatter.prompt_template
        key = "bot_name" if role == "assistant" else "user_name"
        template = formatter.bot_template if role == "assistant" else formatter.user_template
        turn_names = names if name is None or role in SYSTEM_ROLES else names | {key: name}
        return _fill(formatter.prompt_template if narrates else template, turn_names).with_content

    parts = [
        filler(turn.role, turn.sender)(turn.message)
        if isinstance(turn, Turn)
        else filler("assistant" if turn.sender == conversation.bot_name else "user", None)(turn.message)
        for turn in conversation.chat_history
    ]
    if conversation.prompt is not None:
        parts.insert(0, _fill(formatter.prompt_template, names, conversation.prompt))
    memory = _fill(formatter.memory_template, names, conversation.memory)
    if prompt_ending(conversation) == "continued":
        return memory, [*parts[:-1], replace(parts[-1], after=_EMPTY)], _EMPTY
    return memory, parts, _fill(formatter.response_template, names).whole


def _fill(template: str, names: dict[str, str], content: str = "") -> _Segment:
    """Fills a template in one pass, so that braces in a value are never read as placeholders."""
    sides: list[list[TaggedText]] = [[]]
    for index, piece in enumerate(PLACEHOLDER.split(template)):
        if index % 2 == 0:
            sides[-1].append(TaggedText.trusted(piece))
        elif piece in names:
            sides[-1].append(TaggedText.untrusted(names[piece]))
        else:
            sides.append([])
    if len(sides) == 1:
        return _Segment(TaggedText.join(sides[0]), _EMPTY, _EMPTY)
    return _Segment(TaggedText.join(sides[0]), TaggedText.untrusted(content), TaggedText.join(sides[1]))


def _recent_texts(parts: list[_Segment], window: int) -> list[TaggedText]:
    """Renders only the last parts, since a template can repeat a long name hundreds of times in each."""
    texts, budget = [], (window + _MARGIN) * _MAX_CHARACTERS_PER_TOKEN
    for part in reversed(parts):
        texts.append(part.whole)
        budget -= len(texts[-1])
        if budget < 0:
            break
    return texts[::-1]


def _truncate_memory(memory: _Segment, tokenizer: Encoder, limit: int) -> TaggedText:
    """Cuts the end of the memory. Its template is cut only if the template alone is too long."""
    kept = _keep_start(memory.before, memory.content, memory.after, tokenizer, limit)
    if kept is None:
        kept = _keep_start(_EMPTY, memory.whole, _EMPTY, tokenizer, limit)
    return kept or _EMPTY


def _truncate_newest(
    memory: TaggedText, newest: _Segment, response: TaggedText, tokenizer: Encoder, window: int
) -> Prompt:
    """Fits an overlong newest message by cutting its start, then its template, and then the memory."""
    older, last = newest.content[:-1], newest.content[-1:]
    for head, tail in ((memory + newest.before, last + newest.after + response), (memory, last + response)):
        if prompt := _keep_end(head, older, tail, tokenizer, window):
            return prompt
    text = _keep_start(_EMPTY, memory, last + response, tokenizer, window)
    if text is None:
        raise RefusedError(
            f"The response template, with its names filled in, leaves no room for a message in {window} tokens. "
            "Shorten bot_name or response_template, or raise max_input_tokens."
        )
    return Prompt(text, tokenizer.encode(text).ids)


def _keep_end(
    head: TaggedText,
    body: TaggedText,
    tail: TaggedText,
    tokenizer: Encoder,
    limit: int,
    cuts: Sequence[int] | None = None,
) -> Prompt | None:
    """Returns `head`, as much of the end of `body` as fits, and `tail`. The body starts at one of `cuts`, if given."""
    max_chars = (limit + _MARGIN) * _CHARACTERS_PER_TOKEN
    if len(tail) > max_chars and clearly_exceeds(tail, tokenizer, limit):
        return None
    while True:
        start = max(0, len(body) - max_chars)
        text = head + body[start:] + tail
        tokens = tokenizer.encode(text)
        if start == 0 or len(tokens.ids) > limit + _MARGIN:
            break
        max_chars *= 2
    while (excess := len(tokens.ids) - limit) > 0:
        if start == len(body):
            return None
        first_kept = bisect_left(tokens.starts, len(head)) + excess
        skipped = tokens.starts[first_kept] - len(head) if first_kept < len(tokens.ids) else len(body)
        start = min(start + max(skipped, 1), len(body))
        start = cuts[bisect_left(cuts, start)] if cuts else start
        text = head + body[start:] + tail
        tokens = tokenizer.encode(text)
    return Prompt(text, tokens.ids)


def _keep_start(
    head: TaggedText, body: TaggedText, tail: TaggedText, tokenizer: Encoder, limit: int
) -> TaggedText | None:
    """Returns `head`, as much of the start of `body` as fits, and `tail`."""
    max_chars = (limit + _MARGIN) * _CHARACTERS_PER_TOKEN
    while True:
        end = min(max_chars, len(body))
        tokens = tokenizer.encode(head + body[:end] + tail)
        if end == len(body) or len(tokens.ids) > limit + _MARGIN:
            break
        max_chars *= 2
    while (excess := len(tokens.ids) - limit) > 0:
        if end == 0:
            return None
        first_dropped = max(0, bisect_left(tokens.starts, len(head) + end) - excess)
        end = max(0, min(end - 1, tokens.starts[first_dropped] - len(head)))
        tokens = tokenizer.encode(head + body[:end] + tail)
    return head + body[:end] + tail


def clearly_exceeds(text: TaggedText, tokenizer: Encoder, limit: int) -> bool:
    """Returns whether a suffix of `text` is well over `limit` tokens, without tokenizing all of a huge message."""
    max_chars = 2 * (limit + _MARGIN) * _CHARACTERS_PER_TOKEN
    while max_chars < len(text):
        if len(tokenizer.encode(text[-max_chars:]).ids) > limit + _MARGIN:
            return True
        max_chars *= 2
    return False
