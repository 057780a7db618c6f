"""The engine that calls vLLM's /v1/completions. It asks for token ids, so replies end as on the embedded engine."""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import aiohttp
from pydantic_core import from_json

from quantize.artifact.unmerged import peft_config
from serving.datatypes import MIN_LOGPROB, TokenLogprobs
from serving.engines.base import SOLE_CALLER, Caller, Candidate, GenerationRequest, GenerationResult
from serving.engines.lora import LoraWeights
from serving.engines.replies import Reply, ReplyParser
from serving.engines.vllm.client import VllmClient, error_from_response
from serving.errors import EngineDownError
from serving.tokenizer import ModelTokenizer
from storage.folder_store import FolderStore
from submission.errors import RefusedError, SlipwayError
from submission.prompts.tagged_text import TaggedText
from submission.sources import ADAPTER_CONFIG, ADAPTER_SAFETENSORS

# OpenAI's limit, and vLLM's default. All stop words are applied here; sending some only saves the server work.
_SENT_STOP_WORDS = 4
# With min_tokens, more stop tokens than this crash vLLM's engine. vLLM adds the model's own to those sent.
_MAX_STOP_TOKENS = 128
_SENT_STOP_TOKENS = 100
# Where only Slipway can find a reply's end, the server generates at most this many tokens beyond it.
_TOKENS_BETWEEN_CHECKS = 8
# vLLM samples in float32, where a smaller top_p or a more extreme repetition penalty leaves no token or a NaN.
# Values beyond these choose the same tokens as these do.
_MIN_FACTOR, _MAX_FACTOR = 1e-12, 1e12
# vLLM's default for --max-logprobs.
DEFAULT_MAX_LOGPROBS = 20
_ID_PREFIX = "token_id:"
_DEFAULT_ADAPTER = "null-adapter"


@dataclass
class _PartialCompletion:
    """Accumulates one candidate from the chunks of a streamed completion."""

    parser: ReplyParser
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[str, float]] = field(default_factory=list)
    text: str = ""
    min_chars: int = 0  # the length of the text of the first `min_tokens`
    reply: Reply | None = None

    def add(self, chunk: dict[str, Any]) -> None:
        if self.reply:
            return
        self.text += chunk.get("text") or ""
        logprobs = chunk.get("logprobs") or {}
        self.logprobs += [_parse_logprob(value) for value in logprobs.get("token_logprobs") or []]
        self.top_logprobs += logprobs.get("top_logprobs") or []
        if 0 < len(self.logprobs) <= self.parser.min_tokens:
            self.min_chars = len(self.text)
        checked = len(self.ids)
        self.ids += chunk.get("token_ids") or []
        if length := self.parser.find_end(self.ids, checked):
            del self.ids[length:]
            self.reply = self.parser.parse(self.ids)
        elif reason := chunk.get("finish_reason"):
            if reason in ("abort", "error"):
                raise EngineDownError(f"The engine aborted a candidate ({reason}).")
            self.reply = self._final_reply(stopped=reason != "length")

    def _final_reply(self, stopped: bool) -> Reply:
        if self.ids:
            return Reply(self.parser.parse(self.ids).text, len(self.ids), stopped)
        tokenizer, added = self.parser.tokenizer, self.parser.tokenizer.num_surrounding_tokens
        tokens = len(self.logprobs) or len(tokenizer.encode(TaggedText.untrusted(self.text)).ids) - added
        return self.parser.parse_text(self.text, tokens, stopped, self.min_chars)

    def streamable_text(self) -> str:
        parser = self.parser
        so_far = parser.parse(self.ids) if self.ids else parser.parse_text(self.text, 0, False, self.min_chars)
        return parser.streamable_text(so_far)

    def candidate(self, with_logprobs: bool) -> Candidate:
        if self.reply is None:
            raise EngineDownError("The engine's response ended before all candidates were complete.")
        logprobs = [value if math.isfinite(value) else MIN_LOGPROB for value in self.logprobs[: self.reply.tokens]]
        by_id = self._logprobs_by_id() if with_logprobs else ()
        return Candidate(self.reply, fmean(logprobs) if logprobs else None, self.ids, by_id)

    def _logprobs_by_id(self) -> list[TokenLogprobs]:
        tops = self.top_logprobs[: len(self.ids)]
        if not 0 < len(tops) == len(self.ids) or not all(key.startswith(_ID_PREFIX) for top in tops for key in top):
            raise RefusedError("The server behind this predictor returns no token ids, so logprobs are unavailable.")
        return [{int(key.removeprefix(_ID_PREFIX)): _parse_logprob(top[key]) for key in top} for top in tops]


class VllmEngine:
    def __init__(
        self,
        client: VllmClient,
        tokenizer: ModelTokenizer,
        end_tokens: Collection[int],
        concurrency: int,
        max_logprobs: int = DEFAULT_MAX_LOGPROBS,
        declared_end_tokens: Collection[int] = (),
        adapter_folder: Path | None = None,
    ) -> None:
        # vLLM reads `declared_end_tokens` from the artifact itself, and masks them unchecked under min_tokens.
        has_room = len(declared_end_tokens) <= _MAX_STOP_TOKENS - _SENT_STOP_TOKENS
        self.supports_min_tokens = has_room and set(declared_end_tokens) <= set(end_tokens)
        self.description = f"vLLM at {client.url}"
        # Asking for more log-probabilities than there are tokens would end vLLM's engine.
        self.concurrency, self._max_logprobs = concurrency, min(max_logprobs, tokenizer.size)
        self._client, self._tokenizer, self._end_tokens = client, tokenizer, end_tokens
        self._adapter_folder = adapter_folder
        self._default_adapter: str | None = None
        self._adapters: set[str] = set()

    async def generate(self, request: GenerationRequest) -> GenerationResult:
        """Generates through a stream, so that the first chunk's arrival times the prefill."""
        if request.min_tokens and not self.supports_min_tokens:
            raise RefusedError(
                "min_tokens cannot be used on vLLM with this model, whose files list too many end-of-text tokens, or "
                "one that has no embedding. Leave min_tokens out, or correct the model's eos_token_id and eos_token."
            )
        parser = request.reply_parser(self._tokenizer, self._end_tokens)
        choices = [_PartialCompletion(parser) for _ in range(request.num_candidates)]
        started, prefilled, cached, finished_on_server = time.perf_counter(), 0.0, 0, 0
        async with self._client.complete(
            completion_request(request, parser) | self._caller_fields(request.caller)
        ) as response:
            async for event in _events(response):
                prefilled = prefilled or time.perf_counter()
                details = (event.get("usage") or {}).get("prompt_tokens_details") or {}
                cached = details.get("cached_tokens") or cached
                for chunk in event["choices"]:
                    choices[chunk["index"]].add(chunk)
                    finished_on_server += bool(chunk.get("finish_reason"))
                if request.on_text and not choices[0].reply:
                    request.on_text(choices[0].streamable_text())
                if finished_on_server < request.num_candidates and all(choice.reply for choice in choices):
                    break
        candidates = [choice.candidate(request.top_logprobs is not None) for choice in choices]
        return GenerationResult(candidates, cached, prefilled - started, time.perf_counter() - prefilled)

    async def prompt_logprobs(self, ids: list[int], caller: Caller = SOLE_CALLER) -> list[float]:
        request = {"prompt": ids, "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 0}
        try:
            async with self._client.complete(request | self._caller_fields(caller)) as response:
                echoed = json.loads(await response.read())["choices"][0]["logprobs"]["token_logprobs"]
                values = [_parse_logprob(value) for value in echoed[1 : len(ids)]]
        except SlipwayError as error:
            # This is how vLLM fails on a NaN.
            if "not JSON compliant" in str(error):
                return [math.nan] * (len(ids) - 1)
            raise
        if len(values) != len(ids) - 1:
            raise SlipwayError(f"The server at {self._client.url} does not echo a prompt's log-probabilities.")
        return values

    async def prompt_top_logprobs(
        self, ids: list[int], count: int, caller: Caller = SOLE_CALLER
    ) -> list[TokenLogprobs]:
        request = {"prompt": ids, "max_tokens": 1, "temperature": 0, "prompt_logprobs": min(count, self._max_logprobs)}
        async with self._client.complete(request | self._caller_fields(caller)) as response:
            tops = json.loads(await response.read())["choices"][0].get("prompt_logprobs") or []
        if len(tops) != len(ids):
            raise SlipwayError(f"The server at {self._client.url} does not give prompt_logprobs.")
        return [{int(token): _parse_logprob(each["logprob"]) for token, each in top.items()} for top in tops[1:]]

    def memory_share(self, tokens: int) -> float:
        """Returns 0, since vLLM allocates its cache at the start and schedules requests within it."""
        return 0.0

    async def load_adapter(self, name: str, weights: LoraWeights) -> None:
        """Writes the adapter to disk, where it stays: vLLM reads it again whenever it has left its memory."""
        store = self._adapter_store(name)
        try:
            await asyncio.to_thread(store.put, ADAPTER_SAFETENSORS, weights.file)
            store.put(ADAPTER_CONFIG, peft_config(weights.rank, weights.matrices))
            await self._client.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": store.uri})
        except SlipwayError:
            store.clear()
            raise
        self._adapters.add(name)

    async def set_default_adapter(self, weights: LoraWeights) -> None:
        """Loads the adapter that requests without one of their own will use."""
        await self.load_adapter(_DEFAULT_ADAPTER, weights)
        self._default_adapter = _DEFAULT_ADAPTER

    def _caller_fields(self, caller: Caller) -> dict[str, Any]:
        """Returns the fields that choose the caller's adapter, and keep its cached prompts from other callers."""
        fields = {"model": caller.adapter or self._default_adapter, "cache_salt": caller.name}
        return {key: value for key, value in fields.items() if value}

    async def unload_adapter(self, name: str) -> None:
        await self._client.post("/v1/unload_lora_adapter", {"lora_name": name})
        self._adapter_store(name).clear()
        self._adapters.discard(name)

    async def unload_adapters(self) -> None:
        for name in list(self._adapters):
            await self.unload_adapter(name)
        self._default_adapter = None

    def _adapter_store(self, name: str) -> FolderStore:
        assert self._adapter_folder
        return FolderStore(self._adapter_folder.absolute() / name)

    def failure_reason(self) -> str | None:
        return self._client.failure_reason()


def completion_request(request: GenerationRequest, parser: ReplyParser) -> dict[str, Any]:
    """Builds the request with every sampling field, since an omitted one would take the model's own default."""
    params = request.params
    # Stop words do not apply inside reasoning, so the server must not act on them.
    may_reason = bool(request.reasoning and request.reasoning.tag_pairs)
    stop_words, stop_tokens = [] if may_reason else params.stopping_words[:_SENT_STOP_WORDS], parser.stop_tokens()
    server_finds_end = len(stop_words) == len(params.stopping_words) and len(stop_tokens) <= _SENT_STOP_TOKENS
    # A server that returns no token ids shows by its log-probabilities where the first `min_tokens` end.
    needs_logprobs = request.needs_mean_logprob or request.top_logprobs is not None or request.min_tokens
    return {
        "prompt": request.prompt,
        "n": request.num_candidates,
        "max_tokens": params.max_output_tokens,
        "temperature": request.temperature,
        "top_k": max(params.top_k, 0),
        "top_p": max(params.top_p, _MIN_FACTOR),
        "min_p": params.min_p,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "repetition_penalty": min(max(params.repetition_penalty, _MIN_FACTOR), _MAX_FACTOR),
        "min_tokens": request.min_tokens,
        "seed": params.seed,
        "ignore_eos": request.ignore_eos,
        "stop": list(stop_words),
        "stop_token_ids": stop_tokens[:_SENT_STOP_TOKENS],
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": min(request.top_logprobs or 0, parser.tokenizer.size) if needs_logprobs else None,
        **({} if request.top_logprobs is None else {"return_tokens_as_token_ids": True}),
        "return_token_ids": True,
        "stream": True,
        "stream_interval": _stream_interval(request, server_finds_end),
        "stream_options": {"include_usage": True},
    }


def _stream_interval(request: GenerationRequest, server_finds_end: bool) -> int:
    """Returns how many tokens an event holds after a candidate's first. Each event costs time on both sides."""
    if request.on_text:
        return 1
    return request.params.max_output_tokens if server_finds_end else _TOKENS_BETWEEN_CHECKS


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    async for line in response.content:
        if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) != b"[DONE]":
            event = from_json(data)  # each candidate's first event repeats the prompt, and this parser is faster
            if "error" in event:
                raise error_from_response(data.decode())
            yield event


def _parse_logprob(value: float | None) -> float:
    return math.nan if value is None else -math.inf if value <= MIN_LOGPROB else value
