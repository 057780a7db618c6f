"""What every route shares: the predictor's state, the queue in front of it, and a request's limits."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from http_support.headers import CHANNEL_HEADER
from http_support.request_limits import MOST_BYTES, Intake
from serving.asking import Details, Instance
from serving.pace import Work
from serving.web.errors import CLIENT_GONE, HttpError, describe
from serving.web.metrics import Metrics
from submission.settings.serving import PredictorConfig
from submission.spec import GenerationParams

if TYPE_CHECKING:
    from serving.predictor import Prediction, Predictor

T = TypeVar("T")
Body = TypeVar("Body", bound=BaseModel)

_LONGEST_RETRY_SECONDS = 60
_ONE_PROMPT = Work(1)
_LOADING = "The model is still loading."


class Service:
    def __init__(self, config: PredictorConfig) -> None:
        self.config = config
        self.names = list(dict.fromkeys([config.name, *config.serving.aliases]))
        self.predictor: Predictor | None = None
        self.draining = False
        self.intake = Intake(max(MOST_BYTES, 2 * config.serving.max_body_bytes))
        self._admitted: list[Work] = []
        self.metrics = Metrics(config, ready=lambda: self.obstacle() is None, admitted=lambda: len(self._admitted))
        self._last_use = time.monotonic()
        self.metrics.idle.set_function(lambda: 0 if self._admitted else time.monotonic() - self._last_use)

    def fault(self) -> str | None:
        return self.predictor.engine.fault() if self.predictor else None

    def obstacle(self) -> str | None:
        """Why it is not ready, if it is not."""
        if self.draining:
            return "The predictor is shutting down."
        return self.fault() if self.predictor else _LOADING

    def names_for(self, request: Request | None) -> list[str]:
        """Through a channel it goes by the channel's name, which stays when its members change."""
        channel = request.headers.get(CHANNEL_HEADER) if request else None
        return [channel, *(name for name in self.config.serving.aliases if name != channel)] if channel else self.names

    def check_name(self, name: str, request: Request | None = None) -> None:
        """The submission's id has `_` where its name has `-`."""
        names = self.names_for(request)
        if name not in names and name.replace("_", "-") != self.config.name:
            raise HttpError(404, f"No model here is named {name[:100]!r}. This one answers to {', '.join(names)}.")

    def token_text(self, token: int) -> str:
        assert self.predictor
        return self.predictor.tokenizer.continuation([token])

    async def read(self, request: Request, shape: type[Body]) -> Body:
        limit = self.config.serving.max_body_bytes
        too_large = HttpError(413, f"The request is larger than {limit:,} bytes. Send less history.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        try:
            async with self.intake.body() as arrival:
                has_more = True
                while has_more:
                    size, has_more = await _take_chunk(request, body)
                    if len(body) > limit:
                        raise too_large
                    arrival.add(size)
            return shape.model_validate_json(body, context=self.config.serving)
        except ValidationError as error:
            raise HttpError(400, describe(error)) from None
        finally:
            body.clear()  # an error's traceback would keep it while the rest of the request is passed over

    async def predict(
        self,
        request: Request,
        instances: Sequence[Instance],
        params: GenerationParams,
        ignore_eos: bool = False,
        template_arguments: Mapping[str, Any] | None = None,
        on_text: Callable[[str], None] | None = None,
        details: Details | None = None,
    ) -> "list[Prediction]":
        most = params.max_output_tokens
        predictions = await self.run(
            request,
            lambda predictor: predictor.predict(instances, params, ignore_eos, template_arguments, on_text, details),
            Work(len(instances), most, most if ignore_eos else params.min_tokens),
        )
        for prediction in predictions:
            self.metrics.count_prediction(prediction)
        return predictions

    async def run(self, request: Request, work: "Callable[[Predictor], Awaitable[T]]", size: Work = _ONE_PROMPT) -> T:
        """If there is room in the queue, and for as long as the client waits."""
        if (fault := self.fault()) or not self.predictor:
            raise HttpError(503, fault or _LOADING, {"Retry-After": "1"})
        self._must_have_room(self.predictor)
        self._admitted.append(size)
        try:
            return await _while_connected(request, work(self.predictor))
        finally:
            self._admitted.remove(size)
            self._last_use = time.monotonic()

    def _must_have_room(self, predictor: "Predictor") -> None:
        """However slow the model is, one request may wait for each that runs."""
        concurrency, settings = predictor.engine.concurrency, self.config.serving
        waiting = len(self._admitted) - concurrency
        ahead = sum(map(predictor.pace.seconds, self._admitted)) / concurrency
        if waiting >= settings.max_queue or (waiting >= concurrency and ahead > settings.drain_seconds):
            wait = min(_LONGEST_RETRY_SECONDS, max(1, math.ceil(ahead)))
            raise HttpError(429, f"The queue is full. Try again in {wait} s.", {"Retry-After": str(wait)})


def server_timing(predictions: "list[Prediction]") -> dict[str, str]:
    """The header. Of several instances, it gives the wait of the first to start, and the sum of their work."""
    seconds = {stage: sum(one.seconds[stage] for one in predictions) for stage in predictions[0].seconds}
    seconds["queue"] = min(one.seconds["queue"] for one in predictions)
    return {"Server-Timing": ", ".join(f"{stage};dur={value * 1000:.1f}" for stage, value in seconds.items())}


async def _while_connected(request: Request, work: Awaitable[T]) -> T:
    # The body has been read, so the only message that can still arrive is the disconnection.
    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise HttpError(CLIENT_GONE, "The client has gone.")
        return task.result()
    finally:
        task.cancel()
        gone.cancel()


async def _take_chunk(request: Request, body: bytearray) -> tuple[int, bool]:
    """Its size, and whether more follow. `Request.stream` would hold each chunk, uncounted, until the next comes."""
    message = await request.receive()
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    body += message.get("body", b"")
    return len(message.get("body", b"")), message.get("more_body", False)
