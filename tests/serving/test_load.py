"""The queue, with an engine that finishes only when the test lets it. Nothing here depends on speed."""

import asyncio
import socket
from contextlib import asynccontextmanager

import aiohttp
import uvicorn

from serving.engine import Candidate, Generation
from serving.predictor import Predictor
from serving.replies import Reply
from serving.tokenizer import ModelTokenizer
from serving.web.app import create_app
from serving.web.service import Service
from submission.serving import PredictorConfig
from tests.serving.vocabularies import byte_level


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
    def __init__(self, service, session):
        self.service, self.session, self.engine = service, session, Held()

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
async def serving(max_queue=2):
    service = Service(PredictorConfig(serving={"max_queue": max_queue}))
    server = uvicorn.Server(uvicorn.Config(create_app(service, None), log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            async with aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}") as session:
                yield Rig(service, session)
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
            assert await (await rig.call("/v1/models/model")).json() == {"name": "model", "ready": True}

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
