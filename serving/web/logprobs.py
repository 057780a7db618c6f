"""The `logprobs` of a text completion, in OpenAI's shape."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from serving.asking import IMPOSSIBLE, Place
from serving.errors import BrokenModelError


def written(ids: Sequence[int], places: Sequence[Place | None], text_of: Callable[[int], str]) -> dict[str, Any]:
    """A prompt's first token has no place, since nothing comes before it."""
    tokens = [text_of(token) for token in ids]
    return {
        "tokens": tokens,
        "token_logprobs": [place and _number(place[token]) for token, place in zip(ids, places, strict=True)],
        "top_logprobs": [place and _by_text(place, text_of) for place in places],
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }


def _by_text(place: Place, text_of: Callable[[int], str]) -> dict[str, float]:
    """Of tokens that read the same, as parts of characters do, the likeliest stands."""
    named: dict[str, float] = {}
    for token in sorted(place, key=lambda token: -place[token]):
        named.setdefault(text_of(token), _number(place[token]))
    return named


def _number(value: float) -> float:
    if math.isnan(value):
        raise BrokenModelError
    return max(value, IMPOSSIBLE)
