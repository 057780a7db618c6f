"""An HTTP client for an OpenAI-compatible server, with a background health check."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import aiohttp

from serving.engines.vllm.process import VllmProcess
from serving.errors import EngineDownError
from submission.errors import RefusedError, SlipwayError
from submission.settings.serving import ENGINE_KEY_VARIABLE

log = logging.getLogger(__name__)

_PROBE_INTERVAL_SECONDS = 1.0
_STARTUP_POLL_SECONDS = 0.1
# A busy server may answer slowly without being dead.
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=30)
# The read timeout is the longest silence within a response. A client usually gives up long before.
_RESPONSE_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=600)
_MAX_LINE_BYTES = 2**22
# /health passes while vLLM's core hangs. So once no request has finished for a while, a one-token request is sent,
# and the core is hung if neither that finishes nor any of these metrics moves.
_QUIET_SECONDS, _HUNG_SECONDS = 10.0, 60.0
_PROGRESS_METRICS = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total", "vllm:kv_cache_usage_perc")
_CANARY = {"prompt": [0], "max_tokens": 1, "cache_salt": "health"}


class VllmExitedError(SlipwayError):
    """vLLM has exited before it was ready."""


class VllmClient:
    def __init__(self, url: str, key: str | None, process: VllmProcess | None = None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._process = process
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            # uvicorn drops an idle connection after 5 s, and a request sent just then would be lost.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            read_bufsize=_MAX_LINE_BYTES,
        )
        self._model = ""
        self._health_problem: str | None = None
        # When the first request after the last finished one began.
        self._unanswered_since: float | None = None
        self._monitor_task: asyncio.Task[None] | None = None

    async def connect(self, model: str | None, timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        while (listed := await self._list_models()) is None:
            if self._process and (exit_reason := self._process.exit_reason()):
                cause = await asyncio.to_thread(self._process.root_error)
                remedy = " Install it there, or set serving.engine to embedded." if "No module named" in cause else ""
                raise VllmExitedError(f"{exit_reason} before it was ready: {cause.rstrip('.')}.{remedy}")
            if time.monotonic() > deadline:
                limit = f"{timeout_seconds:g} s (serving.vllm.start_seconds)"
                raise SlipwayError(f"vLLM at {self.url} did not answer in {limit}.")
            await asyncio.sleep(_STARTUP_POLL_SECONDS)
        if model not in listed and (model or len(listed) != 1):
            served = ", ".join(listed) or "nothing"
            raise SlipwayError(f"The server at {self.url} serves {served}. Set serving.vllm.model to one of them.")
        self._model = model or listed[0]
        self._monitor_task = asyncio.create_task(self._monitor_health())

    def failure_reason(self) -> str | None:
        cause = (self._process and self._process.exit_reason()) or self._health_problem
        return f"The engine is down: {cause}." if cause else None

    def complete(self, request: dict[str, Any]) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Posts a completion request. Leaving the block early closes the connection, so the server drops the work."""
        return self._post("/v1/completions", {"model": self._model, **request})

    async def post(self, path: str, body: dict[str, Any]) -> None:
        async with self._post(path, body) as response:
            await response.read()

    @asynccontextmanager
    async def _post(self, path: str, body: dict[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
        # Other routes, such as a swap of weights, may be silent for long.
        self._unanswered_since = (self._unanswered_since or time.monotonic()) if "prompt" in body else None
        try:
            async with self._session.post(self.url + path, json=body, timeout=_RESPONSE_TIMEOUT) as response:
                if response.status != 200:
                    raise error_from_response(await response.text(errors="replace"), response.status)
                yield response
            self._unanswered_since = None
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = self.failure_reason() or f"The engine stopped answering ({type(error).__name__})."
            raise EngineDownError(reason) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise SlipwayError(f"The reply of the server at {self.url} is not an OpenAI completion.") from None

    async def close(self) -> None:
        if self._monitor_task:
            self._monitor_task.cancel()
        await self._session.close()

    async def _list_models(self) -> list[str] | None:
        """Returns the names of the served models, or None while the server is not up."""
        try:
            async with self._session.get(f"{self.url}/v1/models", timeout=_PROBE_TIMEOUT) as response:
                if response.status in (401, 403):
                    raise SlipwayError(f"The server at {self.url} wants another key. Set ${ENGINE_KEY_VARIABLE}.")
                if response.status >= 500:
                    return None
                return [str(entry["id"]) for entry in json.loads(await response.read())["data"]]
        except (aiohttp.ClientError, TimeoutError):
            return None
        except (ValueError, LookupError, TypeError):
            raise SlipwayError(f"{self.url}/v1/models is not an OpenAI model list. Check serving.vllm.url.") from None

    async def _monitor_health(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
            problem = await self._probe()
            is_quiet = self._unanswered_since and time.monotonic() - self._unanswered_since > _QUIET_SECONDS
            if self._process and is_quiet and not problem and await self._is_hung():
                problem = f"it has made no progress for {_HUNG_SECONDS:g} s"
            if bool(problem) != bool(self._health_problem):
                log.warning("The engine is %s.", f"down: {problem}" if problem else "back")
            self._health_problem = problem

    async def _is_hung(self) -> bool:
        async def ask() -> None:
            with suppress(SlipwayError):
                await self.post("/v1/completions", {"model": self._model, **_CANARY})

        canary, progress, moved = asyncio.create_task(ask()), list[str](), time.monotonic()
        try:
            while self._unanswered_since and not (await asyncio.wait([canary], timeout=_PROBE_INTERVAL_SECONDS))[0]:
                if (latest := await self._progress()) != progress or latest == []:  # metrics can be turned off
                    progress, moved = latest or [], time.monotonic()
                if latest is None or time.monotonic() - moved > _HUNG_SECONDS:
                    return latest is not None
            return False
        finally:
            canary.cancel()

    async def _progress(self) -> list[str] | None:
        """Returns the metrics that move with every step, or None if the server does not answer."""
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.get(f"{self.url}/metrics", timeout=_PROBE_TIMEOUT) as response:
                return [line for line in (await response.text()).splitlines() if line.startswith(_PROGRESS_METRICS)]
        return None

    async def _probe(self) -> str | None:
        """Returns why the server is unhealthy, or None. /health fails once vLLM's core has died; a 404 is healthy."""
        try:
            async with self._session.get(f"{self.url}/health", timeout=_PROBE_TIMEOUT) as response:
                return f"its health check answers {response.status}" if response.status >= 500 else None
        except (aiohttp.ClientError, TimeoutError):
            return f"{self.url} does not answer"


def error_from_response(body: str, status: int | None = None) -> SlipwayError:
    try:
        document = json.loads(body)
        body = document.get("error", document)["message"]
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    error_class = EngineDownError if status in (502, 503, 504) else RefusedError if status == 400 else SlipwayError
    return error_class(f"The engine answered {status or 'with an error'}: {str(body)[:300]}")
