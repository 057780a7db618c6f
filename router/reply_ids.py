"""Gives an ordinary reply the id by which its user can rate it, in place of the id that its predictor chose."""

import re
from collections.abc import Callable, Mapping

import aiohttp

from arena.events import model_key
from http_support.headers import REPLY_ID_HEADER
from http_support.reverse_proxy import forwarded_headers
from router.member import Member
from submission.settings.serving import REVISION_HEADER

_PREFIXES = {"/v1/chat/completions": "chatcmpl", "/v1/completions": "cmpl"}
_PREDICTION_PREFIX = "pred"
# A predictor writes the id first. A model's own text cannot match, since JSON escapes its quotes and newlines.
_BODY_START = re.compile(rb'\A\{(?:"id": ?"[\w-]+", ?)?')
_EVENT_START = re.compile(rb'^data: \{"id": ?"[\w-]+", ?', re.MULTILINE)
_MAX_START_BYTES = 64


class ReplyLabeler:
    def __init__(self, reply: aiohttp.ClientResponse, reply_id: str) -> None:
        self._reply, self._id, self._start = reply, reply_id, f'{{"id":"{reply_id}",'.encode()
        self._held, self._is_done = b"", False

    def headers(self, overrides: Mapping[str, str]) -> list[tuple[str, str]]:
        headers = forwarded_headers(self._reply.headers, {**overrides, REPLY_ID_HEADER: self._id})
        return [(name, value) for name, value in headers if name.lower() != "content-length"]

    def feed(self, chunk: bytes) -> bytes:
        """Returns the bytes to send. Those that may end in the middle of an id are held for the next call."""
        data, is_last = self._held + chunk, self._reply.content.at_eof()
        if self._reply.content_type == "text/event-stream":
            end = len(data) if is_last else data.rfind(b"\n") + 1
            self._held = data[end:]
            return _EVENT_START.sub(b"data: " + self._start, data[:end])
        if self._is_done:
            return chunk
        self._held, self._is_done = data, is_last or len(data) >= _MAX_START_BYTES
        return _BODY_START.sub(self._start, data) if self._is_done else b""


def id_prefix(path: str) -> str | None:
    """Returns the prefix of the ids of a route's replies, or None if the route generates nothing."""
    return _PREDICTION_PREFIX if path.endswith(":predict") else _PREFIXES.get(path)


def labeler_for(
    path: str, reply: aiohttp.ClientResponse, member: Member, issue_id: Callable[[str, str], str]
) -> ReplyLabeler | None:
    if reply.status != 200 or not (prefix := id_prefix(path)) or "Content-Encoding" in reply.headers:
        return None
    return ReplyLabeler(reply, issue_id(prefix, model_key(member.name, reply.headers.get(REVISION_HEADER, ""))))
