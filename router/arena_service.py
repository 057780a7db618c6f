"""The router's part of an arena: the routes for battles and feedback, and the work of storing their events."""

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from aiohttp import web

from arena.event_log import EventLog
from arena.events import COLUMNS, delete_expired, segment_seconds
from arena.pairing import Matchmaker
from arena.shared_evidence import SharedEvidence
from arena.tickets import BATTLE_PREFIX, Ticket, Tickets
from http_support.headers import USER_HEADER
from http_support.request_limits import RequestAbortedError
from router.api_keys import KeyChecker
from router.battle_requests import BattleRequest
from router.battles import Battle
from router.connections import Connections
from router.feedback import Feedback, read_feedback
from router.roster import Roster
from storage.store import S3Access, Store, open_store
from submission.errors import SlipwayError
from submission.routing import ArenaSecret, ArenaTable

log = logging.getLogger(__name__)

_MAX_BATTLES = 512
# Feedback waits this long for S3 if the spool will keep it anyway, and otherwise for the longer time.
_SPOOLED_WAIT_SECONDS, _UPLOAD_WAIT_SECONDS = 1, 5
_EXCHANGE_INTERVAL_SECONDS = 10
_MAX_REMEMBERED_IDS = 100_000


class ArenaService:
    def __init__(self, table: ArenaTable, roster: Callable[[], Roster], connections: Connections) -> None:
        # This stays after the arena is turned off, since the spool may still hold events.
        self.table = table
        self.keys, self._roster, self._connections = KeyChecker(roster, connections), roster, connections
        self.logs = {stream: EventLog(stream, Path(table.spool), self._store) for stream in COLUMNS}
        self._matchmaker = Matchmaker(random.Random())
        self._evidence = SharedEvidence(self._matchmaker, self._store)
        self._battles, self._kept_ids = 0, set[int]()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for work in (*(each.run for each in self.logs.values()), self._keep_exchanging, self._keep_expiring):
                tasks.create_task(work())

    async def flush(self) -> None:
        await asyncio.gather(self._evidence.exchange(self._roster().members), *(e.upload() for e in self.logs.values()))

    def id_issuer(self, user: str | None) -> Callable[[str, str], str] | None:
        """Returns the function that makes the id of this user's ordinary reply."""
        try:
            tickets = self._tickets
        except RequestAbortedError:
            return None
        return lambda prefix, model: tickets.seal(prefix, Ticket(tickets.hash_user(user), model))

    async def battle(self, request: web.BaseRequest, body: bytes) -> web.Response:
        await self.keys.require_key(request)
        if self._battles >= _MAX_BATTLES:
            raise RequestAbortedError(429, f"{_MAX_BATTLES} battles are running. Try again in 1 s.")
        content, tickets = BattleRequest.parse(body), self._tickets
        self._battles += 1
        try:
            first, second = await Battle(request, content, self._roster, self._connections).fight(self._matchmaker)
        finally:
            self._battles -= 1
        user = tickets.hash_user(request.headers.get(USER_HEADER) or content.user)
        ticket = Ticket(user, (first.side, second.side))
        if self.table.stores_text:
            with suppress(SlipwayError, ValueError):  # the battle and its vote matter more than its text
                event = {"id": ticket.id, "prompt": content.messages(), "text_a": first.text, "text_b": second.text}
                self.logs["texts"].append(event, self.table.retention_seconds)
        replies = [{"text": first.text}, {"text": second.text}]
        return web.json_response({"id": tickets.seal(BATTLE_PREFIX, ticket), "replies": replies})

    async def feedback(self, request: web.BaseRequest, body: bytes) -> web.Response:
        await self.keys.require_key(request)
        given = read_feedback(body, request.headers.get(USER_HEADER), self._tickets, self.table.retention_seconds)
        event = given.event
        # Readers count each id once. Remembering some here only keeps repeats from filling the store.
        if event["id"] not in self._kept_ids:
            await self._keep(given)
            if given.stream == "votes" and event["id"] not in self._kept_ids:
                self._evidence.record(event["user"], event["model_a"], event["model_b"], event["winner"])
            if len(self._kept_ids) >= _MAX_REMEMBERED_IDS:
                self._kept_ids.clear()
            self._kept_ids.add(event["id"])
        return web.json_response({"status": "recorded"})

    async def _keep(self, given: Feedback) -> None:
        """Returns once the event would survive the router's end. A pod's spool does not, so there it must be in S3."""
        events, is_durable = self.logs[given.stream], self.table.is_spool_durable
        try:
            if events.is_failing and not is_durable:
                raise SlipwayError("S3 does not answer")
            segment = events.append(given.event, self.table.retention_seconds)
            if await events.wait_for_upload(_SPOOLED_WAIT_SECONDS if is_durable else _UPLOAD_WAIT_SECONDS):
                return
            if not is_durable:
                raise SlipwayError("S3 does not answer")
            await asyncio.to_thread(segment.sync)
        except (SlipwayError, OSError) as error:
            raise RequestAbortedError(503, f"The feedback cannot be kept now: {error}. Send it again later.") from None

    @cached_property
    def _tickets(self) -> Tickets:
        try:
            return Tickets(self._secret().key)
        except SlipwayError:
            raise RequestAbortedError(503, "This replica does not have the arena's key yet. Try again.") from None

    def _secret(self) -> ArenaSecret:
        try:
            return ArenaSecret.model_validate_json(Path(self.table.secret_file).read_bytes())
        except (OSError, ValueError):
            raise SlipwayError("The arena's secret cannot be read.") from None

    def _store(self) -> Store:
        return open_store(self.table.events_uri, S3Access(**self._secret().s3))

    async def _keep_exchanging(self) -> None:
        while True:
            await self._evidence.exchange(self._roster().members)
            await asyncio.sleep(_EXCHANGE_INTERVAL_SECONDS)

    async def _keep_expiring(self) -> None:
        while True:
            retention = self.table.retention_seconds
            try:
                await asyncio.to_thread(lambda seconds: delete_expired(self._store(), seconds), retention)
            except SlipwayError as error:
                log.warning("Old events stay for now. %s", error)
            await asyncio.sleep(segment_seconds(retention))
