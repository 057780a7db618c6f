"""Predictions in the shapes of OpenAI's protocol: whole, or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from fastapi import Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from serving.asking import Details, Place
from serving.web.errors import CLIENT_GONE, LATE_STATUS, explained
from serving.web.logprobs import written
from serving.web.service import server_timing
from serving.web.streaming import Live

if TYPE_CHECKING:
    from serving.predictor import Prediction, Scored
    from serving.replies import Reply

Json = dict[str, Any]

_EVENTS = "text/event-stream"
# Or nginx holds the events back.
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@dataclass(frozen=True)
class Form:
    prefix: str
    whole: str
    chunk: str
    shown: Callable[[str], str]


# The space after a template's "Name:" is no part of what was said.
CHAT = Form("chatcmpl", "chat.completion", "chat.completion.chunk", str.strip)
# The client appends this to its own text, so a space in front belongs to it.
CONTINUED_CHAT = replace(CHAT, shown=str.rstrip)
TEXT = Form("cmpl", "text_completion", "text_completion", str)


class Answer:
    """With the `count` best candidates of each prediction."""

    def __init__(self, form: Form, model: str, count: int, streams_usage: bool) -> None:
        self.form, self.count, self._streams_usage = form, count, streams_usage
        self._envelope = {"id": f"{form.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._opened: set[int] = set()

    def whole(self, predictions: "list[Prediction]") -> Response:
        choices = [
            self._choice(index, "message", self.form.shown(reply.text), reply, logprobs)
            for index, (reply, logprobs) in enumerate(self._replies(predictions))
        ]
        body = {**self._envelope, "object": self.form.whole, "choices": choices, "usage": _usage(predictions)}
        return JSONResponse(body, headers=server_timing(predictions))

    def at_once(self, predictions: "list[Prediction]") -> Response:
        """A stream that carries each reply whole, since none of several is known to win earlier."""
        events = "".join(self._ending(predictions, self.form.shown))
        return Response(events, headers=server_timing(predictions), media_type=_EVENTS)

    def streamed(self, request: Request, live: "Live[list[Prediction]]") -> Response:
        async def events() -> AsyncIterator[str]:
            request.scope[LATE_STATUS] = CLIENT_GONE
            try:
                async for piece in live.pieces():
                    yield self._event([self._choice(0, "delta", piece, None)])
                ending, status = "".join(self._ending(live.task.result(), live.rest_of)), 200
            except Exception as cause:
                error = explained(cause)
                ending, status = f"data: {bytes(error.response(request.url.path).body).decode()}\n\n", error.status
            finally:
                live.task.cancel()
            request.scope[LATE_STATUS] = status
            yield ending

        return StreamingResponse(events(), headers=_UNBUFFERED, media_type=_EVENTS)

    def _ending(self, predictions: "list[Prediction]", unsent: Callable[[str], str]) -> Iterator[str]:
        for index, (reply, logprobs) in enumerate(self._replies(predictions)):
            yield self._event([self._choice(index, "delta", unsent(reply.text), None, logprobs)])
            yield self._event([self._choice(index, "delta", None, reply)])
        if self._streams_usage:
            yield self._event([], usage=_usage(predictions))
        yield "data: [DONE]\n\n"

    def _replies(self, predictions: "list[Prediction]") -> "list[tuple[Reply, Json | None]]":
        """At temperature 0 there is one candidate, which stands for all."""
        ranks = range(self.count)
        return [self._reply(one, one.candidates[rank % len(one.candidates)]) for one in predictions for rank in ranks]

    def _reply(self, prediction: "Prediction", candidate: "Scored") -> "tuple[Reply, Json | None]":
        """And its `logprobs`."""
        return candidate.reply, None

    def _event(self, choices: list[Json], **more: Json) -> str:
        return f"data: {json.dumps({**self._envelope, 'object': self.form.chunk, 'choices': choices, **more})}\n\n"

    def _choice(
        self, index: int, key: str, text: str | None, ended: "Reply | None", logprobs: Json | None = None
    ) -> Json:
        content: Json = {"text": text or ""}
        if self.form is not TEXT:
            content = {key: {} if text is None else {"content": text}}
            # Clients join what the chunks hold, the role included.
            if text is not None and index not in self._opened:
                self._opened.add(index)
                content[key] = {"role": "assistant", "content": text}
        reason = None if ended is None else "stop" if ended.stopped else "length"
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}


class Detailed(Answer):
    """A text completion with its prompt, its log-probabilities or both."""

    def __init__(
        self,
        model: str,
        count: int,
        streams_usage: bool,
        details: Details,
        replies: bool,
        text_of: Callable[[int], str],
    ) -> None:
        super().__init__(TEXT, model, count, streams_usage)
        self._details, self._has_replies, self._text_of = details, replies, cache(text_of)

    def _reply(self, prediction: "Prediction", candidate: "Scored") -> "tuple[Reply, Json | None]":
        reply, ids = candidate.reply, list(candidate.ids)
        places: list[Place | None] = list(candidate.places)
        if not self._has_replies:
            reply, ids, places = replace(reply, text="", stopped=False), [], []
        if self._details.echo:
            reply = replace(reply, text=prediction.prompt.text.string + reply.text)
            ids, places = [*prediction.prompt.ids, *ids], [None, *prediction.places, *places]
        return reply, None if self._details.likeliest is None else written(ids, places, self._text_of)


def _usage(predictions: "list[Prediction]") -> Json:
    usage = {key: sum(one.usage[key] for one in predictions) for key in ("prompt_tokens", "completion_tokens")}
    return usage | {"total_tokens": sum(usage.values())}
