"""A wrapper of one request's ASGI `receive` and `send`, which adds response headers and drains an unread body."""

import asyncio
from contextlib import suppress
from typing import Self

from starlette.types import Message, Receive, Scope, Send

from http_support.request_limits import HeaderTimeoutProtocol

# The key under which the ASGI scope's state holds the connection's `HeaderTimeoutProtocol`.
CONNECTION_KEY = "slipway.connection"


class AsgiExchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, headers: dict[str, str], timeout: float) -> None:
        """Wraps a request whose body may take `timeout` seconds to arrive. `headers` are added to the response."""
        self._receive, self._send = receive, send
        self._headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        self._connection: HeaderTimeoutProtocol | None = scope.get("state", {}).get(CONNECTION_KEY)
        self._deadline = asyncio.get_running_loop().time() + timeout
        self._body_received = False
        self.status = 0

    def __enter__(self) -> Self:
        if self._connection:
            self._connection.request_started()
        return self

    def __exit__(self, *_: object) -> None:
        if self._connection:
            self._connection.request_finished()

    async def receive(self) -> Message:
        message = await self._receive()
        self._body_received |= not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], *self._headers]
        elif not message.get("more_body") and not self._body_received:
            # Closing a connection while the client is still sending resets it, and the client loses the response.
            await self._send({**message, "more_body": True})
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._deadline):
                    while not self._body_received:
                        await self.receive()
            message = {"type": "http.response.body"}
        await self._send(message)
