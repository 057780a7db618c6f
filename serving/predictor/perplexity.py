"""Perplexity and bits per byte of a text, or of the bot's messages in conversations, for the `:score` route."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from serving.engines.base import InferenceEngine
from serving.predictor.formatting import Formatting
from serving.tokenizer import ModelTokenizer
from submission.errors import RefusedError
from submission.prompts.prompt import Conversation, truncate_left
from submission.prompts.tagged_text import TaggedText

_MAX_EXPONENT = 700  # math.exp overflows soon after


@dataclass(frozen=True)
class ScoredPassage:
    """Token ids to run through the model, and which of them to score."""

    ids: list[int]
    scored_positions: list[int]  # never includes position 0
    scored_bytes: int  # of the scored text in UTF-8
    is_complete: bool  # False if the text was truncated to fit `window`, the most tokens that a prompt may have


def text_passage(text: str, tokenizer: ModelTokenizer, window: int) -> tuple[ScoredPassage, str]:
    """Returns the passage for the end of `text` that fits the window, and that end as a string."""
    kept = truncate_left(TaggedText.untrusted(text), tokenizer, window).text
    ids, starts = tokenizer.encode(kept)
    if len(ids) < 2:
        raise RefusedError("text must have at least two tokens.")
    scored_bytes = len(kept.string[max(0, starts[1]) :].encode())
    return ScoredPassage(ids, list(range(1, len(ids))), scored_bytes, len(kept) == len(text)), kept.string


def bot_passage(conversation: Conversation, formatting: Formatting, window: int) -> ScoredPassage:
    """Returns a passage that scores only the bot's words, so that different formatters can be compared."""
    text = formatting.prompt(conversation, window, {}).text
    ids, starts = formatting.tokenizer.encode(text)
    messages = list(_message_spans(conversation, text))
    spans = [(start, end) for start, end, is_bot in messages if is_bot]
    ends = [*starts[1:], len(text)]
    scored_positions = [
        position
        for position in range(1, len(ids))
        # The bytes of one character share their start.
        if any(starts[position] < end and (starts[position] >= start or ends[position] > start) for start, end in spans)
    ]
    scored_bytes = sum(len(text.string[start:end].encode()) for start, end in spans)
    is_complete = len(messages) == len(conversation.chat_history)
    return ScoredPassage(ids[: max(scored_positions, default=0) + 1], scored_positions, scored_bytes, is_complete)


def _message_spans(conversation: Conversation, text: TaggedText) -> Iterator[tuple[int, int, bool]]:
    """Yields each message's start, end and whether it is the bot's, from the last back to one that was truncated."""
    end = len(text)
    for turn in reversed(conversation.chat_history):
        words = turn.message.strip()
        if (end := text.string.rfind(words, 0, end)) < 0:
            return
        yield end, end + len(words), turn.sender == conversation.bot_name


async def score_passages(engine: InferenceEngine, passages: Sequence[ScoredPassage]) -> dict[str, Any]:
    """Returns the fields of a `:score` response. A figure is None if it is not finite or nothing was scored."""
    logprobs: list[float] = []
    for passage in (passage for passage in passages if passage.scored_positions):
        values = await engine.prompt_logprobs(passage.ids)
        logprobs += [values[position - 1] for position in passage.scored_positions]
    loss, scored_bytes = -sum(logprobs), sum(passage.scored_bytes for passage in passages)
    is_finite = bool(logprobs) and math.isfinite(loss) and loss / len(logprobs) < _MAX_EXPONENT
    return {
        "perplexity": math.exp(loss / len(logprobs)) if is_finite else None,
        "bits_per_byte": loss / math.log(2) / scored_bytes if is_finite and scored_bytes else None,
        "whole": all(passage.is_complete for passage in passages),
    }
