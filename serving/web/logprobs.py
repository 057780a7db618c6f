"""The `logprobs` object of an OpenAI text completion."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from serving.datatypes import MIN_LOGPROB, TokenLogprobs
from serving.errors import BrokenModelError


def format_logprobs(
    ids: list[int], logprobs: list[TokenLogprobs | None], decode: Callable[[int], str]
) -> dict[str, Any]:
    """Builds the object. A prompt's first token has None for its log-probabilities, since nothing precedes it."""
    tokens = [decode(token) for token in ids]
    return {
        "tokens": tokens,
        "token_logprobs": [top and _clamp(top[token]) for token, top in zip(ids, logprobs, strict=True)],
        "top_logprobs": [top and _by_text(top, decode) for top in logprobs],
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }


def _by_text(top: TokenLogprobs, decode: Callable[[int], str]) -> dict[str, float]:
    """Keys log-probabilities by token text. If tokens decode alike, as partial characters do, the likeliest wins."""
    by_text: dict[str, float] = {}
    for token in sorted(top, key=lambda token: -top[token]):
        by_text.setdefault(decode(token), _clamp(top[token]))
    return by_text


def _clamp(value: float) -> float:
    if math.isnan(value):
        raise BrokenModelError
    return max(value, MIN_LOGPROB)
