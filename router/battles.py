"""Gets a battle's two replies. A contestant that fails is replaced, and nothing that a client sees names either."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

from arena.events import model_key
from arena.pairing import Matchmaker
from arena.tickets import Side
from http_support.headers import CHANNEL_HEADER, SYNTHETIC_HEADER
from http_support.request_limits import RequestAbortedError
from http_support.responses import CLIENT_CLOSED_REQUEST
from router import member_calls
from router.api_keys import authorization, unauthorized
from router.battle_requests import BattleRequest, error_text
from router.connections import Connections
from router.member import Member
from router.roster import Roster
from submission.routing import REAL, SYNTHETIC

_REPLY_TIMEOUT_SECONDS = 120
_MAX_REPLACEMENTS = 2


@dataclass(frozen=True)
class Reply:
    text: str
    side: Side


class Battle:
    def __init__(
        self, request: web.BaseRequest, content: BattleRequest, roster: Callable[[], Roster], connections: Connections
    ) -> None:
        self._request, self._content, self._roster, self._connections = request, content, roster, connections
        self._body, self._tried = content.body, set[Member]()
        self._failures: list[member_calls.Answer] = []

    async def fight(self, matchmaker: Matchmaker) -> list[Reply]:
        """Returns two replies. Their order is the matchmaker's, which is random."""
        if len(ready := self._available()) < 2:
            raise RequestAbortedError(503, "A battle needs two entrants or members that answer, and there are fewer.")
        incumbent = self._roster().incumbent
        chosen = matchmaker.pair(_models(ready), ready.index(incumbent) if incumbent in ready else None)
        self._tried.update(pair := [ready[index] for index in chosen])
        sides = [asyncio.ensure_future(self._reply(member, matchmaker)) for member in pair]
        try:
            return await asyncio.gather(*sides)
        finally:
            for side in sides:
                side.cancel()

    def _available(self) -> list[Member]:
        return [each for each in self._roster().members.values() if not each.problem and each not in self._tried]

    async def _reply(self, member: Member, matchmaker: Matchmaker) -> Reply:
        while not (reply := await self._ask(member)):
            ready, refusals = self._available(), sum(map(_is_refusal, self._failures))
            if not ready or refusals > 1 or len(self._failures) > _MAX_REPLACEMENTS:
                raise self._error()
            self._tried.add(member := ready[matchmaker.pair(_models(ready))[0] if len(ready) > 1 else 0])
        return reply

    async def _ask(self, member: Member) -> Reply | None:
        channel, started, status = self._roster().table.channel, time.perf_counter(), CLIENT_CLOSED_REQUEST
        marks = {SYNTHETIC_HEADER: "1"} if SYNTHETIC_HEADER in self._request.headers else {}
        headers = {**authorization(self._request), **marks, CHANNEL_HEADER: channel, "Content-Type": "application/json"}
        try:
            answer = await member_calls.post(
                self._connections, member, self._content.path(channel), headers, self._body, _REPLY_TIMEOUT_SECONDS
            )
            status = answer.status
        finally:
            seconds = time.perf_counter() - started
            member.counts[SYNTHETIC if marks else REAL].add(status, seconds)
        if status == 200 and (text := self._content.reply_text(answer.body)) is not None:
            member.record_success()
            member.revision = answer.revision
            return Reply(text, Side(model_key(member.name, answer.revision), len(text), round(1000 * seconds)))
        if status == 401 and not member.is_entrant:  # the key has just been changed
            raise unauthorized()
        if status == 401:
            member.record_rejected_key()
        elif status == 200 or status >= 500:
            member.record_error()
        self._failures.append(answer)
        return None

    def _error(self) -> RequestAbortedError:
        if refusal := next(filter(_is_refusal, self._failures), None):
            return RequestAbortedError(refusal.status, error_text(refusal.body))
        if any(each.status == 429 for each in self._failures):
            return RequestAbortedError(429, "The contestants' queues are full. Try again in 1 s.")
        return RequestAbortedError(503, "Fewer than two of the contestants gave a reply. Try again.")


def _models(members: list[Member]) -> list[str]:
    return [model_key(each.name, each.revision) for each in members]


def _is_refusal(answer: member_calls.Answer) -> bool:
    return answer.status in (400, 413)
