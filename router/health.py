"""Checks the members' health.

A reply may take minutes, so a slow request proves nothing. A member is hung only if its readiness route is silent too.
"""

import asyncio
import time
from collections.abc import Callable

import aiohttp

from http_support.headers import CHANNEL_HEADER
from router.member import HUNG, UNREACHABLE, UNREADY, Member
from router.roster import Roster
from submission.settings.serving import REVISION_HEADER

_TICK_SECONDS = 0.1
_TIMEOUT = aiohttp.ClientTimeout(total=1.5)
# One of a member's replicas may fail a check as it stops, while the others serve.
_MAX_FAILED_CHECKS = 2
# A member is checked after this many seconds without contact: if it is out or has requests waiting, and otherwise.
_URGENT_SECONDS, _IDLE_SECONDS = 0.5, 2.0
# Among many members, those intervals grow to keep each kind of check below this rate.
_CHECKS_PER_SECOND = 50


class HealthChecker:
    def __init__(self, roster: Callable[[], Roster]) -> None:
        self._roster = roster
        self._checking: set[Member] = set()

    async def run(self) -> None:
        # A new connection for each check lets a Service choose a replica that is still ready.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with (
            aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT) as session,
            asyncio.TaskGroup() as tasks,
        ):
            while True:
                for member in self._due():
                    self._checking.add(member)
                    tasks.create_task(self._check(session, member))
                await asyncio.sleep(_TICK_SECONDS)

    def _due(self) -> list[Member]:
        roster, now, urgent, idle = self._roster(), time.monotonic(), [], []
        for member in roster.members.values():
            if member.problem or member.waiting or member.fetching or member.failed_checks:
                urgent.append(member)
            elif roster.table.checks_idle_members:
                idle.append(member)
        due = []
        for members, interval in ((urgent, _URGENT_SECONDS), (idle, _IDLE_SECONDS)):
            silent = [each for each in members if now - each.last_contact > interval and each not in self._checking]
            silent.sort(key=lambda each: each.last_contact)
            due += silent[: round(_CHECKS_PER_SECOND * _TICK_SECONDS)]
        return due

    async def _check(self, session: aiohttp.ClientSession, member: Member) -> None:
        member.last_contact, successes = time.monotonic(), member.successes
        problem = await self._ask(session, member)
        self._checking.discard(member)
        # A member that has answered a request meanwhile is only busy.
        if problem is None or member.successes != successes:
            member.failed_checks = 0
            member.put_back()
            return
        member.failed_checks += 1
        if member.failed_checks >= _MAX_FAILED_CHECKS:
            member.take_out(problem)
            member.abandon_waiting(has_substitute=bool(self._roster().substitute(member, 0)))

    async def _ask(self, session: aiohttp.ClientSession, member: Member) -> str | None:
        channel = self._roster().table.channel
        try:
            async with session.get(
                f"{member.origin()}/v1/models/{channel}", headers={CHANNEL_HEADER: channel}
            ) as reply:
                member.revision = reply.headers.get(REVISION_HEADER, member.revision)
                return None if reply.status == 200 else UNREADY
        except TimeoutError:
            return HUNG
        except (aiohttp.ClientError, OSError):
            return UNREACHABLE
