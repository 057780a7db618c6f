"""The connection to an OpenAI-compatible server, and the watch on its health."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from serving.errors import EngineDownError
from serving.vllm.process import VllmProcess
from submission.errors import RefusedError, SlipwayError
from submission.settings.serving import ENGINE_KEY_VARIABLE

log = logging.getLogger(__name__)

_PROBE_PERIOD = 1.0
_START_PERIOD = 0.25
# A busy server may be slow to answer, which is not yet death.
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=30)
# The longest silence within a reply. A client usually gives up long before.
_REPLY_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=600)
_LONGEST_LINE = 2**22


class Server:
    def __init__(self, url: str, key: str | None, process: VllmProcess | None = None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._process = process
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            # uvicorn drops an idle connection after 5 s, and a request sent just then would be lost.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            read_bufsize=_LONGEST_LINE,
        )
        self._model = ""
        self._unwell: str | None = None
        self._watch: asyncio.Task[None] | None = None

    async def connect(self, model: str | None, patience: float) -> None:
        deadline = time.monotonic() + patience
        while (listed := await self._models()) is None:
            if self._process and (death := self._process.death()):
                cause = await asyncio.to_thread(self._process.last_words)
                remedy = " Install it there, or set serving.engine to embedded." if "No module named" in cause else ""
                raise SlipwayError(f"{death} before it was ready: {cause.rstrip('.')}.{remedy}")
            if time.monotonic() > deadline:
                raise SlipwayError(f"vLLM at {self.url} did not answer in {patience:g} s (serving.vllm.start_seconds).")
            await asyncio.sleep(_START_PERIOD)
        if model not in listed and (model or len(listed) != 1):
            served = ", ".join(listed) or "nothing"
            raise SlipwayError(f"The server at {self.url} serves {served}. Set serving.vllm.model to one of them.")
        self._model = model or listed[0]
        self._watch = asyncio.create_task(self._keep_watch())

    def fault(self) -> str | None:
        cause = (self._process and self._process.death()) or self._unwell
        return f"The engine is down: {cause}." if cause else None

    @asynccontextmanager
    async def complete(self, request: dict[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving early closes the connection, which makes the server drop the work."""
        try:
            async with self._session.post(
                f"{self.url}/v1/completions", json={"model": self._model, **request}, timeout=_REPLY_TIMEOUT
            ) as response:
                if response.status != 200:
                    raise refusal(await response.text(errors="replace"), response.status)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineDownError(self.fault() or f"The engine stopped answering ({type(error).__name__}).") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise SlipwayError(f"The reply of the server at {self.url} is not an OpenAI completion.") from None

    async def close(self) -> None:
        if self._watch:
            self._watch.cancel()
        await self._session.close()
        if self._process:
            await asyncio.to_thread(self._process.stop)

    async def _models(self) -> list[str] | None:
        """None while the server is not up."""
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

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_PERIOD)
            unwell = await self._probe()
            if bool(unwell) != bool(self._unwell):
                log.warning("The engine is %s.", f"down: {unwell}" if unwell else "back")
            self._unwell = unwell

    async def _probe(self) -> str | None:
        """vLLM's /health fails once its core has died. A server without that route shows that it is up by its 404."""
        try:
            async with self._session.get(f"{self.url}/health", timeout=_PROBE_TIMEOUT) as response:
                return f"its health check answers {response.status}" if response.status >= 500 else None
        except (aiohttp.ClientError, TimeoutError):
            return f"{self.url} does not answer"


def refusal(body: str, status: int | None = None) -> SlipwayError:
    try:
        document = json.loads(body)
        body = document.get("error", document)["message"]
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    kind = EngineDownError if status in (502, 503, 504) else RefusedError if status == 400 else SlipwayError
    return kind(f"The engine answered {status or 'with an error'}: {str(body)[:300]}")
