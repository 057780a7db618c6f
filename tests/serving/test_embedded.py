"""The calls that the embedded engine makes to its decoder, which determine its cost."""

import asyncio
import threading

import numpy as np
import pytest

from serving.engines.base import GenerationRequest
from serving.engines.embedded.engine import EmbeddedEngine
from serving.engines.embedded.prefix_cache import PrefixCache
from serving.engines.hardware import usable_cores
from serving.tokenizer import ModelTokenizer
from submission.spec import GenerationParams
from tests.serving.vocabularies import byte_level

END, WORD = 1, 80


class RecordingDecoder:
    """A decoder in which candidate n ends after n + 2 tokens."""

    description, bytes_per_token, prefill_chunk = "recorder", 1, 10

    def __init__(self):
        self.tokens_read, self.batches, self.on_work = 0, [], lambda: None

    def new_cache(self, earlier, kept, capacity):
        return object()

    def prefill(self, memory, start, ids, wanted):
        self.on_work()
        self.tokens_read += len(ids)
        return self.logits([WORD])

    def start_decoding(self, memory, length, count, steps):
        self.batches = []

        def step(running, ids):
            self.on_work()
            self.batches.append(running)
            return self.logits([END if number < len(self.batches) else WORD for number in running])

        return step

    def logits(self, tokens):
        return 100 * np.eye(100, dtype=np.float32)[tokens]


@pytest.fixture
def decoder():
    return RecordingDecoder()


@pytest.fixture
def engine(decoder, run):
    engine = EmbeddedEngine(decoder, ModelTokenizer(byte_level()), [END], 1000)
    yield engine


def job(prompt, best_of=3):
    return GenerationRequest(list(prompt), GenerationParams(best_of=best_of))


def test_the_prompt_is_read_once_and_finished_candidates_leave_the_batch(run, engine, decoder):
    generation = run(engine.generate(job(range(35))))
    assert decoder.tokens_read == 35
    assert decoder.batches == [[0, 1, 2], [1, 2], [2]]
    assert [candidate.reply.tokens for candidate in generation.candidates] == [2, 3, 4]


def test_the_next_turn_reads_only_what_is_new_even_after_another_conversation(run, engine, decoder):
    prompts = [range(50), range(100, 140), range(62), range(62)]
    assert [run(engine.generate(job(prompt))).cached_tokens for prompt in prompts] == [0, 0, 50, 61]
    assert decoder.tokens_read == 50 + 40 + 12 + 1


@pytest.mark.parametrize(("calls", "tokens_read", "steps"), [(2, 20, 0), (6, 40, 2)], ids=["prefill", "decode"])
def test_cancelled_work_stops_at_the_next_step(run, engine, decoder, calls, tokens_read, steps):
    reached, cancelled, counter = threading.Event(), threading.Event(), iter(range(1, 1000))

    def pause():
        if next(counter) == calls:
            reached.set()
            cancelled.wait(60)

    async def abandon():
        call = asyncio.ensure_future(engine.generate(job(range(40), best_of=30)))
        await asyncio.to_thread(reached.wait, 60)
        call.cancel()
        await asyncio.wait([call])
        cancelled.set()
        await engine.prompt_logprobs([1])  # takes its turn after the cancelled call, and reads nothing

    decoder.on_work = pause
    run(abandon())
    assert (decoder.tokens_read, len(decoder.batches)) == (tokens_read, steps)


def test_the_prefix_cache_keeps_to_its_budget_and_drops_the_oldest():
    cache = PrefixCache(100)
    for first in range(3):
        cache.add([first] * 40, first)
    cache.add([9] * 101, "too long")
    assert cache.tokens == 80
    assert [cache.longest([first] * 50)[1] for first in (0, 1, 2, 9)] == [0, 40, 40, 0]


def test_a_later_turn_replaces_the_earlier_but_another_chat_with_the_same_memory_does_not():
    cache = PrefixCache(1000)
    cache.add([0] * 20 + [1] * 20, "first turn")
    cache.add([0] * 20 + [2] * 20, "another chat")
    cache.add([0] * 20 + [1] * 18 + [3] * 12, "second turn")
    assert cache.tokens == 90
    assert cache.longest([0] * 20 + [2] * 30) == ("another chat", 40)


def test_a_containers_quota_limits_the_threads(tmp_path):
    quota = tmp_path / "cpu.max"
    unlimited = usable_cores(quota)
    quota.write_text("max 100000\n")
    assert usable_cores(quota) == unlimited
    quota.write_text("50000 100000\n")
    assert usable_cores(quota) == 1
