"""One request to a predictor, under one deadline, with every way in which it can fail given a kind."""

import asyncio
import json
import math
import os
import re
import ssl
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.http import HttpProcessingError
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from checks.results import PHASES, FailureKind
from storage.store import is_loopback
from submission.errors import RefusedError, SlipwayError
from submission.settings.serving import LOGPROB_HEADER, REVISION_HEADER
from submission.text import visible

_LARGEST_REPLY = 16 << 20
_TIMING = re.compile(rf"(?:^|,)\s*({'|'.join(PHASES)})\s*;(?:[^,]*;)?\s*dur=(\d{{1,12}}(?:\.\d+)?)")
_LOGPROB = re.compile(r"(-?\d{1,12}(?:\.\d+)?);tokens=(\d{1,9})")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Endpoint:
    """`url` is the full `:predict` address. With a `revision`, an answer from any other is a failure."""

    url: str
    revision: str | None
    api_key: str | None = field(default=None, repr=False)
    # These win over the API key's own header.
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ssl_context: ssl.SSLContext | None = None


class RequestError(SlipwayError):
    def __init__(self, kind: FailureKind, detail: str, retry_after: float = 0) -> None:
        super().__init__(detail)
        self.kind = kind
        self.retry_after = retry_after


class _Received(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", protected_namespaces=())


class Usage(_Received):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Candidate(_Received):
    text: str
    score: float | None = None


class Prediction(_Received):
    model_output: str
    model_input: str = ""
    usage: Usage = Usage()
    candidates: list[Candidate] = []


class _Predictions(_Received):
    predictions: list[Prediction] = Field(min_length=1, max_length=1)


class _Completions(_Received):
    predictions: list[str] = Field(min_length=1, max_length=1)


Finite = Annotated[float | None, AfterValidator(lambda value: value if value and math.isfinite(value) else None)]


class Score(_Received):
    """Of these, a predictor of the first release gives only the perplexity."""

    perplexity: Finite = None
    bits_per_byte: Finite = None
    whole: bool | None = None
    characters: int = 0
    decoded: str = ""
    decoded_as_saved: str | None = None
    unused_chat_template: bool = False
    ids: list[int] = []
    top_logprobs: list[dict[int, float]] = []


@dataclass(frozen=True)
class Answer:
    prediction: Prediction
    # The seconds that the predictor spent in each.
    phases: dict[str, float]
    # What the model needs for the winner, and its tokens, if the predictor says.
    bits: float | None = None
    tokens: int = 0


class _Piece(_Received):
    delta: dict[str, Any] = {}


class _Chunk(_Received):
    choices: list[_Piece] = []
    error: Any = None


_Body = TypeVar("_Body", bound=BaseModel)


class Client:
    """An `async with` block's connections to one endpoint."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.headers = _headers(endpoint)
        self.proxy = _proxy(endpoint.url)

    async def __aenter__(self) -> "Client":
        # No limit, or requests would queue here. A connection left idle may be closing at the other end, so drop it.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1, ssl=self.endpoint.ssl_context or True)
        self.session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def predict(
        self, instance: Mapping[str, Any] | str, timeout: float, candidates: bool = False
    ) -> tuple[Prediction, dict[str, float]]:
        """The prediction, and the seconds that the predictor spent in each phase."""
        answer = await self.ask(instance, timeout, {"candidates": True} if candidates else {})
        return answer.prediction, answer.phases

    async def ask(self, instance: Mapping[str, Any] | str, timeout: float, parameters: Mapping[str, Any]) -> Answer:
        request = {"instances": [instance], **({"parameters": parameters} if parameters else {})}
        async with self._post(self.endpoint.url, request, timeout) as response:
            body = await _read(response)
        if isinstance(instance, str):
            prediction = Prediction(model_output=_parse(_Completions, body).predictions[0], model_input=instance)
        else:
            prediction = _parse(_Predictions, body).predictions[0]
        timings = _TIMING.findall(",".join(response.headers.getall("Server-Timing", [])))
        phases = {phase: float(milliseconds) / 1000 for phase, milliseconds in timings}
        if said := _LOGPROB.fullmatch(response.headers.get(LOGPROB_HEADER, "")):
            return Answer(prediction, phases, abs(float(said[1])) / math.log(2), int(said[2]))
        return Answer(prediction, phases)

    async def first_text(self, chat: Mapping[str, Any], timeout: float) -> float | None:
        """Streams a reply to its end. Gives the `time.monotonic` of its first text, if it had any."""
        url, first = self.endpoint.url.rpartition("/v1/models/")[0] + "/v1/chat/completions", None
        async with self._post(url, {**chat, "stream": True}, timeout) as response:
            async for line in response.content:
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    return first
                chunk = _parse(_Chunk, data) if line.startswith(b"data:") else _Chunk()
                if chunk.error:
                    raise RequestError("http_status", f"in its stream: {one_line(str(chunk.error))}")
                if first is None and any(choice.delta.get("content") for choice in chunk.choices):
                    first = time.monotonic()
        raise RequestError("connection", "the reply broke off")

    async def perplexity(self, text: str, timeout: float) -> float | None:
        return (await self.score({"text": text}, timeout)).perplexity

    async def score(self, request: Mapping[str, Any], timeout: float) -> Score:
        async with self._post(self.endpoint.url.removesuffix(":predict") + ":score", request, timeout) as response:
            return _parse(Score, await _read(response))

    async def post(self, request: Mapping[str, Any], shape: type[_Body], timeout: float) -> _Body:
        """To the endpoint's very address, whatever it serves there."""
        async with self._post(self.endpoint.url, request, timeout) as response:
            return _parse(shape, await _read(response))

    @asynccontextmanager
    async def _post(self, url: str, request: object, timeout: float) -> AsyncIterator[aiohttp.ClientResponse]:
        """The deadline holds until the block ends."""
        response = None
        try:
            async with asyncio.timeout(timeout):
                sent = self.session.post(
                    url, json=request, headers=self.headers, proxy=self.proxy, allow_redirects=False
                )
                async with sent as response:
                    self._check(response, b"" if response.status == 200 else await _read(response))
                    yield response
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            if type(error) is not TimeoutError:
                raise RequestError("connection", _connection_problem(error)) from None
            detail = "the reply began but did not end in time" if response else "no reply in time"
            raise RequestError("timeout", detail) from None

    def _check(self, response: aiohttp.ClientResponse, body: bytes) -> None:
        # The status comes first: a proxy's own error page has no revision.
        if response.status != 200:
            wait = response.headers.get("Retry-After", "")
            seconds = float(wait) if re.fullmatch(r"[0-9]{1,6}", wait) else 0
            raise RequestError("http_status", f"HTTP {response.status}: {_error_text(body)}", seconds)
        expected, found = self.endpoint.revision, response.headers.get(REVISION_HEADER)
        if expected is not None and found != expected:
            source = f"revision {one_line(found, 40)}" if found else f"a server that sends no {REVISION_HEADER}"
            raise RequestError("wrong_revision", f"answered by {source}, not by revision {expected}")


def predict(
    endpoint: Endpoint, instance: Mapping[str, Any] | str, *, candidates: bool = False, timeout: float = 300
) -> dict[str, Any]:
    """Sends one request and returns its prediction, which always has a `model_output`."""

    async def send() -> Prediction:
        async with Client(endpoint) as client:
            return (await client.predict(instance, timeout, candidates))[0]

    try:
        return run(send()).model_dump(exclude_unset=True)
    except RequestError as error:
        limit = f" ({timeout:g} s)" if error.kind == "timeout" else ""
        raise RequestError(error.kind, f"The request to {endpoint.url} failed: {error}{limit}") from None


def run(work: Coroutine[Any, Any, _T]) -> _T:
    """`asyncio.run`, also for a thread that already runs a loop, as a Pulumi program's does."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, work).result()
    return asyncio.run(work)


async def watched(work: Coroutine[Any, Any, _T], watch: Callable[[], None]) -> _T:
    """Calls `watch` a few times a second until `work` is done. What it raises ends the work."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=0.2))[0]:
            watch()
        return task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def one_line(text: str, limit: int = 160) -> str:
    """What a server sent, made fit for a message: short, and with nothing that a terminal would obey."""
    flat = visible(" ".join(text[: 4 * limit].split()), prose=True)
    return flat if len(flat) <= limit else flat[: limit - 1] + "…"


def _headers(endpoint: Endpoint) -> dict[str, str]:
    key = {"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}
    headers = key | {name.title(): value for name, value in endpoint.headers.items()}
    for name, value in headers.items():
        if not value.isprintable():
            raise RefusedError(f"The {name} header would hold a line break or control character. Check the API key.")
    return headers


def _proxy(url: str) -> str | None:
    """The usual proxy variables count, but never for loopback. (aiohttp's `trust_env` would read .netrc too.)"""
    address = urlsplit(url)
    if is_loopback(url) or proxy_bypass(address.hostname or ""):
        return None
    return getproxies().get(address.scheme)


async def _read(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > _LARGEST_REPLY:
            raise RequestError("wrong_shape", f"the reply is longer than {_LARGEST_REPLY >> 20} MiB")
    return bytes(body)


def _connection_problem(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the reply broke off"
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "the server closed the connection without a reply"
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, ConnectionError):
        return f"cannot connect to {error.host}:{error.port} ({os.strerror(error.errno or 0).lower()})"
    return one_line(str(error)) or type(error).__name__


def _error_text(body: bytes) -> str:
    text = body[:4096].decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        text = str(json.loads(text)["error"])
    return one_line(text) or "no reason given"


def _parse(shape: type[_Body], body: bytes) -> _Body:
    try:
        return shape.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
    if first["type"] == "json_invalid":
        found = one_line(body[:400].decode(errors="replace"), 60)
        raise RequestError("wrong_shape", f"the reply is not JSON: {found or 'it has no body'}")
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
    found = one_line(json.dumps(first["input"], ensure_ascii=False), 80)
    if first["type"] == "missing":
        raise RequestError("wrong_shape", f"{path} is missing from {found}")
    rule = "should hold one prediction" if first["type"] in ("too_short", "too_long") else first["msg"]
    raise RequestError("wrong_shape", f"{path or 'the reply'} is {found}, but {rule.removeprefix('Input ')}")
