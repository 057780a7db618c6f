"""The state that all routes share: the predictor, its readiness, the request queue and limits on request bodies."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from http_support.headers import CHANNEL_HEADER, SYNTHETIC_HEADER
from http_support.request_limits import MAX_BUFFERED_BYTES, RequestLimiter
from serving.datatypes import Instance, RealRequest, RequestOptions, TextCallback, real_request
from serving.predictor.latency import RequestSize
from serving.web.errors import HttpError, describe_validation_error
from serving.web.metrics import Metrics
from submission.settings.serving import PredictorConfig
from submission.spec import GenerationParams

if TYPE_CHECKING:
    from serving.predictor.best_of_n import Prediction, Predictor

T = TypeVar("T")
Body = TypeVar("Body", bound=BaseModel)

_MAX_RETRY_SECONDS = 60
_MAX_ENGINE_SILENCE_SECONDS = 4
_LOADING = "The model is still loading."


class PredictorService:
    def __init__(self, config: PredictorConfig) -> None:
        self.config = config
        self.names = list(dict.fromkeys([config.name, *config.serving.aliases]))
        self.predictor: Predictor | None = None
        self.draining = False
        self.limiter = RequestLimiter(max(MAX_BUFFERED_BYTES, 2 * config.serving.max_body_bytes))
        self._in_flight: list[RequestSize] = []
        self.metrics = Metrics(config, ready=lambda: not self.unready_reason(), in_flight=lambda: len(self._in_flight))
        self._last_use = time.monotonic()
        self.metrics.idle.set_function(lambda: 0 if self._in_flight else time.monotonic() - self._last_use)

    def engine_failure(self) -> str | None:
        """Returns why its own engine is down. A shared engine's failure is no reason to restart the predictor."""
        return self.predictor.engine.failure_reason() if self.predictor and not self.predictor.shares_engine else None

    def unready_reason(self) -> str | None:
        if self.draining:
            return "The predictor is shutting down."
        return self.predictor.engine.failure_reason() if self.predictor else _LOADING

    def reason_to_fail_over(self) -> str | None:
        """Returns why a router should prefer another member. That costs little, so it need not wait for proof."""
        is_silent = self.predictor and self.predictor.engine_silence() > _MAX_ENGINE_SILENCE_SECONDS
        return self.unready_reason() or ("The engine does not answer." if is_silent else None)

    def names_for(self, request: Request) -> list[str]:
        """Returns the model's names. Behind a channel (a split of traffic), the channel's replaces its own."""
        channel = request.headers.get(CHANNEL_HEADER)
        return [channel, *(name for name in self.config.serving.aliases if name != channel)] if channel else self.names

    def require_known_name(self, name: str, request: Request) -> None:
        """Raises 404 for an unknown model name. The submission's id, with `_` for `-`, is accepted too."""
        names = self.names_for(request)
        if name not in names and name.replace("_", "-") != self.config.name:
            raise HttpError(404, f"No model here is named {name[:100]!r}. This one answers to {', '.join(names)}.")

    def token_text(self, token: int) -> str:
        assert self.predictor
        return self.predictor.tokenizer.decode_continuation([token])

    async def parse_body(self, request: Request, schema: type[Body]) -> Body:
        limit = self.config.serving.max_body_bytes
        too_large = HttpError(413, f"The request is larger than {limit:,} bytes. Send less history.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        try:
            async with self.limiter.track_body() as incoming:
                has_more = True
                while has_more:
                    size, has_more = await _read_chunk(request, body)
                    if len(body) > limit:
                        raise too_large
                    incoming.add(size)
            return schema.model_validate_json(body, context=self.config.serving)
        except ValidationError as error:
            raise HttpError(400, describe_validation_error(error)) from None
        finally:
            body.clear()  # a traceback would keep it in memory while the rest of the request is drained

    async def predict(
        self,
        request: Request,
        instances: Sequence[Instance],
        params: GenerationParams,
        options: RequestOptions,
        on_text: TextCallback | None = None,
    ) -> "list[Prediction]":
        limit = params.max_output_tokens
        size = RequestSize(len(instances), limit, limit if options.ignore_eos else params.min_tokens)
        predictions = await self.run_queued(request, lambda p: p.predict(instances, params, options, on_text), size)
        for prediction in predictions:
            self.metrics.count_prediction(prediction)
        return predictions

    async def run_queued(self, request: Request, work: "Callable[[Predictor], Awaitable[T]]", size: RequestSize) -> T:
        """Runs `work` if the queue has room, and cancels it if the client disconnects."""
        if (failure := self.engine_failure()) or not self.predictor:
            raise HttpError(503, failure or _LOADING, {"Retry-After": "1"})
        self._require_queue_room(self.predictor)
        self._in_flight.append(size)
        real_request.set(None if SYNTHETIC_HEADER in request.headers else RealRequest())
        try:
            return await _while_connected(request, work(self.predictor))
        finally:
            self._in_flight.remove(size)
            self._last_use = time.monotonic()

    def _require_queue_room(self, predictor: "Predictor") -> None:
        """Raises 429 if the queue is full. However slow the model is, one request may wait for each that runs."""
        concurrency, settings = predictor.engine.concurrency, self.config.serving
        waiting = len(self._in_flight) - concurrency
        backlog_seconds = sum(map(predictor.latency.estimate_seconds, self._in_flight)) / concurrency
        if waiting >= settings.max_queue or (waiting >= concurrency and backlog_seconds > settings.drain_seconds):
            wait = min(_MAX_RETRY_SECONDS, max(1, math.ceil(backlog_seconds)))
            raise HttpError(429, f"The queue is full. Try again in {wait} s.", {"Retry-After": str(wait)})


def server_timing(predictions: "list[Prediction]") -> dict[str, str]:
    """Returns the Server-Timing header. For several instances, it has the shortest wait and the total work."""
    seconds = {stage: sum(one.stage_seconds[stage] for one in predictions) for stage in predictions[0].stage_seconds}
    seconds["queue"] = min(one.stage_seconds["queue"] for one in predictions)
    return {"Server-Timing": ", ".join(f"{stage};dur={value * 1000:.1f}" for stage, value in seconds.items())}


async def _while_connected(request: Request, work: Awaitable[T]) -> T:
    # The body has been read, so the only message that can still arrive is the disconnection.
    task, disconnect = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()


async def _read_chunk(request: Request, body: bytearray) -> tuple[int, bool]:
    """Appends a chunk and returns its size and whether more follow. `Request.stream` would keep a copy."""
    message = await request.receive()
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    body += message.get("body", b"")
    return len(message.get("body", b"")), message.get("more_body", False)
