"""Checks a client's API key by asking a member. The router so holds no key, and follows a change of it."""

import hashlib
import time
from collections.abc import Callable

from aiohttp import web

from http_support.request_limits import RequestAbortedError
from router import member_calls
from router.connections import Connections
from router.roster import Roster

# A predictor checks the key of any POST first, and then finds that it has no such route.
_PROBE_PATH = "/v1/key-check"
# A key that was accepted is asked about again after the first time. While no member answers, it holds for the second.
_FRESH_SECONDS, _STALE_SECONDS = 10, 3600
# A member that has scaled to zero needs the longer time, which only an unknown key waits for.
_RECHECK_TIMEOUT_SECONDS, _TIMEOUT_SECONDS = 1, 30
_MAX_MEMBERS_ASKED, _MAX_REMEMBERED = 2, 256


def authorization(request: web.BaseRequest) -> dict[str, str]:
    return {"Authorization": value} if (value := request.headers.get("Authorization")) else {}


def unauthorized() -> RequestAbortedError:
    return RequestAbortedError(401, "This channel needs its API key, as the header `Authorization: Bearer KEY`.")


class KeyChecker:
    def __init__(self, roster: Callable[[], Roster], connections: Connections) -> None:
        self._roster, self._connections = roster, connections
        # By the digest of a header: when a member last accepted it, and when one was last asked.
        self._accepted: dict[bytes, tuple[float, float]] = {}

    async def require_key(self, request: web.BaseRequest) -> None:
        digest = hashlib.sha256(request.headers.get("Authorization", "").encode(errors="surrogateescape")).digest()
        now = time.monotonic()
        accepted, asked = self._accepted.get(digest, (now - _STALE_SECONDS, now - _STALE_SECONDS))
        if now - asked < _FRESH_SECONDS:
            return
        is_known = now - accepted < _STALE_SECONDS - 1
        verdict = await self._ask(request, _RECHECK_TIMEOUT_SECONDS if is_known else _TIMEOUT_SECONDS)
        self._accepted.pop(digest, None)
        if verdict is False:
            raise unauthorized()
        if not (verdict or is_known):
            raise RequestAbortedError(503, "No member of the channel answers, so the API key cannot be checked.")
        if len(self._accepted) >= _MAX_REMEMBERED:
            del self._accepted[next(iter(self._accepted))]
        self._accepted[digest] = now if verdict else accepted, now

    async def _ask(self, request: web.BaseRequest, seconds: float) -> bool | None:
        """Returns None if no member says."""
        members = (each for each in self._roster().members.values() if not each.is_entrant)
        for member in sorted(members, key=lambda each: (bool(each.problem), -each.share))[:_MAX_MEMBERS_ASKED]:
            answer = await member_calls.post(
                self._connections, member, _PROBE_PATH, authorization(request), b"", seconds
            )
            if answer.revision and answer.status in (401, 404):
                return answer.status == 404
        return None
