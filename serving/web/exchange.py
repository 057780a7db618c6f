"""One request and its response, as they pass between the server and the application."""

import asyncio
from contextlib import suppress
from typing import Self

from starlette.types import Message, Receive, Scope, Send

from http_support.request_limits import Connection

# The key, in a scope's state, of the request's `Connection`.
CONNECTION = "slipway.connection"


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, stamps: dict[str, str], seconds: float) -> None:
        """`stamps` are added to the response's headers. The body may take `seconds` to arrive."""
        self._receive, self._send = receive, send
        self._stamps = [(name.lower().encode(), value.encode()) for name, value in stamps.items()]
        self._connection: Connection | None = scope.get("state", {}).get(CONNECTION)
        self._deadline = asyncio.get_running_loop().time() + seconds
        self._has_arrived = False
        self.status = 0

    def __enter__(self) -> Self:
        if self._connection:
            self._connection.begun()
        return self

    def __exit__(self, *_: object) -> None:
        if self._connection:
            self._connection.ended()

    async def receive(self) -> Message:
        message = await self._receive()
        self._has_arrived |= not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], *self._stamps]
        elif not message.get("more_body") and not self._has_arrived:
            # A connection that is closed on a client who still sends is reset, and the answer is lost with it.
            await self._send({**message, "more_body": True})
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._deadline):
                    while not self._has_arrived:
                        await self.receive()
            message = {"type": "http.response.body"}
        await self._send(message)
