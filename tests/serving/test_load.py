"""The queue, with an engine that finishes only when the test lets it. Nothing here depends on speed."""

import asyncio
import socket
from contextlib import asynccontextmanager

import aiohttp
import pytest

from serving.engine import Candidate, Generation
from serving.pace import Pace, Work
from serving.predictor import Predictor
from serving.replies import Reply
from serving.server import server_of
from serving.tokenizer import ModelTokenizer
from serving.web.service import Service
from submission.settings.serving import PredictorConfig
from tests.serving.vocabularies import byte_level

LISTED = {"id": "model", "object": "model", "created": 0, "owned_by": "slipway"}


class Held:
    concurrency = 1

    def __init__(self):
        self.release, self.begun, self.running, self.error = asyncio.Event(), 0, 0, None

    def fault(self):
        return None

    async def generate(self, job):
        self.begun += 1
        self.running += 1
        try:
            await self.release.wait()
        finally:
            self.running -= 1
        if self.error:
            raise self.error
        return Generation([Candidate(Reply("done", 1, True), 0.0)], 0, 0.0, 0.0)


class Rig:
    def __init__(self, service, session, server, port):
        self.service, self.session, self.server, self.port, self.engine = service, session, server, port, Held()

    def load(self):
        self.service.predictor = Predictor(self.service.config, self.engine, ModelTokenizer(byte_level()), 64)

    async def call(self, path, body=None):
        async with self.session.request("POST" if body else "GET", path, json=body) as response:
            await response.read()
            return response

    def predict(self, *instances):
        return asyncio.ensure_future(self.call("/v1/models/model:predict", {"instances": instances or ["hello"]}))

    async def until(self, admitted, running):
        async with asyncio.timeout(120):
            gauge = self.service.metrics.registry.get_sample_value
            while (gauge("slipway_requests_in_flight"), self.engine.running) != (admitted, running):
                await asyncio.sleep(0.005)


@asynccontextmanager
async def serving(max_queue=2, **settings):
    service = Service(PredictorConfig(serving={"max_queue": max_queue, **settings}))
    server = server_of(service, None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            async with aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}") as session:
                yield Rig(service, session, server, listener.getsockname()[1])
        finally:
            server.should_exit = True
            await task


def test_it_is_alive_but_not_ready_while_loading(run):
    async def scenario():
        async with serving() as rig:
            assert (await rig.call("/healthz")).status == 200
            assert (await rig.call("/v1/models/model")).status == 503
            assert (await rig.predict()).status == 503
            rig.load()
            assert await (await rig.call("/v1/models/model")).json() == {"name": "model", "ready": True} | LISTED

    run(scenario())


def test_a_full_queue_gets_429_while_health_answers_and_the_queued_are_served(run):
    async def scenario():
        async with serving(max_queue=2) as rig:
            rig.load()
            accepted = [rig.predict() for _ in range(3)]
            await rig.until(admitted=3, running=1)
            refused = await rig.predict()
            assert (refused.status, refused.headers["Retry-After"]) == (429, "3")
            assert [(await rig.call(path)).status for path in ("/healthz", "/v1/models/model")] == [200, 200]
            rig.engine.release.set()
            assert [response.status for response in await asyncio.gather(*accepted)] == [200] * 3
            assert (await rig.predict()).status == 200

    run(scenario())


@pytest.mark.parametrize(("seconds", "instances", "room"), [(1, 1, 26), (10, 1, 3), (1, 10, 3), (100, 1, 2)])
def test_the_queue_takes_what_the_drain_can_finish_and_always_one_to_wait(run, seconds, instances, room):
    async def scenario():
        async with serving(max_queue=32, drain_seconds=25) as rig:
            rig.load()
            rig.service.predictor.pace.learn(seconds, 0.0, 64, False)
            accepted = [rig.predict(*["hello"] * instances) for _ in range(room)]
            await rig.until(admitted=room, running=1)
            assert (await rig.predict()).status == 429
            rig.engine.release.set()
            assert {response.status for response in await asyncio.gather(*accepted)} == {200}

    run(scenario())


def test_the_pace_tells_a_short_request_from_a_long_one():
    pace = Pace()
    pace.learn(0.5, 0.3, 4, stopped=False)
    assert [pace.seconds(Work(2, most)) for most in (1, 64, 1000)] == pytest.approx([1.2, 13.8, 13.8])
    for _ in range(50):
        pace.learn(0.5, 1.0, 11, stopped=True)
    assert [pace.seconds(Work(1, 64, fewest)) for fewest in (0, 64)] == pytest.approx([1.6, 6.9], abs=0.01)


def test_after_sigterm_a_kept_connection_gets_its_answer_and_is_told_to_leave(run, monkeypatch):
    monkeypatch.setattr("serving.server._PARTING_SECONDS", 3)

    async def scenario():
        async with serving() as rig:
            rig.load()
            rig.engine.release.set()
            assert "Connection" not in (await rig.predict()).headers
            rig.server.handle_exit(15, None)
            while not rig.server.server_state.lame_duck:
                await asyncio.sleep(0.01)
            last = await rig.predict()
            assert (last.status, last.headers["Connection"]) == (200, "close")

    run(scenario())


def test_work_stops_and_its_place_is_freed_when_the_client_has_gone(run):
    async def scenario():
        async with serving() as rig:
            rig.load()
            running = rig.predict("one", "two", "three")
            await rig.until(admitted=1, running=1)
            queued = rig.predict()
            await rig.until(admitted=2, running=1)
            queued.cancel()
            await rig.until(admitted=1, running=1)
            running.cancel()
            await rig.until(admitted=0, running=0)
            assert rig.engine.begun == 1

    run(scenario())


def test_an_unforeseen_error_is_a_500_that_quotes_nothing(run, caplog):
    async def scenario():
        async with serving() as rig:
            rig.load()
            rig.engine.error = KeyError("CONFIDENTIAL".lower())
            rig.engine.release.set()
            response = await rig.predict()
            await rig.until(admitted=0, running=0)
            return response.status, await response.json()

    assert run(scenario()) == (500, {"error": "The predictor failed with KeyError. Its log says where."})
    assert "KeyError" in caplog.text
    assert "confidential" not in caplog.text
