"""Candidates from vLLM's /v1/completions, as tokens, so that replies end by the same rules as the embedded engine's."""

import json
import math
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import aiohttp

from serving.asking import IMPOSSIBLE, Place
from serving.engine import Candidate, Generation, Job
from serving.errors import EngineDownError
from serving.replies import Reply, ReplyReader
from serving.tokenizer import ModelTokenizer
from serving.vllm.server import Server, refusal
from submission.errors import RefusedError, SlipwayError
from submission.prompts.text import Text

# OpenAI's limit, and by default vLLM's. All stop words are applied here; those sent only save the server work.
_SENT_STOP_WORDS = 4
# With min_tokens, more than this end vLLM's engine, and it adds the model's own to those sent.
_MOST_STOP_TOKENS = 128
_SENT_STOP_TOKENS = 100
# How many of the likeliest tokens vLLM names by default.
USUAL_LOGPROBS = 20
_ID = "token_id:"


@dataclass
class _Choice:
    """One candidate, as its pieces arrive."""

    reader: ReplyReader
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    likeliest: list[dict[str, float]] = field(default_factory=list)
    text: str = ""
    # The length of the text of the first `min_tokens`.
    early: int = 0
    reply: Reply | None = None

    def add(self, piece: dict[str, Any]) -> None:
        if self.reply:
            return
        self.text += piece.get("text") or ""
        logprobs = piece.get("logprobs") or {}
        self.logprobs += [_number(value) for value in logprobs.get("token_logprobs") or []]
        self.likeliest += logprobs.get("top_logprobs") or []
        if 0 < len(self.logprobs) <= self.reader.min_tokens:
            self.early = len(self.text)
        for token in piece.get("token_ids") or []:
            self.ids.append(token)
            if self.reader.has_ended(self.ids):
                self.reply = self.reader.read(self.ids)
                return
        if reason := piece.get("finish_reason"):
            if reason in ("abort", "error"):
                raise EngineDownError(f"The engine gave up a candidate ({reason}).")
            self.reply = self._ended(stopped=reason != "length")

    def _ended(self, stopped: bool) -> Reply:
        if self.ids:
            return Reply(self.reader.read(self.ids).text, len(self.ids), stopped)
        tokenizer = self.reader.tokenizer
        tokens = len(self.logprobs) or len(tokenizer.encode(Text.typed(self.text)).ids) - tokenizer.added_tokens
        return self.reader.read_text(self.text, tokens, stopped, self.early)

    def settled(self) -> str:
        so_far = self.reader.read(self.ids) if self.ids else self.reader.read_text(self.text, 0, False, self.early)
        return self.reader.settled(so_far)

    def candidate(self, with_places: bool) -> Candidate:
        if self.reply is None:
            raise EngineDownError("The engine's reply ended before all candidates had.")
        logprobs = [value if math.isfinite(value) else IMPOSSIBLE for value in self.logprobs[: self.reply.tokens]]
        return Candidate(self.reply, fmean(logprobs or [0.0]), self.ids, self._places() if with_places else ())

    def _places(self) -> list[Place]:
        places = self.likeliest[: len(self.ids)]
        if not 0 < len(places) == len(self.ids) or not all(key.startswith(_ID) for place in places for key in place):
            raise RefusedError("The server behind this predictor names no token ids, so it cannot give logprobs.")
        return [{int(key.removeprefix(_ID)): _number(value) for key, value in place.items()} for place in places]


class VllmEngine:
    def __init__(
        self,
        server: Server,
        tokenizer: ModelTokenizer,
        end_tokens: Collection[int],
        concurrency: int,
        most_logprobs: int = USUAL_LOGPROBS,
        named_end_tokens: Collection[int] = (),
    ) -> None:
        """vLLM reads `named_end_tokens` from the artifact's files by itself, and does not check them."""
        self._can_mask_ends = len(named_end_tokens) <= _MOST_STOP_TOKENS - _SENT_STOP_TOKENS and all(
            token in end_tokens for token in named_end_tokens
        )
        self.description = f"vLLM at {server.url}"
        self.concurrency, self._most_logprobs = concurrency, most_logprobs
        self._server, self._tokenizer, self._end_tokens = server, tokenizer, end_tokens

    async def generate(self, job: Job) -> Generation:
        """It streams, to see where prefill ends."""
        if job.min_tokens and not self._can_mask_ends:
            raise RefusedError(
                "min_tokens cannot be used on vLLM with this model, whose files name too many end-of-text tokens, or "
                "one that has no embedding. Leave min_tokens out, or correct the model's eos_token_id and eos_token."
            )
        reader = job.reader(self._tokenizer, self._end_tokens)
        choices = [_Choice(reader) for _ in range(job.count)]
        started, prefilled, cached = time.perf_counter(), 0.0, 0
        finished_there = 0
        async with self._server.complete(completion_request(job, reader)) as response:
            async for event in _events(response):
                prefilled = prefilled or time.perf_counter()
                details = (event.get("usage") or {}).get("prompt_tokens_details") or {}
                cached = details.get("cached_tokens") or cached
                for piece in event["choices"]:
                    choices[piece["index"]].add(piece)
                    finished_there += bool(piece.get("finish_reason"))
                if job.on_text and not choices[0].reply:
                    job.on_text(choices[0].settled())
                if finished_there < job.count and all(choice.reply for choice in choices):
                    break
        candidates = [choice.candidate(job.likeliest is not None) for choice in choices]
        return Generation(candidates, cached, prefilled - started, time.perf_counter() - prefilled)

    async def logprobs(self, ids: list[int]) -> list[float]:
        request = {"prompt": ids, "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 0}
        try:
            async with self._server.complete(request) as response:
                echoed = json.loads(await response.read())["choices"][0]["logprobs"]["token_logprobs"]
                values = [_number(value) for value in echoed[1 : len(ids)]]
        except SlipwayError as error:
            # This is how vLLM fails on a NaN.
            if "not JSON compliant" in str(error):
                return [math.nan] * (len(ids) - 1)
            raise
        if len(values) != len(ids) - 1:
            raise SlipwayError(f"The server at {self._server.url} does not echo a prompt's log-probabilities.")
        return values

    async def likeliest(self, ids: list[int], count: int) -> list[Place]:
        request = {"prompt": ids, "max_tokens": 1, "temperature": 0, "prompt_logprobs": min(count, self._most_logprobs)}
        async with self._server.complete(request) as response:
            places = json.loads(await response.read())["choices"][0].get("prompt_logprobs") or []
        if len(places) != len(ids):
            raise SlipwayError(f"The server at {self._server.url} does not give prompt_logprobs.")
        return [{int(token): _number(each["logprob"]) for token, each in place.items()} for place in places[1:]]

    def fault(self) -> str | None:
        return self._server.fault()

    async def close(self) -> None:
        await self._server.close()


def completion_request(job: Job, reader: ReplyReader) -> dict[str, Any]:
    """Every sampling field is sent, since one that is left out takes the model's own default."""
    params = job.params
    # Inside a thought, a stop word stops nothing.
    may_reason = bool(job.thoughts and job.thoughts.pairs)
    return {
        "prompt": job.prompt,
        "n": job.count,
        "max_tokens": params.max_output_tokens,
        "temperature": job.temperature,
        "top_k": max(params.top_k, 0),
        "top_p": params.top_p,
        "min_p": params.min_p,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "repetition_penalty": params.repetition_penalty,
        "min_tokens": job.min_tokens,
        "seed": params.seed,
        "ignore_eos": job.ignore_eos,
        "stop": [] if may_reason else list(params.stopping_words[:_SENT_STOP_WORDS]),
        "stop_token_ids": reader.stop_tokens()[:_SENT_STOP_TOKENS],
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": job.likeliest or 0,
        **({} if job.likeliest is None else {"return_tokens_as_token_ids": True}),
        "return_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    async for line in response.content:
        if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) != b"[DONE]":
            event = json.loads(data)
            if "error" in event:
                raise refusal(data.decode())
            yield event


def _number(value: float | None) -> float:
    return math.nan if value is None else -math.inf if value <= IMPOSSIBLE else value
