import asyncio
import threading
from types import SimpleNamespace

import pytest
import torch

from serving.engines.base import Caller
from serving.engines.reward import RewardModel
from serving.engines.reward_batcher import RewardBatcher
from serving.engines.time_slicer import TimeSlicer
from serving.errors import BrokenModelError


def scored_together(run, requests, batch_tokens, cancelled=()):
    """Sends each (caller, rows) while the model is busy. Returns the batches and the outcomes. A 0 breaks the model."""
    batches, busy, free = [], threading.Event(), threading.Event()

    def score(rows):
        busy.set()
        free.wait()
        batches.append([row[0] for row in rows])
        if [0] in rows:
            raise BrokenModelError("reward model")
        return [float(sum(row)) for row in rows]

    async def send():
        batcher = RewardBatcher(SimpleNamespace(tokenizer=None, context=None, score=score), batch_tokens, TimeSlicer())
        first = asyncio.ensure_future(batcher.score_rows([[99]]))
        await asyncio.to_thread(busy.wait)
        calls = [asyncio.ensure_future(batcher.score_rows(rows, Caller(name))) for name, rows in requests]
        await asyncio.sleep(0)
        for number in cancelled:
            calls[number].cancel()
        free.set()
        await first
        return await asyncio.gather(*calls, return_exceptions=True)

    outcomes = run(send())
    return batches[1:], outcomes


def test_requests_share_a_batch_and_callers_take_turns(run):
    requests = [("flood", [[n], [n]]) for n in (1, 2, 3)] + [("quiet", [[4], [5]])]
    batches, scores = scored_together(run, requests, 4)
    assert batches == [[1, 1, 4, 5], [2, 2, 3, 3]] and scores == [[1, 1], [2, 2], [3, 3], [4, 5]]


def test_a_padded_batch_stays_within_its_tokens(run):
    batches, scores = scored_together(run, [("a", [[1] * 4, [2], [3]]), ("b", [[4]])], 8)
    assert batches == [[1, 2], [4, 3]] and scores == [[4, 2, 3], [4]]


def test_a_request_that_fails_or_is_cancelled_costs_the_others_nothing(run):
    batches, outcomes = scored_together(run, [("a", [[1]]), ("b", [[0]]), ("c", [[2]]), ("d", [[3]])], 8, cancelled=[2])
    assert [type(each) for each in outcomes] == [list, BrokenModelError, asyncio.CancelledError, list]
    assert (outcomes[0], outcomes[3]) == ([1], [3]) and 2 not in batches[0]


@pytest.mark.parametrize("scale", [1, 1e7], ids=["in range", "overflowing"])
def test_products_in_fp16_give_fp32_scores_and_end_at_the_first_overflow(artifact, scale):
    model, rows = RewardModel(artifact(role="reward")), [[5, 6, 7, 8], [9, 10]]
    next(each for each in model._model.base_model.modules() if isinstance(each, torch.nn.Linear)).weight.mul_(scale)
    exact, model.product_dtype = model.score(rows), torch.float16
    scores = model.score(rows)
    assert model.product_dtype == (torch.float16 if scale == 1 else torch.float32)
    assert scores == pytest.approx(exact, abs=0.01) and (scores != exact) == (scale == 1)
    assert torch.tensor(scores).half().tolist() != scores
