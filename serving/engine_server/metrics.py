"""A shared engine's Prometheus metrics. The autoscaler and the alerts read the names that a predictor has too."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

if TYPE_CHECKING:
    from serving.engine_server.service import EngineService


class EngineMetrics:
    def __init__(self, is_ready: Callable[[], bool], service: Callable[[], "EngineService | None"]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        gauge = partial(Gauge, registry=self.registry)
        gauge("slipway_ready", "1 if the engine accepts calls or is a spare, else 0.").set_function(is_ready)
        gauge("slipway_engine_memory_bytes", "Resident memory of the engine and vLLM.").set_function(_memory)
        self.calls = Counter("slipway_engine_calls", "Finished calls by status.", ["status"], registry=self.registry)

        def watch(name: str, description: str, read: Callable[["EngineService"], int]) -> None:
            gauge(name, description).set_function(lambda: read(current) if (current := service()) else 0)

        watch("slipway_requests_in_flight", "Calls that are running or queued.", lambda each: each.calls_in_flight)
        watch("slipway_engine_queued", "Calls that wait for a slot.", lambda each: each.queue.waiting)
        watch("slipway_engine_adapters", "Adapters that are loaded.", lambda each: len(each.adapters))


def _memory() -> int:
    own, total = psutil.Process(), 0
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total
