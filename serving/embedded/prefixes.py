"""Recent prompts with the model's memory of them, so that a conversation's next turn reads only what is new."""

from dataclasses import dataclass
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from serving.embedded.decoder import M

_MOST_ENTRIES = 32
# A prompt's last tokens (its response template) may be written differently once the turn is history.
_REWRITTEN_TAIL = 8


@dataclass(eq=False)
class _Entry(Generic[M]):
    ids: NDArray[np.int64]
    memory: M


class PrefixCache(Generic[M]):
    """Holds at most `budget` tokens, and drops the least recently used prompt first."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: list[_Entry[M]] = []

    @property
    def tokens(self) -> int:
        return sum(len(entry.ids) for entry in self._entries)

    def longest(self, ids: list[int]) -> tuple[M | None, int]:
        """The memory that shares the longest start with `ids`, and that start's length."""
        wanted = np.array(ids)
        best = max(self._entries, key=lambda entry: _shared(entry.ids, wanted), default=None)
        return (best.memory, _shared(best.ids, wanted)) if best else (None, 0)

    def add(self, ids: list[int], memory: M) -> None:
        if len(ids) > self._budget:
            return
        new = _Entry(np.array(ids), memory)
        self._entries = [old for old in self._entries if _shared(old.ids, new.ids) < len(old.ids) - _REWRITTEN_TAIL]
        self._entries.append(new)
        while self.tokens > self._budget or len(self._entries) > _MOST_ENTRIES:
            del self._entries[0]


def _shared(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
