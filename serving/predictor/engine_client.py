"""A predictor's client of its shared engine."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
from pydantic import TypeAdapter
from pydantic_core import from_json

from serving import engine_api
from serving.datatypes import TextCallback, TokenLogprobs, real_request
from serving.engine_api import EngineCall, EngineDescription, GenerateCall, LogprobsCall, RewardCall, RoundTripCall
from serving.engines.base import GenerationRequest, GenerationResult
from serving.errors import EngineDownError
from serving.tokenizer import ModelTokenizer
from submission.errors import RefusedError, SlipwayError

log = logging.getLogger(__name__)

_STATUS_INTERVAL_SECONDS = 1.0
_STARTUP_POLL_SECONDS = 0.05
# A busy engine may answer slowly without being dead.
_STATUS_TIMEOUT = aiohttp.ClientTimeout(total=30)
# A call may wait in the engine's queue for any time. The predictor's own client decides when to give up.
_CALL_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30)
# A call that a stopping replica turns away is repeated after these pauses, for another replica to take.
_RETRY_SECONDS = (0.0, 0.1, 0.4)
_REPLICA_MEMORY_SECONDS = 30
_RESULT = TypeAdapter(GenerationResult)


class TokenRejectedError(SlipwayError):
    """The engine has another token by now, which a restarted predictor will read."""


@dataclass(frozen=True)
class EngineAddress:
    # The engine's URL, or a JSON file with its `url` and `token`, which change when it is started anew.
    location: str
    token: str = field(repr=False)

    def resolve(self) -> tuple[str, str]:
        if self.location.startswith(("http://", "https://")):
            return self.location.rstrip("/"), self.token
        try:
            document = json.loads(Path(self.location).read_bytes())
        except FileNotFoundError:
            raise EngineDownError("The engine has not been started.") from None
        return document["url"], document["token"]


@dataclass(frozen=True)
class Adapter:
    digest: str
    weights: Path


class EngineClient:
    description = "a shared engine"

    def __init__(self, address: EngineAddress, caller: str, end_tokens: tuple[int, ...] = ()) -> None:
        """`end_tokens` end a reply besides the engine's own."""
        self.adapter: Adapter | None = None
        self._address, self._caller, self._end_tokens = address, caller, end_tokens
        # A connection for each call lets a Service spread the calls over the replicas.
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))
        self._problem: str | None = None
        # For each replica that has answered lately: when it did, and how many calls it runs for this caller.
        self._replicas: dict[str, tuple[float, int]] = {}
        self._upload_lock, self._uploads = asyncio.Lock(), 0

    @property
    def concurrency(self) -> int:
        return sum(concurrency for _, concurrency in self._replicas.values()) or 1

    @property
    def silent_seconds(self) -> float:
        """The time since a replica last gave its status, which is asked for every second."""
        return time.monotonic() - max((seen for seen, _ in self._replicas.values()), default=time.monotonic())

    async def connect(self) -> EngineDescription:
        """Waits for as long as the engine takes to become ready."""
        while True:
            try:
                description = TypeAdapter(EngineDescription).validate_json(await self._get(engine_api.DESCRIPTION_PATH))
                await self._read_status()
            except EngineDownError:
                await asyncio.sleep(_STARTUP_POLL_SECONDS)
            else:
                self.description = description.summary
                return description

    async def watch(self) -> None:
        """Follows the engine's health for good. Raises if the predictor must be restarted."""
        while True:
            await asyncio.sleep(_STATUS_INTERVAL_SECONDS)
            problem = None
            try:
                await self._read_status()
            except TokenRejectedError:
                raise
            except SlipwayError as error:
                problem = str(error)
            if bool(problem) != bool(self._problem):
                log.warning("%s", problem or "The engine is back.")
            self._problem = problem

    async def generate(self, request: GenerationRequest) -> GenerationResult:
        work = GenerateCall(
            prompt=request.prompt,
            params=request.params,
            ignore_eos=request.ignore_eos,
            reasoning=request.reasoning,
            streams=request.on_text is not None,
            top_logprobs=request.top_logprobs,
            stop_token_ids=(*request.stop_token_ids, *(() if request.ignore_eos else self._end_tokens)),
            needs_mean_logprob=request.needs_mean_logprob,
        )
        return _RESULT.validate_python(await self.call(work, request.on_text))

    async def prompt_logprobs(self, ids: list[int]) -> list[float]:
        return list(await self.call(LogprobsCall(ids=ids, top=None)))

    async def prompt_top_logprobs(self, ids: list[int], count: int) -> list[TokenLogprobs]:
        tops = await self.call(LogprobsCall(ids=ids, top=count))
        return [{int(token): value for token, value in top.items()} for top in tops]

    async def round_trip(self, text: str) -> str | None:
        decoded: str | None = await self.call(RoundTripCall(text=text))
        return decoded

    def failure_reason(self) -> str | None:
        return self._problem

    async def close(self) -> None:
        await self._session.close()

    async def call(self, work: engine_api.Work, on_text: TextCallback | None = None) -> Any:
        adapter = self.adapter if isinstance(work, GenerateCall | LogprobsCall) else None
        call = EngineCall(caller=self._caller, adapter=adapter and adapter.digest, work=work)
        if isinstance(work, GenerateCall | LogprobsCall) and (request := real_request.get()):
            call.is_real, call.starts_request, request.has_called_engine = True, not request.has_called_engine, True
        line = call.model_dump_json()
        async with _as_engine_down(), await self._send_with_adapter(line.encode() + b"\n") as response:
            pending = b""
            async for chunk in response.content.iter_any():
                *lines, pending = (pending + chunk).split(b"\n")
                for event in map(from_json, lines):
                    if "error" in event:
                        raise _error(event["status"], event["error"])
                    if "result" in event:
                        return event["result"]
                    if on_text:
                        on_text(event["text"])
        raise EngineDownError("The engine stopped in the middle of its answer.")

    async def _send_with_adapter(self, line: bytes) -> aiohttp.ClientResponse:
        """Sends a call, and the adapter if the replica lacks it. Of many such calls, one sends it and the rest wait."""
        while True:
            uploads = self._uploads
            if (response := await self._send(line)).status != engine_api.ADAPTER_MISSING:
                return response
            response.release()
            async with self._upload_lock:
                if self.adapter and uploads == self._uploads:
                    response = await self._send(line, self.adapter.weights)
                    self._uploads += 1
                    if response.status != engine_api.ADAPTER_MISSING:
                        return response
                    response.release()

    async def _send(self, line: bytes, file: Path | None = None) -> aiohttp.ClientResponse:
        headers = {"Content-Length": str(len(line) + file.stat().st_size)} if file else {}
        for pause in _RETRY_SECONDS:
            try:
                return await self._request("POST", engine_api.CALL_PATH, headers, data=_body(line, file))
            except EngineDownError:
                await asyncio.sleep(pause)
        return await self._request("POST", engine_api.CALL_PATH, headers, data=_body(line, file))

    async def _read_status(self) -> None:
        query = {"caller": self._caller, "adapter": self.adapter.digest if self.adapter else ""}
        status = engine_api.EngineStatus(**json.loads(await self._get(engine_api.STATUS_PATH, query)))
        since = time.monotonic() - _REPLICA_MEMORY_SECONDS
        self._replicas = {name: seen for name, seen in self._replicas.items() if seen[0] > since}
        self._replicas[status.replica] = time.monotonic(), status.concurrency

    async def _get(self, path: str, query: dict[str, str] | None = None) -> bytes:
        async with _as_engine_down(), await self._request("GET", path, {}, params=query) as response:
            return await response.read()

    async def _request(self, method: str, path: str, headers: dict[str, str], **options: Any) -> aiohttp.ClientResponse:
        url, token = self._address.resolve()
        headers, timeout = (
            {"Authorization": f"Bearer {token}", **headers},
            _STATUS_TIMEOUT if method == "GET" else _CALL_TIMEOUT,
        )
        async with _as_engine_down():
            response = await self._session.request(method, url + path, headers=headers, timeout=timeout, **options)
            if response.status in (200, engine_api.ADAPTER_MISSING):
                return response
            async with response:
                is_ours = response.content_type == "application/json"  # else a proxy has answered
                text = (await response.json())["error"] if is_ours else f"The engine answers {response.status}."
        raise _error(response.status if is_ours else 503, text)


@dataclass
class RemoteReward:
    """The shared engine's reward model."""

    client: EngineClient
    tokenizer: ModelTokenizer
    context: int | None

    async def score_rows(self, rows: list[list[int]]) -> list[float]:
        return list(await self.client.call(RewardCall(rows=rows)))


def _body(line: bytes, file: Path | None) -> bytes | AsyncIterator[bytes]:
    async def blocks(path: Path) -> AsyncIterator[bytes]:
        yield line
        with path.open("rb") as stream:
            while block := stream.read(2**18):
                yield block

    return blocks(file) if file else line


@asynccontextmanager
async def _as_engine_down() -> AsyncIterator[None]:
    try:
        yield
    except (aiohttp.ClientError, TimeoutError) as error:
        raise EngineDownError(f"The engine does not answer ({type(error).__name__}).") from None


def _error(status: int, text: str) -> SlipwayError:
    if status == 401:
        return TokenRejectedError("The engine does not accept this predictor's token.")
    return {400: RefusedError, 503: EngineDownError}.get(status, SlipwayError)(text)
