"""The prefix cache: KV caches of recent prompts, so that a conversation's next turn prefills only its new tokens."""

from collections.abc import Hashable
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from serving.engines.embedded.decoder import CacheT

_MAX_ENTRIES = 32  # for each owner
# A prompt's last tokens (its response template) may be formatted differently in the next turn's history.
_REWRITTEN_TAIL = 8


class PrefixCache(Generic[CacheT]):
    """Holds at most `budget` tokens. No owner sees another's prompts, and the one with the most loses its oldest."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: dict[Hashable, list[tuple[NDArray[np.int64], CacheT]]] = {}  # each prompt's ids and KV cache

    @property
    def tokens(self) -> int:
        return sum(map(self._tokens_of, self._entries))

    def longest(self, ids: list[int], owner: Hashable = None) -> tuple[CacheT | None, int]:
        """Returns the KV cache that shares the longest prefix with `ids`, and the length of that prefix."""
        prompt = np.array(ids)
        matches = ((cache, _common_prefix(old, prompt)) for old, cache in self._entries.get(owner, []))
        return max(matches, key=lambda match: match[1], default=(None, 0))

    def add(self, ids: list[int], cache: CacheT, owner: Hashable = None) -> None:
        if len(ids) > self._budget:
            return
        new, own = np.array(ids), self._entries.pop(owner, [])
        kept = [(old, kv) for old, kv in own if _common_prefix(old, new) < len(old) - _REWRITTEN_TAIL]
        self._entries[owner] = [*kept, (new, cache)][-_MAX_ENTRIES:]
        while self.tokens > self._budget:
            # The new prompt is spared, or idle owners could keep it out for good.
            others = (each for each in self._entries if each != owner or len(self._entries[owner]) > 1)
            largest = max(others, key=self._tokens_of)
            del self._entries[largest][0]
            if not self._entries[largest]:
                del self._entries[largest]

    def _tokens_of(self, owner: Hashable) -> int:
        return sum(len(ids) for ids, _ in self._entries[owner])


def _common_prefix(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
