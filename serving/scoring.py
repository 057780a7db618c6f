"""How likely the model finds a text, or what the bot says in conversations."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from serving.engine import Engine
from serving.formatting import FiveTemplates, OwnTemplate
from serving.tokenizer import ModelTokenizer
from submission.errors import RefusedError
from submission.prompts.prompt import Conversation, cut_from_left
from submission.prompts.text import Text

_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Passage:
    ids: list[int]
    # The places of the tokens that count, none of them the first, and the size of their text in UTF-8.
    counted: list[int]
    size: int
    # False if some of it did not fit the window.
    whole: bool


def text_passage(text: str, tokenizer: ModelTokenizer, window: int) -> tuple[Passage, str]:
    """Of the end of `text` that fits, and that end."""
    kept = cut_from_left(Text.typed(text), tokenizer, window).text
    ids, starts = tokenizer.encode(kept)
    if len(ids) < 2:
        raise RefusedError("text must have at least two tokens.")
    size = len(kept.string[max(0, starts[1]) :].encode())
    return Passage(ids, list(range(1, len(ids))), size, len(kept) == len(text)), kept.string


def bot_passage(conversation: Conversation, formatting: FiveTemplates | OwnTemplate, window: int) -> Passage:
    """Only the bot's words count, so formatters that write more around them, or less, can be compared."""
    text = formatting.prompt(conversation, window, {}).text
    ids, starts = formatting.tokenizer.encode(text)
    found = list(_spans(conversation, text))
    spans = [(start, end) for start, end, is_bot in found if is_bot]
    ends = [*starts[1:], len(text)]
    counted = [
        place
        for place in range(1, len(ids))
        # The bytes of one character share their start.
        if any(starts[place] < end and (starts[place] >= start or ends[place] > start) for start, end in spans)
    ]
    size = sum(len(text.string[start:end].encode()) for start, end in spans)
    return Passage(ids[: max(counted, default=0) + 1], counted, size, len(found) == len(conversation.chat_history))


def _spans(conversation: Conversation, text: Text) -> Iterator[tuple[int, int, bool]]:
    """Where each message lies in the prompt and whether it is the bot's, from the last back to one that was cut."""
    end = len(text)
    for turn in reversed(conversation.chat_history):
        words = turn.message.strip()
        if (end := text.string.rfind(words, 0, end)) < 0:
            return
        yield end, end + len(words), turn.sender == conversation.bot_name


async def likelihood(engine: Engine, passages: Sequence[Passage]) -> dict[str, Any]:
    """As `:score` gives it. A figure that is not finite, or is of nothing, is None."""
    logprobs: list[float] = []
    for passage in (passage for passage in passages if passage.counted):
        values = await engine.logprobs(passage.ids)
        logprobs += [values[place - 1] for place in passage.counted]
    loss, size = -sum(logprobs), sum(passage.size for passage in passages)
    is_finite = bool(logprobs) and math.isfinite(loss) and loss / len(logprobs) < _LARGEST_EXPONENT
    return {
        "perplexity": math.exp(loss / len(logprobs)) if is_finite else None,
        "bits_per_byte": loss / math.log(2) / size if is_finite and size else None,
        "whole": all(passage.whole for passage in passages),
    }
