"""Pools the replicas' evidence for pairing in one document, so that none is lost with a replica."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress

from pydantic import ValidationError

from arena.events import MAX_VOTES_PER_USER, split_model_key
from arena.pairing import Evidence, Matchmaker
from storage.store import Store
from submission.errors import SlipwayError

_KEY = "pairing.json"
_SCORES = {"model_a": 1.0, "model_b": 0.0, "tie": 0.5}
_MAX_COUNTED_USERS = 100_000
# Beyond this many, the models that have left are forgotten, and then the earliest.
_MAX_MODELS = 3000


class SharedEvidence:
    def __init__(self, matchmaker: Matchmaker, store: Callable[[], Store]) -> None:
        self._matchmaker, self._store = matchmaker, store
        self._votes_by_user: Counter[int] = Counter()

    def record(self, user: int | None, first: str, second: str, winner: str) -> None:
        """Takes in a vote, unless its user has already cast many on one of the two."""
        if user:
            if len(self._votes_by_user) > _MAX_COUNTED_USERS:
                self._votes_by_user.clear()
            self._votes_by_user.update(keys := [hash((user, model)) for model in (first, second)])
            if any(self._votes_by_user[key] > MAX_VOTES_PER_USER for key in keys):
                return
        self._matchmaker.record(first, second, _SCORES[winner])

    async def exchange(self, contestants: Collection[str]) -> None:
        """Adds this replica's new evidence to the document, and takes the sum over."""
        matchmaker = self._matchmaker
        sent, matchmaker.unshared = matchmaker.unshared, Evidence()
        try:
            total = await asyncio.to_thread(self._add, sent, contestants)
        except SlipwayError:
            matchmaker.unshared.merge(sent)
        else:
            total.merge(matchmaker.unshared)
            matchmaker.evidence = total

    def _add(self, new: Evidence, contestants: Collection[str]) -> Evidence:
        total = Evidence()

        def change(stored: bytes | None) -> bytes | None:
            nonlocal total
            total = Evidence()
            with suppress(ValidationError):  # a damaged document costs only some badly chosen pairs
                total = Evidence.model_validate_json(stored or b"{}")
            total.merge(new)
            ordered = sorted(total.models.items(), key=lambda item: split_model_key(item[0])[0] in contestants)
            total.models = dict(ordered[-_MAX_MODELS:])
            return total.model_dump_json().encode() if new.models else None

        self._store().update(_KEY, change)
        return total
