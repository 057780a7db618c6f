"""Bounds on requests that are still arriving, for the predictor and the local route alike."""

import asyncio
import resource
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import cast

# For a request's headers, and again for its body.
SECONDS = 15.0
MOST_BYTES = 32 * 2**20

# By then the server has parsed what it was given, so bytes that belong to a body are not taken for headers.
_PARSED_SECONDS = 0.05
# All connections are read before any is counted, and asyncio would take 256 KiB from each.
_READ_BYTES = 2**14


def allow_many_connections() -> None:
    """The usual limit of 1,024 open files would let a few hundred stalled clients shut out all others."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class GivenUpError(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status
        self.headers = {"Connection": "close", **({"Retry-After": "1"} if status == 429 else {})}


class Arrival:
    """It is given up once it is overdue, or if it is the largest when all together hold too much."""

    def __init__(self, intake: "Intake", give_up: Callable[[GivenUpError], object]) -> None:
        self._intake, self._give_up, self.size = intake, give_up, 0
        overdue = GivenUpError(408, f"The request did not arrive within {intake.seconds:g} s.")
        self._timer = asyncio.get_running_loop().call_later(intake.seconds, self._fail, overdue)
        intake.arrivals[self] = None

    def add(self, size: int) -> None:
        intake = self._intake
        if self in intake.arrivals:
            self.size += size
            intake.size += size
        while intake.size > intake.most_bytes:
            largest = max(intake.arrivals, key=lambda arrival: arrival.size)
            largest._fail(GivenUpError(429, "Too many large requests are arriving at once. Try again in 1 s."))

    def close(self) -> None:
        if self in self._intake.arrivals:
            del self._intake.arrivals[self]
            self._intake.size -= self.size
            self._timer.cancel()

    def _fail(self, error: GivenUpError) -> None:
        self.close()
        self._give_up(error)


class Intake:
    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self.seconds, self.most_bytes, self.size = SECONDS, most_bytes, 0
        # Every connection is read into it, one at a time.
        self.buffer = bytearray(_READ_BYTES)
        # The oldest first.
        self.arrivals: dict[Arrival, None] = {}

    @asynccontextmanager
    async def body(self) -> AsyncIterator[Arrival]:
        """Until the arrival is closed, the block may be ended with a `GivenUpError`."""
        causes: list[GivenUpError] = []

        def give_up(cause: GivenUpError) -> None:
            causes.append(cause)
            limit.reschedule(0)

        try:
            async with asyncio.timeout(None) as limit:
                arrival = Arrival(self, give_up)
                try:
                    yield arrival
                finally:
                    arrival.close()
        except TimeoutError as error:
            raise (causes[0] if causes else error) from None


class Connection(asyncio.BufferedProtocol):
    """Stands before an HTTP server's protocol, and closes a connection whose headers do not come.

    The application says when a request has `begun`, and when it has `ended`, after which the connection may idle.
    """

    def __init__(self, intake: Intake, make_inner: Callable[["Connection"], asyncio.Protocol]) -> None:
        self._intake, self._inner = intake, make_inner(self)
        self._headers: Arrival | None = None
        self._requests = 0

    def begun(self) -> None:
        self._requests += 1
        self._stop_waiting()

    def ended(self) -> None:
        self._requests -= 1

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._waiting()
        self._inner.connection_made(transport)

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._intake.buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(self._intake.buffer[:nbytes])
        if not self._requests:
            asyncio.get_running_loop().call_later(_PARSED_SECONDS, self._waiting().add, len(data))
        self._inner.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        self._inner.connection_lost(exc)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def _waiting(self) -> Arrival:
        self._headers = self._headers or Arrival(self._intake, lambda _: self._transport.abort())
        return self._headers

    def _stop_waiting(self) -> None:
        if self._headers:
            self._headers.close()
            self._headers = None
