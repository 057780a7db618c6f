"""The router's connections to its members."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import aiohttp

from http_support.reverse_proxy import READ_BYTES

# A Service chooses a pod for each connection. So none gets new requests for longer than this, which is less than a
# stopping pod accepts them by default, and the router finds a member's new version and added replicas.
_MAX_AGE_SECONDS = 4


def _new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        read_bufsize=READ_BYTES,
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
    )


@dataclass
class _Generation:
    session: aiohttp.ClientSession = field(default_factory=_new_session)
    requests: int = 0


class Connections:
    def __init__(self) -> None:
        self._generations = [_Generation()]

    @contextmanager
    def session(self) -> Iterator[aiohttp.ClientSession]:
        generation = self._generations[-1]
        generation.requests += 1
        try:
            yield generation.session
        finally:
            generation.requests -= 1

    async def run(self) -> None:
        """Starts a new pool of connections now and then, and closes the old ones that no request uses."""
        try:
            while True:
                await asyncio.sleep(_MAX_AGE_SECONDS)
                unused = [each for each in self._generations if not each.requests]
                self._generations = [*(each for each in self._generations if each.requests), _Generation()]
                for each in unused:
                    await each.session.close()
        finally:
            for each in self._generations:
                await each.session.close()
