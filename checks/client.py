"""An HTTP client for predictors. Each request has one deadline, and each failure is a `RequestError` with a kind."""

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
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, ValidationError

from checks.responses import ChatPredictBody, FailureKind, ReportedPrediction, ScoreBody, StreamedChunk, TextPredictBody
from http_support.headers import SYNTHETIC_HEADER
from storage.store import is_loopback
from submission.errors import RefusedError, SlipwayError
from submission.escaping import escaped
from submission.settings.serving import LOGPROB_HEADER, REVISION_HEADER

_MAX_RESPONSE_BYTES = 16 * 2**20
_SERVER_TIMING = re.compile(r"(?:^|,)\s*(\w+)\s*;(?:[^,]*;)?\s*dur=(\d{1,12}(?:\.\d+)?)")
_LOGPROB = re.compile(r"(-?\d{1,12}(?:\.\d+)?);tokens=(\d{1,9})")
_T = TypeVar("_T")
_Body = TypeVar("_Body", bound=BaseModel)


@dataclass(frozen=True)
class HttpEndpoint:
    """A full `:predict` URL and its credentials. With `revision`, only that version of the endpoint may answer."""

    url: str
    revision: str | None
    api_key: str | None = field(default=None, repr=False)
    # These override the API key's Authorization header.
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ssl_context: ssl.SSLContext | None = None


class RequestError(SlipwayError):
    """A failed request. `status` is its HTTP status, and `dropped` says that the server broke off the connection."""

    def __init__(
        self, kind: FailureKind, detail: str, retry_after: float = 0, status: int = 0, dropped: bool = False
    ) -> None:
        super().__init__(detail)
        self.kind, self.retry_after, self.status, self.dropped = kind, retry_after, status, dropped


@dataclass(frozen=True)
class TimedPrediction:
    prediction: ReportedPrediction
    # Seconds by phase, from the Server-Timing header.
    phases: dict[str, float]
    # The reply's negative log-likelihood in bits, and its length in tokens, if the predictor reports them.
    bits: float | None = None
    tokens: int = 0


class PredictorClient:
    """The connections to one endpoint, which stay open for an `async with` block."""

    def __init__(self, endpoint: HttpEndpoint) -> None:
        self.endpoint = endpoint
        self.headers = _request_headers(endpoint)
        self.proxy = _proxy_for(endpoint.url)

    async def __aenter__(self) -> "PredictorClient":
        # A connection limit would queue requests here. Idle connections are dropped before the server can close them.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1, ssl=self.endpoint.ssl_context or True)
        self.session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def predict(
        self, instance: Mapping[str, Any] | str, timeout: float, parameters: Mapping[str, Any]
    ) -> TimedPrediction:
        request = {"instances": [instance], **({"parameters": parameters} if parameters else {})}
        async with self._post(self.endpoint.url, request, timeout) as response:
            body = await _read_body(response)
        if isinstance(instance, str):
            text = _parse(TextPredictBody, body).predictions[0]
            prediction = ReportedPrediction(model_output=text, model_input=instance)
        else:
            prediction = _parse(ChatPredictBody, body).predictions[0]
        timings = _SERVER_TIMING.findall(",".join(response.headers.getall("Server-Timing", [])))
        phases = {phase: float(milliseconds) / 1000 for phase, milliseconds in timings}
        if logprob := _LOGPROB.fullmatch(response.headers.get(LOGPROB_HEADER, "")):
            return TimedPrediction(prediction, phases, abs(float(logprob[1])) / math.log(2), int(logprob[2]))
        return TimedPrediction(prediction, phases)

    async def time_of_first_token(self, chat: Mapping[str, Any], timeout: float) -> float | None:
        """Streams a chat completion to its end. Returns the `time.monotonic` of its first text, if it had any."""
        url, first = self.endpoint.url.rpartition("/v1/models/")[0] + "/v1/chat/completions", None
        async with self._post(url, {**chat, "stream": True}, timeout) as response:
            async for line in response.content:
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    return first
                chunk = _parse(StreamedChunk, data) if line.startswith(b"data:") else StreamedChunk()
                if chunk.error:
                    raise RequestError("http_status", f"in its stream: {one_line(str(chunk.error))}")
                if first is None and any(choice.delta.get("content") for choice in chunk.choices):
                    first = time.monotonic()
        raise RequestError("connection", "the reply broke off", dropped=True)

    async def score(self, request: Mapping[str, Any], timeout: float) -> ScoreBody:
        async with self._post(self.endpoint.url.removesuffix(":predict") + ":score", request, timeout) as response:
            return _parse(ScoreBody, await _read_body(response))

    async def post(self, request: Mapping[str, Any], schema: type[_Body], timeout: float) -> _Body:
        """Posts to the endpoint's URL as it is, and parses the response as `schema`."""
        async with self._post(self.endpoint.url, request, timeout) as response:
            return _parse(schema, await _read_body(response))

    @asynccontextmanager
    async def _post(self, url: str, request: object, timeout: float) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a successful response. The timeout covers the whole `with` block."""
        response = None
        try:
            async with asyncio.timeout(timeout):
                async with self.session.post(
                    url, json=request, headers=self.headers, proxy=self.proxy, allow_redirects=False
                ) as response:
                    self._require_success(response, b"" if response.status == 200 else await _read_body(response))
                    yield response
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            if type(error) is not TimeoutError:
                raise _connection_error(error) from None
            detail = "the reply began but did not end in time" if response else "no reply in time"
            raise RequestError("timeout", detail) from None

    def _require_success(self, response: aiohttp.ClientResponse, body: bytes) -> None:
        # The status comes first: a proxy's own error page has no revision.
        if response.status != 200:
            wait = response.headers.get("Retry-After", "")
            seconds = float(wait) if re.fullmatch(r"[0-9]{1,6}", wait) else 0
            raise RequestError("http_status", f"HTTP {response.status}: {_error_text(body)}", seconds, response.status)
        expected, found = self.endpoint.revision, response.headers.get(REVISION_HEADER)
        if expected is not None and found != expected:
            source = f"revision {one_line(found, 40)}" if found else f"a server that sends no {REVISION_HEADER}"
            raise RequestError("wrong_revision", f"answered by {source}, not by revision {expected}")


def predict(
    endpoint: HttpEndpoint, instance: Mapping[str, Any] | str, *, candidates: bool = False, timeout: float = 300
) -> dict[str, Any]:
    """Sends one request and returns its prediction, which always has a `model_output`."""

    async def send() -> ReportedPrediction:
        async with PredictorClient(endpoint) as client:
            return (await client.predict(instance, timeout, {"candidates": True} if candidates else {})).prediction

    try:
        return run_coroutine(send()).model_dump(exclude_unset=True)
    except RequestError as error:
        limit = f" ({timeout:g} s)" if error.kind == "timeout" else ""
        raise RequestError(error.kind, f"The request to {endpoint.url} failed: {error}{limit}") from None


def run_coroutine(work: Coroutine[Any, Any, _T]) -> _T:
    """Runs a coroutine like `asyncio.run`, even in a thread that has a running loop, as a Pulumi program's has."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, work).result()
    return asyncio.run(work)


async def await_with_polling(work: Coroutine[Any, Any, _T], poll: Callable[[], None]) -> _T:
    """Awaits `work` and calls `poll` a few times a second. An exception from `poll` cancels the work."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=0.2))[0]:
            poll()
        return task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def one_line(text: str, limit: int = 160) -> str:
    """Returns a server's text as one short line, with terminal control characters escaped."""
    flat = escaped(" ".join(text[: 4 * limit].split()), prose=True)
    return flat if len(flat) <= limit else flat[: limit - 1] + "…"


def _request_headers(endpoint: HttpEndpoint) -> dict[str, str]:
    key = {"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}
    headers = key | {LOGPROB_HEADER: "wanted", SYNTHETIC_HEADER: "1"}
    headers |= {name.title(): value for name, value in endpoint.headers.items()}
    for name, value in headers.items():
        if not value.isprintable():
            raise RefusedError(f"The {name} header would hold a line break or control character. Check the API key.")
    return headers


def _proxy_for(url: str) -> str | None:
    """Returns the proxy that the environment names, never for loopback. aiohttp's `trust_env` would read .netrc too."""
    address = urlsplit(url)
    if is_loopback(url) or proxy_bypass(address.hostname or ""):
        return None
    return getproxies().get(address.scheme)


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > _MAX_RESPONSE_BYTES:
            raise RequestError("wrong_shape", f"the reply is longer than {_MAX_RESPONSE_BYTES // 2**20} MiB")
    return bytes(body)


def _connection_error(error: Exception) -> RequestError:
    if isinstance(error, aiohttp.ClientPayloadError):
        return RequestError("connection", "the reply broke off", dropped=True)
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return RequestError("connection", "the server closed the connection without a reply", dropped=True)
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, ConnectionError):
        reason = os.strerror(error.errno or 0).lower()
        return RequestError("connection", f"cannot connect to {error.host}:{error.port} ({reason})")
    return RequestError("connection", one_line(str(error)) or type(error).__name__)


def _error_text(body: bytes) -> str:
    text = body[:4096].decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        text = str(json.loads(text)["error"])
    return one_line(text) or "no reason given"


def _parse(schema: type[_Body], body: bytes) -> _Body:
    try:
        return schema.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
    if problem["type"] == "json_invalid":
        excerpt = one_line(body[:400].decode(errors="replace"), 60)
        raise RequestError("wrong_shape", f"the reply is not JSON: {excerpt or 'it has no body'}")
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
    excerpt = one_line(json.dumps(problem["input"], ensure_ascii=False), 80)
    if problem["type"] == "missing":
        raise RequestError("wrong_shape", f"{path} is missing from {excerpt}")
    rule = "should hold one prediction" if problem["type"] in ("too_short", "too_long") else problem["msg"]
    raise RequestError("wrong_shape", f"{path or 'the reply'} is {excerpt}, but {rule.removeprefix('Input ')}")
