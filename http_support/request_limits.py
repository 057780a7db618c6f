"""Time and memory limits on requests that are still being received, so that slow clients cannot exhaust a server."""

import asyncio
import resource
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import cast

# Applies once to a request's headers and once to its body.
TIMEOUT_SECONDS = 15.0
MAX_BUFFERED_BYTES = 32 * 2**20

# Header bytes are counted after this delay. The server has parsed them by then, so a body is not counted as headers.
_COUNT_DELAY_SECONDS = 0.05
# The size of one read. Every connection is read before any is counted, so asyncio's 256 KiB would overrun the budget.
_READ_BYTES = 2**14


def raise_open_file_limit() -> None:
    """Raises the soft limit on open files: at the usual 1,024, a few hundred stalled clients lock out all others."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


class RequestAbortedError(Exception):
    """A request is refused, as for exceeding a limit. It carries the status and headers of the response."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status
        self.headers = {"Connection": "close", **({"Retry-After": "1"} if status == 429 else {})}


class IncomingRequest:
    """Headers or a body being received. It is aborted on timeout, or if it is the largest once memory runs out."""

    def __init__(self, limiter: "RequestLimiter", abort: Callable[[], object]) -> None:
        self._limiter, self._abort, self.size = limiter, abort, 0
        self.error: RequestAbortedError | None = None
        timed_out = RequestAbortedError(408, f"The request did not arrive within {limiter.timeout_seconds:g} s.")
        self._timer = asyncio.get_running_loop().call_later(limiter.timeout_seconds, self._fail, timed_out)
        limiter.requests[self] = None

    def add(self, size: int) -> None:
        limiter = self._limiter
        if self in limiter.requests:
            self.size += size
            limiter.size += size
        while limiter.size > limiter.max_bytes:
            largest = max(limiter.requests, key=lambda request: request.size)
            largest._fail(RequestAbortedError(429, "Too many large requests are arriving at once. Try again in 1 s."))

    def close(self) -> None:
        if self in self._limiter.requests:
            del self._limiter.requests[self]
            self._limiter.size -= self.size
            self._timer.cancel()

    def _fail(self, error: RequestAbortedError) -> None:
        self.close()
        self.error = error
        self._abort()


class RequestLimiter:
    """One server's timeout and shared memory budget for incoming requests."""

    def __init__(self, max_bytes: int = MAX_BUFFERED_BYTES) -> None:
        self.timeout_seconds, self.max_bytes, self.size = TIMEOUT_SECONDS, max_bytes, 0
        self.read_buffer = bytearray(_READ_BYTES)  # shared by all connections
        self.requests: dict[IncomingRequest, None] = {}  # an ordered set, oldest first

    @asynccontextmanager
    async def track_body(self) -> AsyncIterator[IncomingRequest]:
        """Tracks a request's body. A `RequestAbortedError` can interrupt the block until the request is closed."""
        request = IncomingRequest(self, lambda: timeout.reschedule(0))
        try:
            async with asyncio.timeout(None) as timeout:
                yield request
        except TimeoutError as error:
            raise (request.error or error) from None
        finally:
            request.close()


class HeaderTimeoutProtocol(asyncio.BufferedProtocol):
    """Wraps an HTTP server's protocol, and closes a connection whose headers do not arrive in time.

    The application reports when each request starts and finishes. Between requests the connection may idle.
    """

    def __init__(
        self, limiter: RequestLimiter, make_inner: Callable[["HeaderTimeoutProtocol"], asyncio.Protocol]
    ) -> None:
        self._limiter, self._inner = limiter, make_inner(self)
        self._pending_headers: IncomingRequest | None = None
        self._active_requests = 0

    def request_started(self) -> None:
        self._active_requests += 1
        self._untrack_headers()

    def request_finished(self) -> None:
        self._active_requests -= 1

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._track_headers()
        self._inner.connection_made(transport)

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._limiter.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(self._limiter.read_buffer[:nbytes])
        if not self._active_requests:
            asyncio.get_running_loop().call_later(_COUNT_DELAY_SECONDS, self._track_headers().add, len(data))
        self._inner.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._untrack_headers()
        self._inner.connection_lost(exc)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def _track_headers(self) -> IncomingRequest:
        self._pending_headers = self._pending_headers or IncomingRequest(self._limiter, self._transport.abort)
        return self._pending_headers

    def _untrack_headers(self) -> None:
        if self._pending_headers:
            self._pending_headers.close()
            self._pending_headers = None
