"""Builders that turn predictions into OpenAI responses, either one JSON body or server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from fastapi import Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from http_support.responses import CLIENT_CLOSED_REQUEST
from serving.datatypes import RequestOptions, TokenLogprobs
from serving.web.errors import STREAM_STATUS_KEY, as_http_error
from serving.web.logprobs import format_logprobs
from serving.web.service import server_timing
from serving.web.streaming import TextStream

if TYPE_CHECKING:
    from serving.engines.base import Candidate
    from serving.engines.replies import Reply
    from serving.predictor.best_of_n import Prediction

Json = dict[str, Any]

_EVENT_STREAM = "text/event-stream"
# Without these headers nginx buffers the events.
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@dataclass(frozen=True)
class CompletionKind:
    id_prefix: str
    object_name: str
    chunk_object_name: str
    trim: Callable[[str], str]


# The space after a template's "Name:" is not part of the message.
CHAT = CompletionKind("chatcmpl", "chat.completion", "chat.completion.chunk", str.strip)
# The client appends a continuation to its own text, so a leading space must be kept.
CONTINUED_CHAT = replace(CHAT, trim=str.rstrip)
TEXT = CompletionKind("cmpl", "text_completion", "text_completion", str)


@dataclass
class ResponseBuilder:
    """Builds one response, with the `n` best candidates of each prediction as its choices."""

    kind: CompletionKind
    model: str
    n: int
    include_usage: bool

    def __post_init__(self) -> None:
        response_id = f"{self.kind.id_prefix}-{uuid.uuid4().hex}"
        self._envelope = {"id": response_id, "created": int(time.time()), "model": self.model}
        self._role_sent: set[int] = set()

    def json_response(self, predictions: "list[Prediction]") -> Response:
        choices = [
            self._choice(index, "message", self.kind.trim(reply.text), reply, logprobs)
            for index, (reply, logprobs) in enumerate(self._replies(predictions))
        ]
        body = {**self._envelope, "object": self.kind.object_name, "choices": choices, "usage": _usage(predictions)}
        return JSONResponse(body, headers=server_timing(predictions))

    def buffered_stream(self, predictions: "list[Prediction]") -> Response:
        """Returns a stream with each reply in one chunk, since the best of several is known only at the end."""
        events = "".join(self._final_events(predictions, self.kind.trim))
        return Response(events, headers=server_timing(predictions), media_type=_EVENT_STREAM)

    def live_stream(self, request: Request, stream: "TextStream[list[Prediction]]") -> Response:
        async def events() -> AsyncIterator[str]:
            request.scope[STREAM_STATUS_KEY] = CLIENT_CLOSED_REQUEST
            try:
                async for delta in stream.deltas():
                    yield self._event([self._choice(0, "delta", delta, None)])
                final_events, status = "".join(self._final_events(stream.task.result(), stream.take_unsent)), 200
            except Exception as cause:
                error = as_http_error(cause)
                body = bytes(error.response(request.url.path).body).decode()
                final_events, status = f"data: {body}\n\n", error.status
            finally:
                stream.task.cancel()
            request.scope[STREAM_STATUS_KEY] = status
            yield final_events

        return StreamingResponse(events(), headers=_UNBUFFERED, media_type=_EVENT_STREAM)

    def _final_events(self, predictions: "list[Prediction]", unsent: Callable[[str], str]) -> Iterator[str]:
        for index, (reply, logprobs) in enumerate(self._replies(predictions)):
            yield self._event([self._choice(index, "delta", unsent(reply.text), None, logprobs)])
            yield self._event([self._choice(index, "delta", None, reply)])
        if self.include_usage:
            yield self._event([], usage=_usage(predictions))
        yield "data: [DONE]\n\n"

    def _replies(self, predictions: "list[Prediction]") -> "list[tuple[Reply, Json | None]]":
        """Returns `n` replies for each prediction. At temperature 0 there is one candidate, which is repeated."""
        ranks = range(self.n)
        return [self._reply(one, one.candidates[rank % len(one.candidates)]) for one in predictions for rank in ranks]

    def _reply(self, prediction: "Prediction", candidate: "Candidate") -> "tuple[Reply, Json | None]":
        """Returns a choice's reply and its `logprobs` field."""
        return candidate.reply, None

    def _event(self, choices: list[Json], **extra: Json) -> str:
        chunk = {**self._envelope, "object": self.kind.chunk_object_name, "choices": choices, **extra}
        return f"data: {json.dumps(chunk)}\n\n"

    def _choice(
        self, index: int, key: str, text: str | None, final: "Reply | None", logprobs: Json | None = None
    ) -> Json:
        content: Json = {"text": text or ""}
        if self.kind is not TEXT:
            content = {key: {} if text is None else {"content": text}}
            # Clients concatenate every field of the chunks, so the role is sent only once.
            if text is not None and index not in self._role_sent:
                self._role_sent.add(index)
                content[key] = {"role": "assistant", "content": text}
        reason = None if final is None else "stop" if final.stopped else "length"
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}


@dataclass
class EchoLogprobsBuilder(ResponseBuilder):
    """Builds a text completion that has `echo`, `logprobs` or both."""

    options: RequestOptions
    include_reply: bool  # False for max_tokens=0
    token_text: Callable[[int], str]

    def _reply(self, prediction: "Prediction", candidate: "Candidate") -> "tuple[Reply, Json | None]":
        reply, ids = candidate.reply, list(candidate.ids)
        logprobs: list[TokenLogprobs | None] = list(candidate.logprobs)
        if not self.include_reply:
            reply, ids, logprobs = replace(reply, text="", stopped=False), [], []
        if self.options.echo:
            reply = replace(reply, text=prediction.prompt.text.string + reply.text)
            ids, logprobs = [*prediction.prompt.ids, *ids], [None, *prediction.prompt_logprobs, *logprobs]
        return reply, None if self.options.top_logprobs is None else format_logprobs(ids, logprobs, self.token_text)


def _usage(predictions: "list[Prediction]") -> Json:
    usage = {key: sum(one.usage[key] for one in predictions) for key in ("prompt_tokens", "completion_tokens")}
    return usage | {"total_tokens": sum(usage.values())}
