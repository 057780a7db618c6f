"""How a shared engine divides its slots, its processor and its prefix cache. Nothing here depends on speed."""

import asyncio
import threading
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from serving.engine_server.fair_queue import FairQueue
from serving.engines.base import Caller
from serving.engines.embedded.prefix_cache import PrefixCache
from serving.engines.time_slicer import TimeSlicer


class Calls:
    """Calls that hold their slots until the test ends them."""

    def __init__(self, queue):
        self.queue, self.running, self.tasks = queue, [], []

    async def add(self, *callers, size=1):
        async def call(caller):
            async with self.queue.slot(caller, size):
                self.running.append(entry := (caller, size, asyncio.current_task()))
                try:
                    await asyncio.Future()
                finally:
                    self.running.remove(entry)

        self.tasks += [asyncio.create_task(call(caller)) for caller in callers]
        await self.settle()

    async def end(self, task=None):
        (task or self.running[0][2]).cancel()
        await self.settle()

    async def settle(self):
        for _ in range(8):
            await asyncio.sleep(0)

    @property
    def callers(self):
        return "".join(caller for caller, _, _ in self.running)


def test_a_newcomer_gets_the_next_slot_and_the_flooder_falls_back_to_its_share(run):
    async def scenario():
        now = 0
        calls = Calls(FairQueue(4, 4, 2, lambda: now))
        await calls.add(*"f" * 20, "n")
        assert calls.callers == "ffff" and calls.queue.has_backlog("f")
        await calls.end()
        assert calls.callers == "fffn" and not calls.queue.has_backlog("n")
        for _ in range(4):
            await calls.end()
        assert calls.callers == "ff"
        now = 31
        await calls.end()
        assert calls.callers == "ffff"

    run(scenario())


def test_callers_take_a_single_slot_in_turn(run):
    async def scenario():
        calls, order = Calls(FairQueue(1, 1, 1)), ""
        await calls.add(*"aaaabbc")
        while calls.running:
            order += calls.callers
            await calls.end()
        assert order == "aabcaba"

    run(scenario())


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 5)) | st.integers(0, 50), max_size=40))
def test_slots_are_never_overdrawn_or_lost(steps):
    async def scenario():
        calls = Calls(queue := FairQueue(4, 3, 2))
        for step in steps:
            if isinstance(step, tuple):
                await calls.add(step[0], size=step[1])
            elif calls.tasks:
                await calls.end(calls.tasks.pop(step % len(calls.tasks)))
            assert sum(min(max(size, 1), 4) for _, size, _ in calls.running) <= 4
            assert max(Counter(calls.callers).values(), default=0) <= 3
            assert (queue.running + queue.waiting, bool(calls.running)) == (len(calls.tasks), bool(calls.tasks))
        while calls.tasks:
            await calls.end(calls.tasks.pop())
        await calls.add("z", size=4)
        assert calls.callers == "z"

    asyncio.run(scenario())


def steps_in_turn(run, flooder_has_backlog):
    """Returns who ran each step, of a flooder that began first and a neighbour with 40 steps of the same length."""
    order, joined = [], threading.Event()
    slicer = TimeSlicer(2, clock=lambda: len(order))

    def flood(checkpoint):
        while order.count("n") < 40:
            order.append("f")
            joined.set()
            checkpoint()

    def neighbour(checkpoint):
        for _ in range(40):
            order.append("n")
            checkpoint()

    async def both():
        flooding = asyncio.ensure_future(slicer.run(flood, Caller("f", None, lambda: flooder_has_backlog)))
        await asyncio.to_thread(joined.wait)
        await asyncio.gather(flooding, slicer.run(neighbour, Caller("n")))

    run(both())
    return "".join(order).strip("f")


def test_equal_callers_alternate_and_a_flooder_gets_a_fifth(run):
    assert 38 <= steps_in_turn(run, False).count("f") <= 40
    assert 8 <= steps_in_turn(run, True).count("f") <= 10


def test_a_blocked_job_is_hung_and_a_slow_one_or_none_is_not(run):
    now, is_slow, done = [0], threading.Event(), threading.Event()
    slicer = TimeSlicer(clock=lambda: now[0])

    def work(checkpoint):
        while is_slow.is_set():
            pass
        done.wait()

    async def verdicts_after_a_minute():
        for _ in range(3):
            now[0] += 61
            await asyncio.sleep(0.2)
            yield slicer.is_hung()

    async def scenario():
        found = [any([each async for each in verdicts_after_a_minute()])]
        is_slow.set()
        job = asyncio.ensure_future(slicer.run(work))
        found.append(any([each async for each in verdicts_after_a_minute()]))
        is_slow.clear()
        found.append(any([each async for each in verdicts_after_a_minute()]))
        done.set()
        await job
        return [*found, slicer.is_hung()]

    assert run(scenario()) == [False, False, True, False]


def test_an_owner_sees_only_its_own_prompts_and_a_flooder_evicts_only_its_own():
    cache, prompt = PrefixCache(200), list(range(50))
    cache.add(prompt, "neighbour's", "neighbour")
    assert cache.longest(prompt, "flooder") == (None, 0)
    for number in range(100, 200):
        cache.add([number] * 60, number, "flooder")
    assert cache.longest(prompt, "neighbour") == ("neighbour's", 50) and cache.tokens <= 200
    assert cache.longest([199] * 60, "flooder") == (199, 60)
