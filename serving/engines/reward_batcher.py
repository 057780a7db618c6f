"""Scores the candidates of several requests in one batch of the reward model."""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from serving.engines.base import SOLE_CALLER, Caller
from serving.engines.time_slicer import TimeSlicer

if TYPE_CHECKING:
    from serving.engines.reward import RewardModel


@dataclass(frozen=True)
class _Job:
    """Rows of one request that fit in one batch."""

    rows: list[list[int]]
    caller: Caller
    scores: asyncio.Future[list[float]]


class RewardBatcher:
    """Whatever arrives while a batch runs goes into the next, so no request waits for others to come.

    Callers take turns. A padded batch has at most `batch_tokens`, for which the model's memory was measured.
    """

    def __init__(self, model: "RewardModel", batch_tokens: int, slicer: TimeSlicer) -> None:
        self.tokenizer, self.context = model.tokenizer, model.context
        self._model, self._batch_tokens, self._slicer = model, batch_tokens, slicer
        # The caller that was served last comes last.
        self._waiting: dict[str, deque[_Job]] = {}
        self._worker: asyncio.Task[None] | None = None

    async def score_rows(self, rows: list[list[int]], caller: Caller = SOLE_CALLER) -> list[float]:
        count, loop = max(1, self._batch_tokens // max([1, *map(len, rows)])), asyncio.get_running_loop()
        jobs = [_Job(rows[start : start + count], caller, loop.create_future()) for start in range(0, len(rows), count)]
        for job in jobs:
            self._waiting.setdefault(caller.name, deque()).append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return [score for scores in await asyncio.gather(*(job.scores for job in jobs)) for score in scores]

    async def _work(self) -> None:
        while batch := self._next_batch():
            await self._score(batch)

    def _next_batch(self) -> list[_Job]:
        batch: list[_Job] = []
        while self._waiting:
            name, jobs = next(iter(self._waiting.items()))
            if not jobs[0].scores.cancelled():
                rows = [row for job in (*batch, jobs[0]) for row in job.rows]
                if batch and len(rows) * max(map(len, rows)) > self._batch_tokens:
                    break
                batch.append(jobs[0])
            self._waiting.pop(name).popleft()
            if jobs:
                self._waiting[name] = jobs
        return batch

    async def _score(self, batch: list[_Job]) -> None:
        rows = [row for job in batch for row in job.rows]
        try:
            scores = await self._slicer.run(lambda _: self._model.score(rows), batch[0].caller)
        except Exception as error:
            # One request's rows must not fail the others.
            for job in batch:
                if len(batch) > 1:
                    await self._score([job])
                elif not job.scores.done():
                    job.scores.set_exception(error)
            return
        for job in batch:
            own, scores = scores[: len(job.rows)], scores[len(job.rows) :]
            if not job.scores.done():
                job.scores.set_result(own)
