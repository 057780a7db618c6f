"""A conversation becomes a prompt that fits the model's window.

Every result is counted as the whole that the model gets, since tokens merge across the seams of its parts. Only about
a window's worth of text is ever tokenized, however long the history is.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from submission.base_model import Model
from submission.errors import RefusedError
from submission.prompts.text import Text, Tokenizer
from submission.spec import PLACEHOLDER, Formatter

# A first guess at the characters that fill a token of the window. It decides speed only.
_CHARACTERS_PER_TOKEN = 5
# No text averages more characters than this for each token.
_LONGEST_TOKEN = 256
# Tokens read beyond the window, so that the ragged edge of that guess is always cut away.
_MARGIN = 32
_NOTHING = Text()

INSTRUCTING = ("system", "developer")

Name = Annotated[str, Field(max_length=256)]
# How a prompt ends: with the opening of the bot's next turn, after the last message, or inside that message.
Ending = Literal["new_reply", "closed", "continued"]


class Message(Model):
    model_config = ConfigDict(extra="ignore")

    sender: Name
    message: str


class Conversation(Model):
    memory: str = ""
    # None leaves the prompt template out; an empty prompt still gets it.
    prompt: str | None = ""
    chat_history: tuple[Message, ...] = ()
    bot_name: Name = "Bot"
    user_name: Name = "User"


class Turn(Message):
    """A message that comes with its role. `sender` fills the five templates; a chat template gets `name`."""

    role: Literal["system", "developer", "user", "assistant"]
    name: Name | None = None
    # What the assistant thought before this message. Only a chat template has a place for it.
    reasoning: str | None = None


class Chat(Conversation):
    """A conversation of `Turn`s. Its memory is the text of the leading ones that instruct."""

    instructions: tuple[Turn, ...] = ()
    ending: Ending = "new_reply"
    # Whether the request lets the model call tools.
    offers_tools: bool = False


def ending_of(conversation: Conversation) -> Ending:
    return conversation.ending if isinstance(conversation, Chat) else "new_reply"


@dataclass(frozen=True)
class Prompt:
    text: Text
    ids: list[int]


@dataclass(frozen=True)
class _Part:
    """A filled template: the memory, prompt or message, and what stands around it."""

    before: Text
    content: Text
    after: Text

    @property
    def whole(self) -> Text:
        return self.before + self.content + self.after

    def holding(self, content: str | None) -> "_Part":
        return _Part(self.before, Text.typed(content or ""), self.after)


def format_prompt(conversation: Conversation, formatter: Formatter, tokenizer: Tokenizer, window: int) -> Prompt:
    """Memory, prompt, history and the response template, in at most `window` tokens."""
    memory, parts, response = _fill_all(conversation, formatter)
    response = _NOTHING if ending_of(conversation) == "closed" else response
    head = _hold_memory(memory, tokenizer, window // 2)
    *older, newest = parts or [_Part(_NOTHING, _NOTHING, _NOTHING)]
    texts = _recent(older, window)
    cuts = list(accumulate(map(len, texts), initial=0)) if formatter.truncate_by_message else None
    prompt = _keep_end(head, Text.join(texts), newest.whole + response, tokenizer, window, cuts)
    return prompt or _squeeze(head, newest, response, tokenizer, window)


def write_conversation(conversation: Conversation, formatter: Formatter, window: int) -> Text:
    """The same text for `cut_from_left`: uncut, but for a start that is far beyond the reach of `window` tokens."""
    memory, parts, response = _fill_all(conversation, formatter)
    return Text.join(_recent([memory, *parts], window)) + response


def cut_from_left(text: Text, tokenizer: Tokenizer, window: int) -> Prompt:
    """The end of `text` that fits in `window` tokens. It is empty if not even the last character fits."""
    return _keep_end(_NOTHING, text, _NOTHING, tokenizer, window) or Prompt(_NOTHING, [])


def _fill_all(conversation: Conversation, formatter: Formatter) -> tuple[_Part, list[_Part], Text]:
    names = {"bot_name": conversation.bot_name, "user_name": conversation.user_name}

    @cache
    def filled(role: str, name: str | None) -> Callable[[str], _Part]:
        # A late instruction is narration, as the prompt is.
        narrates = role in INSTRUCTING and "{prompt}" in formatter.prompt_template
        key, template = (
            ("bot_name", formatter.bot_template) if role == "assistant" else ("user_name", formatter.user_template)
        )
        own = names if name is None or role in INSTRUCTING else names | {key: name}
        return _fill(formatter.prompt_template if narrates else template, own).holding

    parts = [
        filled(turn.role, turn.sender)(turn.message)
        if isinstance(turn, Turn)
        else filled("assistant" if turn.sender == conversation.bot_name else "user", None)(turn.message)
        for turn in conversation.chat_history
    ]
    if conversation.prompt is not None:
        parts.insert(0, _fill(formatter.prompt_template, names, conversation.prompt))
    memory = _fill(formatter.memory_template, names, conversation.memory)
    if ending_of(conversation) == "continued":
        return memory, [*parts[:-1], replace(parts[-1], after=_NOTHING)], _NOTHING
    return memory, parts, _fill(formatter.response_template, names).whole


def _fill(template: str, names: dict[str, str], content: str = "") -> _Part:
    """One pass over the template alone, so that braces in a value are never read as placeholders."""
    sides: list[list[Text]] = [[]]
    for index, piece in enumerate(PLACEHOLDER.split(template)):
        if index % 2 == 0:
            sides[-1].append(Text.trusted(piece))
        elif piece in names:
            sides[-1].append(Text.typed(names[piece]))
        else:
            sides.append([])
    if len(sides) == 1:
        return _Part(Text.join(sides[0]), _NOTHING, _NOTHING)
    return _Part(Text.join(sides[0]), Text.typed(content), Text.join(sides[1]))


def _recent(parts: list[_Part], window: int) -> list[Text]:
    """Writes out only the last parts, since a template can repeat a long name hundreds of times in each."""
    texts, room = [], (window + _MARGIN) * _LONGEST_TOKEN
    for part in reversed(parts):
        texts.append(part.whole)
        room -= len(texts[-1])
        if room < 0:
            break
    return texts[::-1]


def _hold_memory(memory: _Part, tokenizer: Tokenizer, limit: int) -> Text:
    """The memory loses its end. Its template is cut only if the template alone is too long."""
    kept = _keep_start(memory.before, memory.content, memory.after, tokenizer, limit)
    if kept is None:
        kept = _keep_start(_NOTHING, memory.whole, _NOTHING, tokenizer, limit)
    return kept or _NOTHING


def _squeeze(memory: Text, newest: _Part, response: Text, tokenizer: Tokenizer, window: int) -> Prompt:
    """The newest message is too long by itself: it loses its start, then its template, and then memory gives way."""
    older, last = newest.content[:-1], newest.content[-1:]
    for head, tail in ((memory + newest.before, last + newest.after + response), (memory, last + response)):
        if prompt := _keep_end(head, older, tail, tokenizer, window):
            return prompt
    text = _keep_start(_NOTHING, memory, last + response, tokenizer, window)
    if text is None:
        raise RefusedError(
            f"The response template, with its names filled in, leaves no room for a message in {window} tokens. "
            "Shorten bot_name or response_template, or raise max_input_tokens."
        )
    return Prompt(text, tokenizer.encode(text).ids)


def _keep_end(
    head: Text, body: Text, tail: Text, tokenizer: Tokenizer, limit: int, cuts: Sequence[int] | None = None
) -> Prompt | None:
    """`head`, as much of the end of `body` as fits, and `tail`. With `cuts`, the body may start only at those."""
    reach = (limit + _MARGIN) * _CHARACTERS_PER_TOKEN
    if len(tail) > reach and overflows(tail, tokenizer, limit):
        return None
    while True:
        start = max(0, len(body) - reach)
        text = head + body[start:] + tail
        tokens = tokenizer.encode(text)
        if start == 0 or len(tokens.ids) > limit + _MARGIN:
            break
        reach *= 2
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


def _keep_start(head: Text, body: Text, tail: Text, tokenizer: Tokenizer, limit: int) -> Text | None:
    """`head`, as much of the start of `body` as fits, and `tail`."""
    reach = (limit + _MARGIN) * _CHARACTERS_PER_TOKEN
    while True:
        end = min(reach, len(body))
        tokens = tokenizer.encode(head + body[:end] + tail)
        if end == len(body) or len(tokens.ids) > limit + _MARGIN:
            break
        reach *= 2
    while (excess := len(tokens.ids) - limit) > 0:
        if end == 0:
            return None
        first_dropped = max(0, bisect_left(tokens.starts, len(head) + end) - excess)
        end = max(0, min(end - 1, tokens.starts[first_dropped] - len(head)))
        tokens = tokenizer.encode(head + body[:end] + tail)
    return head + body[:end] + tail


def overflows(text: Text, tokenizer: Tokenizer, limit: int) -> bool:
    """True if some end of `text` is already well over `limit`, which spares tokenizing all of a huge message."""
    reach = (limit + _MARGIN) * _CHARACTERS_PER_TOKEN
    while reach < len(text):
        if len(tokenizer.encode(text[-reach:]).ids) > limit + _MARGIN:
            return True
        reach *= 2
    return False
