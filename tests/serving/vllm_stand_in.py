"""A stand-in for vLLM's server, which is too large to install for every run. `make test-vllm` uses the real one.

It answers in vLLM's shapes from the embedded engine's parts, refuses what vLLM refuses, and starts a worker process.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from aiohttp import web

from serving.artifacts.checkpoint import ArtifactCheckpoint
from serving.artifacts.tokenizer_files import load_tokenizer
from serving.engines.base import GenerationRequest
from serving.engines.embedded.factory import open_decoder
from serving.engines.embedded.sampling import Sampler, log_sum_exp
from submission.settings.serving import EmbeddedSettings
from submission.spec import GenerationParams

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "seed")
SAMPLING += ("repetition_penalty", "min_tokens")


class FakeVllm:
    def __init__(self, options):
        self.options, self.running, self.healthy = options, 0, True
        self.tokenizer, self.adapters = load_tokenizer(options.folder), set()
        self.load()

    def load(self):
        checkpoint = ArtifactCheckpoint(self.options.folder)
        self.decoder = open_decoder(EmbeddedSettings(threads=1), checkpoint, self.options.max_model_len)

    async def swap(self, request):
        await self.models(request)
        self.load()
        return web.json_response({})

    async def change_adapters(self, request):
        name, is_loading = (await request.json())["lora_name"], request.path == "/v1/load_lora_adapter"
        if (name in self.adapters) == is_loading:
            return web.json_response({"error": {"message": "refused, as by vLLM"}}, status=400)
        self.adapters ^= {name}
        return web.json_response({})

    async def models(self, request):
        if request.headers.get("Authorization") != f"Bearer {os.environ['VLLM_API_KEY']}":
            raise web.HTTPUnauthorized
        return web.json_response({"data": [{"id": self.options.served_model_name}]})

    async def health(self, request):
        self.healthy = {"POST": True, "DELETE": False}.get(request.method, self.healthy)
        return web.json_response({"running": self.running}, status=200 if self.healthy else 503)

    async def complete(self, request):
        await self.models(request)
        body = await request.json()
        temperature = body["temperature"]
        if (body.get("n", 1) > 1 and not temperature) or temperature > 2 or len(body.get("stop", [])) > 4:
            return web.json_response({"error": {"message": "refused, as by vLLM"}}, status=400)
        ids = body["prompt"]
        cache = self.decoder.new_cache(None, 0, len(ids))
        logits = self.decoder.prefill(cache, 0, ids, "all")
        if body.get("echo"):
            values = [float(row[token]) - log_sum_exp(row) for row, token in zip(logits[:-1], ids[1:], strict=True)]
            return web.json_response({"choices": [{"logprobs": {"token_logprobs": [None, *values, -1.0]}}]})
        if (count := body.get("prompt_logprobs")) is not None:
            if count > self.options.max_logprobs:
                return web.json_response({"error": {"message": "greater than max allowed"}}, status=400)
            positions = [
                {
                    str(each): {"logprob": float(row[each]) - log_sum_exp(row)}
                    for each in (token, *row.argsort()[::-1][:count])
                }
                for row, token in zip(logits[:-1], ids[1:], strict=True)
            ]
            return web.json_response({"choices": [{"prompt_logprobs": [None, *positions]}]})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        self.running += 1
        try:
            for index in range(body["n"]):
                for chunk in at_intervals(self.chunks(body, index, cache, logits[-1]), body, self.options):
                    await response.write(f"data: {json.dumps({'choices': [chunk]})}\n\n".encode())
                    await asyncio.sleep(0)
            await response.write(b'data: {"choices": [], "usage": {}}\n\ndata: [DONE]\n\n')
        except ConnectionError:
            pass
        finally:
            self.running -= 1
        return response

    def chunks(self, body, index, cache, logits):
        params = GenerationParams(**{key: body[key] for key in SAMPLING}, max_output_tokens=body["max_tokens"])
        sampler = Sampler(
            GenerationRequest(body["prompt"], params, top_logprobs=body["logprobs"]), index, body["stop_token_ids"]
        )
        step = self.decoder.start_decoding(cache, len(body["prompt"]), 1, body["max_tokens"])
        sent = ""
        while True:
            before, token = sampler.cumulative_logprob, sampler.sample(logits)
            text = self.tokenizer.decode_continuation(sampler.ids).rstrip("\ufffd")
            found = any(word in text[max(0, len(sent) - len(word) + 1) :] for word in body["stop"])
            stopped = token in body["stop_token_ids"] or (found and len(sampler.ids) > body["min_tokens"])
            reason = "stop" if stopped else "length" if len(sampler.ids) == body["max_tokens"] else None
            chunk = {"index": index, "text": text[len(sent) :], "finish_reason": reason}
            if body["logprobs"] is not None:
                chunk["logprobs"] = {"token_logprobs": [sampler.cumulative_logprob - before]}
            if body.get("return_tokens_as_token_ids"):
                chunk["logprobs"]["top_logprobs"] = [{f"token_id:{n}": v for n, v in sampler.logprobs[-1].items()}]
            yield chunk if self.options.text_only else chunk | {"token_ids": [token]}
            if reason:
                return
            sent, logits = text, step([0], [token])[0]


def at_intervals(chunks, body, options):
    """Joins chunks as `stream_interval` does. A server that is not vLLM ignores that."""
    held = []
    for count, chunk in enumerate(chunks):
        held.append(chunk)
        if options.text_only or not count or chunk["finish_reason"] or len(held) >= body["stream_interval"]:
            joined = chunk | {"text": "".join(each["text"] for each in held)}
            if "token_ids" in chunk:
                joined["token_ids"] = [each["token_ids"][0] for each in held]
            if "logprobs" in chunk:
                joined["logprobs"] = {key: [each["logprobs"][key][0] for each in held] for key in chunk["logprobs"]}
            yield joined
            held = []


def compile_once(options):
    """Leaves code in the cache that vLLM is given, as its compilers do, and says whether that was there."""
    path = Path(os.environ["VLLM_CACHE_ROOT"], "kernel")
    if options.fails_with_cache and path.exists():
        sys.exit("RuntimeError: the cached kernel cannot be loaded")
    if not path.exists():
        path.parent.mkdir(parents=True)
        path.write_text("code")
        print("torch.compile took 0.25 s in total")


def main(arguments=None):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--text-only", action="store_true", help="as servers that return no token ids")
    parser.add_argument("--fails-with-cache", action="store_true")
    parser.add_argument("--state-blocks", type=int, default=2**20, help="as for a model with recurrent layers")
    parser.add_argument("--max-num-seqs", type=int, default=1)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--served-model-name", default="other")
    parser.add_argument("--port", type=int)
    parser.add_argument("--max-model-len", type=int, default=2048)
    parser.add_argument("--max-logprobs", type=int, default=20)
    options, _ = parser.parse_known_args(arguments)
    if options.max_num_seqs > options.state_blocks:
        sys.exit(f"ValueError: Please lower max_num_seqs to at most {options.state_blocks} or increase the memory.")
    if arguments:  # an engine has started it
        compile_once(options)
        subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(900)"])
    server, app = FakeVllm(options), web.Application()
    app.router.add_get("/v1/models", server.models)
    app.router.add_post("/v1/completions", server.complete)
    app.router.add_post("/v1/{action:(un)?load}_lora_adapter", server.change_adapters)
    app.router.add_post("/slipway/{action}", server.swap)
    app.router.add_route("*", "/health", server.health)
    web.run_app(app, host="127.0.0.1", port=options.port, print=None, handler_cancellation=True)


if __name__ == "__main__":
    main()
