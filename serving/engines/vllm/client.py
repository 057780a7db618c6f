"""An HTTP client for an OpenAI-compatible server, with a background health check."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import aiohttp

from serving.engines.vllm.process import VllmProcess
from serving.errors import EngineDownError
from submission.errors import RefusedError, SlipwayError
from submission.settings.serving import ENGINE_KEY_VARIABLE

log = logging.getLogger(__name__)

_PROBE_INTERVAL_SECONDS = 1.0
_STARTUP_POLL_SECONDS = 0.25
# A busy server may answer slowly without being dead.
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=30)
# The read timeout is the longest silence within a response. A client usually gives up long before.
_RESPONSE_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=600)
_MAX_LINE_BYTES = 2**22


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
        self._monitor_task: asyncio.Task[None] | None = None

    async def connect(self, model: str | None, timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        while (listed := await self._list_models()) is None:
            if self._process and (exit_reason := self._process.exit_reason()):
                cause = await asyncio.to_thread(self._process.root_error)
                remedy = " Install it there, or set serving.engine to embedded." if "No module named" in cause else ""
                raise SlipwayError(f"{exit_reason} before it was ready: {cause.rstrip('.')}.{remedy}")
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
        try:
            async with self._session.post(self.url + path, json=body, timeout=_RESPONSE_TIMEOUT) as response:
                if response.status != 200:
                    raise error_from_response(await response.text(errors="replace"), response.status)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = self.failure_reason() or f"The engine stopped answering ({type(error).__name__})."
            raise EngineDownError(reason) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise SlipwayError(f"The reply of the server at {self.url} is not an OpenAI completion.") from None

    async def close(self) -> None:
        if self._monitor_task:
            self._monitor_task.cancel()
        await self._session.close()
        if self._process:
            await asyncio.to_thread(self._process.stop)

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
            if bool(problem) != bool(self._health_problem):
                log.warning("The engine is %s.", f"down: {problem}" if problem else "back")
            self._health_problem = problem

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
