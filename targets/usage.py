"""Reads the request counts of predictors, and the load of engines, from their Prometheus metrics."""

import math
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from submission.errors import SlipwayError
from submission.settings.serving import IDLE_METRIC
from targets import http_client

_TIMEOUT_SECONDS = 10
_GENERATING_ROUTES = ("predict", "chat", "text")


@dataclass
class Usage:
    """The request counts of one predictor process."""

    # The Unix time of the last request, or of the start if there was none. An earlier release's predictor gives None.
    last_request: float | None = None
    # The number of predictions with each HTTP status.
    statuses: Counter[int] = field(default_factory=Counter)
    # For each histogram bound, in seconds, the number of successful predictions that took no longer.
    latency_buckets: Counter[float] = field(default_factory=Counter)


@dataclass
class EngineLoad:
    """The sums over an engine's replicas that answer."""

    ready_replicas: int = 0
    in_flight: int = 0
    queued: int = 0
    resident_bytes: int = 0

    def add_replica(self, origin: str) -> None:
        with suppress(SlipwayError):
            values = Counter({sample.name: int(sample.value) for sample in _samples(origin) if not sample.labels})
            self.ready_replicas += values["slipway_ready"]
            self.in_flight += values["slipway_requests_in_flight"]
            self.queued += values["slipway_engine_queued"]
            self.resident_bytes += values["slipway_engine_memory_bytes"]


def _samples(origin: str) -> list[Sample]:
    try:
        response = http_client.send(f"{origin}/metrics", _TIMEOUT_SECONDS)
        text = response.content.decode() if response.status_code == 200 else ""
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    except (OSError, ValueError):
        raise SlipwayError("its predictor does not answer") from None


def scrape(origin: str) -> Usage:
    samples = _samples(origin)
    usage, plain = Usage(), {sample.name: sample.value for sample in samples if not sample.labels}
    if IDLE_METRIC in plain:  # it is an age, so the two clocks need not agree
        usage.last_request = time.time() - plain[IDLE_METRIC]
    for sample in (sample for sample in samples if sample.labels.get("route") in _GENERATING_ROUTES):
        if sample.name == "slipway_requests_total":
            usage.statuses[int(sample.labels["status"])] += int(sample.value)
        elif sample.name == "slipway_request_seconds_bucket":
            usage.latency_buckets[float(sample.labels["le"])] += int(sample.value)
    return usage


def last_request_time(processes: Iterable[Usage]) -> float:
    times = [usage.last_request for usage in processes]
    if not times or None in times:
        raise SlipwayError("its predictor is from an older release" if times else "no predictor is running")
    return max(filter(None, times))


def difference(before: dict[str, Usage], after: dict[str, Usage]) -> Usage:
    """Sums what all processes have served between two readings. One that was restarted has counted from zero."""
    total = Usage()
    for name, now in after.items():
        then = before.get(name, Usage())
        then = then if then.latency_buckets[math.inf] <= now.latency_buckets[math.inf] else Usage()
        total.statuses += now.statuses - then.statuses
        total.latency_buckets.update(
            {bound: count - then.latency_buckets[bound] for bound, count in now.latency_buckets.items()}
        )
    return total
