"""Clients that stall or send too much, at the predictor's own server and through the local route's proxy."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from http.client import HTTPConnection

import aiohttp
import pytest

from http_support import request_limits
from targets.local import proxy
from tests.serving.test_queue import serving

pytestmark = pytest.mark.heavy

PATH = "/v1/models/model:predict"
BODY = json.dumps({"instances": ["hello"], "padding": "x" * 1_000_000}).encode()


def request_head(size, *more):
    return "\r\n".join([f"POST {PATH} HTTP/1.1", "Host: x", f"Content-Length: {size}", *more, "", ""]).encode()


@asynccontextmanager
async def proxied(port, folder):
    (folder / "upstream").write_text(f"http://127.0.0.1:{port}")
    listener, stop = socket.create_server(("127.0.0.1", 0)), asyncio.Event()
    task = asyncio.create_task(proxy.serve(listener, folder / "upstream", stop))
    try:
        yield listener.getsockname()[1]
    finally:
        stop.set()
        await task


@pytest.fixture(params=["predictor", "proxy"])
def run_scenario(request, run, tmp_path, monkeypatch):
    """Runs a scenario, which is given the server under test and the port that clients use."""

    def play(scenario, seconds=120):
        async def whole():
            async with asyncio.timeout(300), serving(max_queue=64) as app, proxied(app.port, tmp_path) as port:
                app.load()
                app.engine.release.set()
                await scenario(app, port if request.param == "proxy" else app.port)

        monkeypatch.setattr(request_limits, "TIMEOUT_SECONDS", seconds)
        run(whole())

    return play


@asynccontextmanager
async def sending(port, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(data)
        yield reader, writer
    finally:
        writer.transport.abort()


@pytest.mark.parametrize("sent", [b"", request_head(10)[:-2]], ids=["nothing", "most headers"])
def test_a_connection_whose_headers_do_not_come_is_closed(run_scenario, sent):
    async def scenario(app, port):
        async with sending(port, sent) as (reader, _):
            assert await reader.read() == b""

    run_scenario(scenario, seconds=0.2)


def test_a_kept_connection_may_idle_but_not_stall_in_its_next_headers(run_scenario):
    async def scenario(app, port):
        health = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"
        async with sending(port, health) as (reader, writer):
            await reader.readuntil(b'"alive"}')
            await asyncio.sleep(1.5)
            writer.write(health)
            await reader.readuntil(b'"alive"}')
            await asyncio.sleep(0.1)
            writer.write(health[:-2])
            assert await reader.read() == b""

    run_scenario(scenario, seconds=1)


def test_a_body_that_stalls_gets_408_and_a_slow_reply_does_not(run_scenario):
    async def scenario(app, port):
        app.engine.release.clear()
        async with sending(port, request_head(len(BODY)) + BODY) as (patient, _):
            await app.until(in_flight=1, running=1)
            async with sending(port, request_head(len(BODY)) + BODY[:-1]) as (stalled, _):
                assert b" 408 " in await stalled.readline()
            app.engine.release.set()
            assert b" 200 " in await patient.readline()

    run_scenario(scenario, seconds=2)


def test_many_that_stall_hold_a_bounded_amount_and_keep_nobody_out(run_scenario):
    async def scenario(app, port):
        statuses = []

        async def stall():
            async with sending(port, request_head(len(BODY)) + BODY[:-1]) as (reader, _):
                statuses.append((await reader.readline()).split()[1])

        stalled = [asyncio.create_task(stall()) for _ in range(100)]
        while len(statuses) < 100 - request_limits.MAX_BUFFERED_BYTES // (len(BODY) - 1):
            assert app.service.limiter.size <= request_limits.MAX_BUFFERED_BYTES
            await asyncio.sleep(0.01)
        async with aiohttp.request("POST", f"http://127.0.0.1:{port}{PATH}", json={"instances": ["a"]}) as reply:
            assert (reply.status, set(statuses)) == (200, {b"429"})
        for task in stalled:
            task.cancel()
        while app.service.limiter.size:
            await asyncio.sleep(0.01)

    run_scenario(scenario)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("closing", [False, True])
def test_too_large_a_body_always_gets_413(run_scenario, chunked, closing):
    def send_all_and_then_read(port):
        connection, body = HTTPConnection("127.0.0.1", port, timeout=120), b"x" * 2**23
        try:
            connection.request(
                "POST", PATH, iter([body]) if chunked else body, {"Connection": "close"} if closing else {}
            )
            reply = connection.getresponse()
            return reply.status, json.load(reply)["error"][:21]
        finally:
            connection.close()

    async def scenario(app, port):
        replies = [await asyncio.to_thread(send_all_and_then_read, port) for _ in range(20)]
        assert set(replies) == {(413, "The request is larger")}

    run_scenario(scenario)


def test_a_client_that_waits_for_leave_to_send_gets_it(run_scenario):
    async def scenario(app, port):
        async with sending(port, request_head(len(BODY), "Expect: 100-continue")) as (reader, writer):
            assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
            writer.write(BODY)
            assert b" 200 " in await reader.readline()

    run_scenario(scenario)


def test_text_is_passed_on_while_the_reply_is_still_being_made(run_scenario):
    async def scenario(app, port):
        generate = app.engine.generate
        app.engine.generate = lambda job: (job.on_text("do"), generate(job))[1]
        app.engine.release.clear()
        body = {"prompt": "a", "stream": True, "best_of": 1}
        async with aiohttp.request("POST", f"http://127.0.0.1:{port}/v1/completions", json=body) as reply:
            assert b'"text": "do"' in await reply.content.readline()
            app.engine.release.set()
            assert b'"text": "ne"' in await reply.read()

    run_scenario(scenario)


def test_the_proxy_bounds_what_it_holds_for_a_predictor_that_reads_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setattr(proxy, "_BODY_BYTES", request_limits.MAX_BUFFERED_BYTES // 2)

    async def scenario():
        with socket.create_server(("127.0.0.1", 0)) as deaf:
            async with asyncio.timeout(120), proxied(deaf.getsockname()[1], tmp_path) as port:
                stalled = request_head(100) + b"{"
                async with sending(port, stalled) as (oldest, _), sending(port, stalled), sending(port, stalled):
                    assert b" 429 " in await oldest.readline()

    run(scenario())
