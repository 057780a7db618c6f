"""Prometheus metrics. No label holds anything that a client chose."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from submission.settings.serving import LAST_USE_METRIC, PredictorConfig

if TYPE_CHECKING:
    from serving.predictor import Prediction

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 3, 5, 8, 12, 20, 40, 120)


class Metrics:
    def __init__(self, config: PredictorConfig, ready: Callable[[], bool], admitted: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        identity = {"name": config.name, "revision": config.revision, "engine": config.serving.engine}
        Info("slipway_predictor", "What is served.", registry=registry).info(identity)
        Gauge("slipway_ready", "1 while it takes requests.", registry=registry).set_function(ready)
        Gauge("slipway_requests_in_flight", "Running or queued.", registry=registry).set_function(admitted)
        self.idle = Gauge(LAST_USE_METRIC, "Since its last request, or its start.", registry=registry)
        self._requests = Counter("slipway_requests", "Finished requests.", ["route", "status"], registry=registry)
        self._latency = Histogram(
            "slipway_request_seconds", "Of successful requests.", ["route"], buckets=_SECONDS, registry=registry
        )
        self._stages = Histogram(
            "slipway_stage_seconds", "Of each prediction.", ["stage"], buckets=_SECONDS, registry=registry
        )
        self._tokens = Counter("slipway_tokens", "Cached ones are among the prompt's.", ["kind"], registry=registry)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        if status == 200:
            self._latency.labels(route).observe(seconds)

    def count_prediction(self, prediction: "Prediction") -> None:
        for stage, seconds in prediction.seconds.items():
            self._stages.labels(stage).observe(seconds)
        for kind, tokens in {**prediction.usage, "cached_tokens": prediction.cached_tokens}.items():
            self._tokens.labels(kind.removesuffix("_tokens")).inc(tokens)
