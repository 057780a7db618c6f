"""The predictor's Prometheus metrics. No label holds a value that a client chose."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from http_support.responses import LATENCY_BUCKETS
from submission.settings.serving import IDLE_METRIC, PredictorConfig

if TYPE_CHECKING:
    from serving.predictor.best_of_n import Prediction


class Metrics:
    def __init__(self, config: PredictorConfig, ready: Callable[[], bool], in_flight: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        identity = {"name": config.name, "revision": config.revision, "engine": config.serving.engine}
        Info("slipway_predictor", "Name, revision and engine of the served model.", registry=registry).info(identity)
        gauge, counter = partial(Gauge, registry=registry), partial(Counter, registry=registry)
        histogram = partial(Histogram, buckets=LATENCY_BUCKETS, registry=registry)
        gauge("slipway_ready", "1 if the predictor accepts requests, else 0.").set_function(ready)
        gauge("slipway_requests_in_flight", "Requests that are running or queued.").set_function(in_flight)
        self.idle = gauge(IDLE_METRIC, "Seconds since the last request ended, or since startup.")
        self._requests = counter("slipway_requests", "Finished requests by route and status.", ["route", "status"])
        self._latency = histogram("slipway_request_seconds", "Seconds that a successful request took.", ["route"])
        self._stages = histogram("slipway_stage_seconds", "Seconds that a prediction spent in each stage.", ["stage"])
        self._tokens = counter("slipway_tokens", "Tokens processed. Cached tokens also count as prompt.", ["kind"])

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        if status == 200:
            self._latency.labels(route).observe(seconds)

    def count_prediction(self, prediction: "Prediction") -> None:
        for stage, seconds in prediction.stage_seconds.items():
            self._stages.labels(stage).observe(seconds)
        for kind, tokens in {**prediction.usage, "cached_tokens": prediction.cached_tokens}.items():
            self._tokens.labels(kind.removesuffix("_tokens")).inc(tokens)
