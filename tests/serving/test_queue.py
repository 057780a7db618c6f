"""The queue, with an engine that finishes only when the test lets it. Nothing here depends on speed."""

import asyncio
import socket
from contextlib import asynccontextmanager

import aiohttp
import pytest

from serving.engines.base import Candidate, GenerationResult
from serving.engines.replies import Reply
from serving.predictor.best_of_n import Predictor
from serving.predictor.latency import LatencyEstimator, RequestSize
from serving.server import create_server
from serving.tokenizer import ModelTokenizer
from serving.web.service import PredictorService
from submission.settings.serving import PredictorConfig
from tests.serving.vocabularies import byte_level

LISTED = {"id": "model", "object": "model", "created": 0, "owned_by": "slipway"}


class BlockingEngine:
    concurrency = 1

    def __init__(self):
        self.release, self.started, self.running, self.error = asyncio.Event(), 0, 0, None

    def failure_reason(self):
        return None

    async def generate(self, job):
        self.started += 1
        self.running += 1
        try:
            await self.release.wait()
        finally:
            self.running -= 1
        if self.error:
            raise self.error
        return GenerationResult([Candidate(Reply("done", 1, True), 0.0)], 0, 0.0, 0.0)


class ServerUnderTest:
    def __init__(self, service, session, server, port):
        self.service, self.session, self.server, self.port, self.engine = (
            service,
            session,
            server,
            port,
            BlockingEngine(),
        )

    def load(self):
        self.service.predictor = Predictor(self.service.config, self.engine, ModelTokenizer(byte_level()), 64)

    async def call(self, path, body=None):
        async with self.session.request("POST" if body else "GET", path, json=body) as response:
            await response.read()
            return response

    def predict(self, *instances):
        return asyncio.ensure_future(self.call("/v1/models/model:predict", {"instances": instances or ["hello"]}))

    async def until(self, in_flight, running):
        async with asyncio.timeout(120):
            gauge = self.service.metrics.registry.get_sample_value
            while (gauge("slipway_requests_in_flight"), self.engine.running) != (in_flight, running):
                await asyncio.sleep(0.005)


@asynccontextmanager
async def serving(max_queue=2, **settings):
    service = PredictorService(PredictorConfig(serving={"max_queue": max_queue, **settings}))
    server = create_server(service, None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            async with aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}") as session:
                yield ServerUnderTest(service, session, server, listener.getsockname()[1])
        finally:
            server.should_exit = True
            await task


def test_it_is_alive_but_not_ready_while_loading(run):
    async def scenario():
        async with serving() as app:
            assert (await app.call("/healthz")).status == 200
            assert (await app.call("/v1/models/model")).status == 503
            assert (await app.predict()).status == 503
            app.load()
            assert await (await app.call("/v1/models/model")).json() == {"name": "model", "ready": True} | LISTED

    run(scenario())


def test_a_full_queue_gets_429_while_health_answers_and_the_queued_are_served(run):
    async def scenario():
        async with serving(max_queue=2) as app:
            app.load()
            accepted = [app.predict() for _ in range(3)]
            await app.until(in_flight=3, running=1)
            refused = await app.predict()
            assert (refused.status, refused.headers["Retry-After"]) == (429, "3")
            assert [(await app.call(path)).status for path in ("/healthz", "/v1/models/model")] == [200, 200]
            app.engine.release.set()
            assert [response.status for response in await asyncio.gather(*accepted)] == [200] * 3
            assert (await app.predict()).status == 200

    run(scenario())


@pytest.mark.parametrize(("seconds", "instances", "room"), [(1, 1, 26), (10, 1, 3), (1, 10, 3), (100, 1, 2)])
def test_the_queue_takes_what_the_drain_can_finish_and_always_one_to_wait(run, seconds, instances, room):
    async def scenario():
        async with serving(max_queue=32, drain_seconds=25) as app:
            app.load()
            app.service.predictor.latency.record(seconds, 0.0, 64, False)
            accepted = [app.predict(*["hello"] * instances) for _ in range(room)]
            await app.until(in_flight=room, running=1)
            assert (await app.predict()).status == 429
            app.engine.release.set()
            assert {response.status for response in await asyncio.gather(*accepted)} == {200}

    run(scenario())


def test_the_latency_estimate_tells_a_short_request_from_a_long_one():
    latency = LatencyEstimator()
    latency.record(0.5, 0.3, 4, stopped=False)
    assert [latency.estimate_seconds(RequestSize(2, max_tokens)) for max_tokens in (1, 64, 1000)] == pytest.approx(
        [1.2, 13.8, 13.8]
    )
    for _ in range(50):
        latency.record(0.5, 1.0, 11, stopped=True)
    assert [latency.estimate_seconds(RequestSize(1, 64, min_tokens)) for min_tokens in (0, 64)] == pytest.approx(
        [1.6, 6.9], abs=0.01
    )


def test_after_sigterm_a_kept_connection_gets_its_answer_and_is_told_to_leave(run, monkeypatch):
    monkeypatch.setattr("serving.server._LAME_DUCK_SECONDS", 3)

    async def scenario():
        async with serving() as app:
            app.load()
            app.engine.release.set()
            assert "Connection" not in (await app.predict()).headers
            app.server.handle_exit(15, None)
            while not app.server.server_state.lame_duck:
                await asyncio.sleep(0.01)
            last = await app.predict()
            assert (last.status, last.headers["Connection"]) == (200, "close")

    run(scenario())


def test_work_stops_and_its_place_is_freed_when_the_client_has_gone(run):
    async def scenario():
        async with serving() as app:
            app.load()
            running = app.predict("one", "two", "three")
            await app.until(in_flight=1, running=1)
            queued = app.predict()
            await app.until(in_flight=2, running=1)
            queued.cancel()
            await app.until(in_flight=1, running=1)
            running.cancel()
            await app.until(in_flight=0, running=0)
            assert app.engine.started == 1

    run(scenario())


def test_an_unforeseen_error_is_a_500_that_quotes_nothing(run, caplog):
    async def scenario():
        async with serving() as app:
            app.load()
            app.engine.error = KeyError("CONFIDENTIAL".lower())
            app.engine.release.set()
            response = await app.predict()
            await app.until(in_flight=0, running=0)
            return response.status, await response.json()

    assert run(scenario()) == (500, {"error": "The predictor failed with KeyError. Its log says where."})
    assert "KeyError" in caplog.text
    assert "confidential" not in caplog.text
