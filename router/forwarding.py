"""Passes a request to a member and its reply to the client, and tries one other member if the first gives none."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from yarl import URL

from http_support.headers import CHANNEL_HEADER, SUBMISSION_HEADER, SYNTHETIC_HEADER, TABLE_HEADER
from http_support.request_limits import RequestAbortedError, RequestLimiter
from http_support.responses import CLIENT_CLOSED_REQUEST
from http_support.reverse_proxy import error_response, forwarded_headers
from router.connections import Connections
from router.member import HUNG, UNREACHABLE, Member
from router.reply_ids import ReplyLabeler, labeler_for
from router.roster import Roster
from submission.routing import REAL, SYNTHETIC

# A reply up to this size is read whole before any of it is sent, so one that breaks off can still be retried.
_WHOLE_REPLY_BYTES = 2**18
# A write does not wait for the client while less than this is unsent.
_UNSENT_BYTES = 2**15
# A client that is not reading holds about this much, in the buffers of both connections.
_SLOW_CLIENT_BYTES = 2**19
_MAX_SLOW_CLIENTS = 128
# Each request earns this much of a retry, and this many can be saved up.
_RETRY_RATIO, _MAX_SAVED_RETRIES = 0.1, 20.0
# A stream that fails after its 200 has been sent ends with this event.
_ERROR_EVENT = b'data: {"error"'
_BAD_GATEWAY, _GATEWAY_TIMEOUT = 502, 504


@dataclass
class Call:
    """One client's request."""

    request: web.BaseRequest
    body: bytes
    # The name by which it called the model.
    model: str
    # The number that decides its member, or None if it has named one.
    draw: int | None
    # The status to count for the member that is being tried.
    status: int = 0
    # In an arena, this makes the id of a reply from the id's prefix and the model that wrote it.
    issue_id: Callable[[str, str], str] | None = None


class Forwarder:
    def __init__(self, roster: Callable[[], Roster]) -> None:
        self.connections, self.retries = Connections(), 0
        self._roster, self._saved_retries = roster, _MAX_SAVED_RETRIES
        self._slow_clients = RequestLimiter(_MAX_SLOW_CLIENTS * _SLOW_CLIENT_BYTES)

    async def forward(self, call: Call, member: Member) -> web.StreamResponse:
        self._saved_retries = min(self._saved_retries + _RETRY_RATIO, _MAX_SAVED_RETRIES)
        while isinstance(outcome := await self._try(call, member), Member):
            member, call.draw = outcome, None
            self.retries += 1
        return outcome

    async def _try(self, call: Call, member: Member) -> web.StreamResponse | Member:
        """Returns the response, or the member to try next."""
        started, call.status = time.perf_counter(), CLIENT_CLOSED_REQUEST
        identity = {SUBMISSION_HEADER: member.name, TABLE_HEADER: self._roster().table.routing_hash}
        try:
            with self.connections.session() as session:
                reply, first = await _first_bytes(session, call, member)
                async with reply:
                    return await self._pass_on(call, member, reply, first, identity)
        except TimeoutError:
            call.status, problem = _GATEWAY_TIMEOUT, member.problem or HUNG
        except (aiohttp.ClientError, OSError):
            call.status, problem = _BAD_GATEWAY, UNREACHABLE
        finally:
            if call.request.method == "POST":
                source = SYNTHETIC if SYNTHETIC_HEADER in call.request.headers else REAL
                member.counts[source].add(call.status, time.perf_counter() - started)
        member.take_out(problem)
        text = f"{member.name} {problem}. `slipway logs {member.name}` may say why."
        return self._next_member(call, member) or error_response(call.request, call.status, text, identity)

    async def _pass_on(
        self, call: Call, member: Member, reply: aiohttp.ClientResponse, first: bytes, identity: dict[str, str]
    ) -> web.StreamResponse | Member:
        if reply.status >= 500:
            member.record_error()
        elif reply.status == 200 and call.request.method == "POST":
            member.record_success()
        elif reply.status == 401 and member.is_entrant:
            member.record_rejected_key()
        # An entrant's full queue says nothing of the channel's load, and its other key is not the client's fault.
        if reply.status >= 500 or (member.is_entrant and reply.status in (401, 429)):
            call.status = reply.status
            if other := self._next_member(call, member):
                return other
        labeler = labeler_for(call.request.path, reply, member, call.issue_id) if call.issue_id else None
        headers = labeler.headers(identity) if labeler else forwarded_headers(reply.headers, identity)
        if reply.content_length == len(first) <= _UNSENT_BYTES:
            call.status = reply.status
            return web.Response(status=reply.status, body=labeler.feed(first) if labeler else first, headers=headers)
        response = web.StreamResponse(status=reply.status, headers=headers)
        call.status = await self._stream(call.request, reply, first, response, labeler)
        return response

    def _next_member(self, call: Call, failed: Member) -> Member | None:
        """Returns the member for a retry.

        The requests of a member that is out would go to the others anyway. Any other retry adds load, so has a budget.
        """
        if failed.is_entrant and call.draw is not None:  # the user's own member takes it, so it needs no budget
            return self._roster().choose(call.draw)
        if call.draw is None or not (failed.problem or self._saved_retries >= 1):
            return None
        other = self._roster().substitute(failed, call.draw)
        if other and not failed.problem:
            self._saved_retries -= 1
        return other

    async def _stream(
        self,
        request: web.BaseRequest,
        reply: aiohttp.ClientResponse,
        chunk: bytes,
        response: web.StreamResponse,
        labeler: ReplyLabeler | None,
    ) -> int:
        """Passes each piece on as it comes, and returns the status to count."""
        status, transport = reply.status, request.transport
        try:
            await response.prepare(request)
            while chunk and transport:
                chunk = labeler.feed(chunk) if labeler else chunk
                if reply.content_type == "text/event-stream" and _ERROR_EVENT in chunk:
                    status = _BAD_GATEWAY
                if transport.get_write_buffer_size() + len(chunk) <= _UNSENT_BYTES:
                    await response.write(chunk)
                else:
                    async with self._slow_clients.track_body() as tracked:
                        tracked.add(_SLOW_CLIENT_BYTES)
                        await response.write(chunk)
                        await request.writer.drain()
                chunk = await reply.content.readany()
            return status
        except (RequestAbortedError, ConnectionError):
            status = CLIENT_CLOSED_REQUEST
        except (aiohttp.ClientError, OSError):
            status = _BAD_GATEWAY
        if transport:  # an orderly end would make the reply look complete
            transport.abort()
        return status


async def _first_bytes(
    session: aiohttp.ClientSession, call: Call, member: Member
) -> tuple[aiohttp.ClientResponse, bytes]:
    """Returns the reply and the start of its body. Raises TimeoutError if the member is found to hang meanwhile."""
    request, reply = call.request, None
    url = URL(member.origin() + request.rel_url.raw_path_qs, encoded=True)
    headers = forwarded_headers(request.headers, {CHANNEL_HEADER: call.model})
    async with asyncio.timeout(None) as timeout:
        member.waiting[timeout] = call.draw is not None
        try:
            reply = await session.request(
                request.method, url, headers=headers, data=call.body or None, allow_redirects=False
            )
            is_small = reply.content_length is not None and reply.content_length <= _WHOLE_REPLY_BYTES
            return reply, await (reply.content.read() if is_small else reply.content.readany())
        except BaseException:
            if reply:
                reply.close()
            raise
        finally:
            del member.waiting[timeout]
