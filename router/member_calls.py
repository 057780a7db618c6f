"""The requests that the router itself sends to a member, whose answers it reads whole."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp

from router.connections import Connections
from router.member import UNREACHABLE, Member
from submission.settings.serving import REVISION_HEADER


@dataclass(frozen=True)
class Answer:
    # It is 502 or 504 if the member gave no answer.
    status: int
    body: bytes = b""
    # It is empty unless a predictor has answered.
    revision: str = ""


async def post(
    connections: Connections, member: Member, path: str, headers: Mapping[str, str], body: bytes, seconds: float
) -> Answer:
    """Gives up after `seconds`, or as soon as the member is found to hang."""
    try:
        async with asyncio.timeout(seconds) as timeout:
            member.fetching.add(timeout)
            try:
                with connections.session() as session:
                    url = member.origin() + path
                    async with session.post(url, headers=headers, data=body, allow_redirects=False) as reply:
                        return Answer(reply.status, await reply.read(), reply.headers.get(REVISION_HEADER, ""))
            finally:
                member.fetching.discard(timeout)
    except TimeoutError:
        return Answer(504)
    except (aiohttp.ClientError, OSError):
        member.take_out(UNREACHABLE)
        return Answer(502)
