"""The prefix cache: KV caches of recent prompts, so that a conversation's next turn prefills only its new tokens."""

from typing import Generic

import numpy as np
from numpy.typing import NDArray

from serving.engines.embedded.decoder import CacheT

_MAX_ENTRIES = 32
# A prompt's last tokens (its response template) may be formatted differently in the next turn's history.
_REWRITTEN_TAIL = 8


class PrefixCache(Generic[CacheT]):
    """Holds at most `budget` tokens, and drops the least recently used prompt first."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: list[tuple[NDArray[np.int64], CacheT]] = []  # each prompt's ids and KV cache

    @property
    def tokens(self) -> int:
        return sum(len(ids) for ids, _ in self._entries)

    def longest(self, ids: list[int]) -> tuple[CacheT | None, int]:
        """Returns the KV cache that shares the longest prefix with `ids`, and the length of that prefix."""
        prompt = np.array(ids)
        matches = ((cache, _common_prefix(old, prompt)) for old, cache in self._entries)
        return max(matches, key=lambda match: match[1], default=(None, 0))

    def add(self, ids: list[int], cache: CacheT) -> None:
        if len(ids) > self._budget:
            return
        new = np.array(ids)
        kept = [(old, kv) for old, kv in self._entries if _common_prefix(old, new) < len(old) - _REWRITTEN_TAIL]
        self._entries = [*kept, (new, cache)]
        while self.tokens > self._budget or len(self._entries) > _MAX_ENTRIES:
            del self._entries[0]


def _common_prefix(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
