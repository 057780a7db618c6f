"""What every route shares: the predictor's state, the queue in front of it, and a request's limits."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError

from serving.web.errors import CLIENT_GONE, HttpError, describe
from serving.web.metrics import Metrics
from submission.prompt import Conversation
from submission.serving import PredictorConfig
from submission.spec import GenerationParams

if TYPE_CHECKING:
    from serving.predictor import Prediction, Predictor

T = TypeVar("T")
Body = TypeVar("Body", bound=BaseModel)

_LONGEST_RETRY_SECONDS = 60


class Service:
    def __init__(self, config: PredictorConfig) -> None:
        self.config = config
        self.names = list(dict.fromkeys([config.name, *config.serving.aliases]))
        self.predictor: Predictor | None = None
        self.draining = False
        self._admitted = 0
        self._usual_seconds = 1.0
        self.metrics = Metrics(config, ready=lambda: self.obstacle() is None, admitted=lambda: self._admitted)

    def fault(self) -> str | None:
        return self.predictor.engine.fault() if self.predictor else None

    def obstacle(self) -> str | None:
        """Why it is not ready, if it is not."""
        if self.draining:
            return "The predictor is shutting down."
        return self.fault() if self.predictor else "The model is still loading."

    def check_name(self, name: str) -> None:
        if name not in self.names:
            raise HttpError(404, f"No model here is named {name[:100]!r}. This one answers to {', '.join(self.names)}.")

    async def read(self, request: Request, shape: type[Body]) -> Body:
        limit = self.config.serving.max_body_bytes
        too_large = HttpError(413, f"The request is larger than {limit:,} bytes. Send less history.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        try:
            return shape.model_validate_json(body, context=self.config.serving)
        except ValidationError as error:
            raise HttpError(400, describe(error)) from None

    async def predict(
        self,
        request: Request,
        instances: list[Conversation | str],
        params: GenerationParams,
        ignore_eos: bool = False,
        template_arguments: Mapping[str, Any] | None = None,
        on_text: Callable[[str], None] | None = None,
    ) -> "list[Prediction]":
        predictions = await self.run(
            request, lambda predictor: predictor.predict(instances, params, ignore_eos, template_arguments, on_text)
        )
        for prediction in predictions:
            self.metrics.count_prediction(prediction)
        busy = sum(seconds for one in predictions for stage, seconds in one.seconds.items() if stage != "queue")
        self._usual_seconds += (busy - self._usual_seconds) / 4
        return predictions

    async def run(self, request: Request, work: "Callable[[Predictor], Awaitable[T]]") -> T:
        """Does `work` if there is room in the queue, and for as long as the client waits."""
        if (obstacle := self.obstacle()) or not self.predictor:
            raise HttpError(503, obstacle or "", {"Retry-After": "1"})
        concurrency = self.predictor.engine.concurrency
        if self._admitted >= concurrency + self.config.serving.max_queue:
            wait = min(_LONGEST_RETRY_SECONDS, max(1, math.ceil(self._usual_seconds * self._admitted / concurrency)))
            raise HttpError(429, f"The queue is full. Try again in {wait} s.", {"Retry-After": str(wait)})
        self._admitted += 1
        try:
            return await _while_connected(request, work(self.predictor))
        finally:
            self._admitted -= 1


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
