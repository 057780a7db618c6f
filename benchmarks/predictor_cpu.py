"""Slipway's CPU time for a request of 1,024 tokens and 16 replies of 64: `python -m benchmarks.predictor_cpu`.

vLLM is a stand-in that computes nothing, and answers in vLLM's shapes. The last release runs beside it, with the
predictor and its engine in one process.
"""

import asyncio
import json
import multiprocessing
import random
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from benchmarks.common import SMALL, hardware
from benchmarks.predictor_quality import PROSE
from quantize.build import build
from tests.released.release import SECOND_COMMIT, install_release
from tests.serving.engines import joining, run_engine
from tests.serving.predictors import RunningPredictor, run_predictor
from tests.support.checkpoints import tiny_classifier

PARAMS = {"best_of": 16, "max_input_tokens": 1024, "max_output_tokens": 64, "reward_max_token_input": 256}
REQUESTS, CLIENTS = 200, 4


async def _complete(request: web.Request) -> web.StreamResponse:
    body, response = await request.json(), web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    length, interval = body["max_tokens"], body.get("stream_interval", 1)
    ends = sorted({*range(1, length, interval), length})
    for start, end in zip([0, *ends], ends, strict=False):
        for index in range(body["n"]):
            ids = [random.randrange(2000, 3000) for _ in range(start, end)]
            choice = {"index": index, "text": " word" * len(ids), "token_ids": ids, "stop_reason": None}
            choice |= {
                "finish_reason": "length" if end == length else None,
                "prompt_token_ids": None if start else body["prompt"],
            }
            if body["logprobs"] is not None:
                values = [-random.random() for _ in ids]
                choice["logprobs"] = {"text_offset": [5 * n for n in range(start, end)], "token_logprobs": values}
                choice["logprobs"] |= {
                    "tokens": [" word"] * len(ids),
                    "top_logprobs": [{" word": each} for each in values],
                }
            event = {
                "id": f"cmpl-{'0' * 16}",
                "object": "text_completion",
                "created": 1,
                "model": "model",
                "choices": [choice],
            }
            await response.write(f"data: {json.dumps(event, separators=(',', ':'))}\n\n".encode())
    await response.write_eof(b'data: {"choices":[],"usage":{}}\n\ndata: [DONE]\n\n')
    return response


def _serve(listener: socket.socket) -> None:
    async def models(request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "model"}]})

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", _complete)])
    web.run_app(app, sock=listener, print=None)


@contextmanager
def stand_in() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (process := multiprocessing.Process(target=_serve, args=(listener,))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


def conversation(rng: random.Random, characters: int = 8000) -> dict:
    """Returns a chat in messages of 200 characters. At this length it is a little longer than the window."""
    start = rng.randrange(len(PROSE) - characters)
    messages = [PROSE[start + offset :][:200] for offset in range(0, characters, 200)]
    return {"chat_history": [{"sender": ("Bot", "User")[n % 2], "message": text} for n, text in enumerate(messages)]}


def cpu_seconds(server: RunningPredictor) -> float:
    own = psutil.Process(server.process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in (own, *own.children(recursive=True)))


def milliseconds(predictor: RunningPredictor, *others: RunningPredictor) -> list[float]:
    """Returns each server's CPU time for a request, with that of its child processes."""

    async def send(count: int) -> None:
        async def client(rng: random.Random) -> None:
            for _ in range(count // CLIENTS):
                async with session.post(url, json={"instances": [conversation(rng)]}) as response:
                    usage = (await response.json())["predictions"][0]["usage"]
                    assert usage["prompt_tokens"] > 700 and usage["completion_tokens"] > 900, usage

        url = f"{predictor.url}/v1/models/model:predict"
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(random.Random(count + number)) for number in range(CLIENTS)))

    asyncio.run(send(5 * CLIENTS))
    before = [cpu_seconds(each) for each in (predictor, *others)]
    asyncio.run(send(REQUESTS))
    return [
        1000 * (cpu_seconds(each) - then) / REQUESTS for each, then in zip((predictor, *others), before, strict=True)
    ]


def main() -> None:
    print(f"{hardware()}; the mean of {REQUESTS} requests, in ms of CPU time\n")
    print("| prompt | ranked by | predictor | its engine | the last release |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name, stand_in() as url:
        folder, serving = Path(name), {"engine": "vllm", "vllm": {"url": url}}
        build(SMALL, str(folder / "model"))
        build(str(tiny_classifier(folder / "tiny", max_position_embeddings=256)), str(folder / "reward"), role="reward")
        release = install_release(folder / "release", SECOND_COMMIT)
        for reward in (None, folder / "reward"):
            options = {"serving": serving, "sharing": {"max_adapter_rank": 0}}
            with run_engine(folder / "model", reward, cache=folder / "cache", **options) as engine:
                for label, formatter in (("format strings", {}), ("chat template", {"chat_template": True})):
                    config = {
                        "serving": serving,
                        "formatter": formatter,
                        "generation_params": PARAMS | {"stopping_words": ["\nUser:"]},
                    }
                    with ExitStack() as running:
                        ours, engines = milliseconds(
                            running.enter_context(joining(engine, "a", **config)).wait_until_ready(), engine
                        )
                        cells = [f"{ours:.1f}", "–", "–"]
                        if not reward:  # elsewhere these two include the reward model's own work
                            old = run_predictor("--model", folder / "model", python=release.python, **config)
                            cells[1:] = (
                                f"{engines:.1f}",
                                f"{milliseconds(running.enter_context(old).wait_until_ready())[0]:.1f}",
                            )
                    print(
                        f"| {label} | {'a reward model' if reward else 'log-probability'} | {' | '.join(cells)} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
