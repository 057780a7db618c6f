"""The router's counts, as Prometheus metrics and as lines of its log. No label holds a value that a client chose."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from http_support.responses import LATENCY_BUCKETS
from router.roster import Roster
from submission.routing import LATENCY_METRIC, OUT_METRIC, REAL, REQUESTS_METRIC

log = logging.getLogger(__name__)

_BOUNDS = [*(str(float(bound)) for bound in LATENCY_BUCKETS), "+Inf"]
_LOG_INTERVAL_SECONDS = 60
# Anyone may ask for the metrics, and those of 500 members are slow to write. They get this part of the time at most.
_MAX_TIME_SHARE = 0.05
_MIN_CACHED_SECONDS = 0.005


class Metrics(Collector):
    def __init__(self, roster: Callable[[], Roster], retries: Callable[[], int]) -> None:
        self._roster, self._retries, self._registry = roster, retries, CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._text, self._stale_at = b"", 0.0

    def text(self) -> bytes:
        if time.monotonic() >= self._stale_at:
            started = time.process_time()
            self._text = generate_latest(self._registry)
            if (seconds := time.process_time() - started) > _MIN_CACHED_SECONDS:
                self._stale_at = time.monotonic() + seconds / _MAX_TIME_SHARE
        return self._text

    def collect(self) -> Iterator[Metric]:
        labels = ["member", "source"]
        requests = CounterMetricFamily(REQUESTS_METRIC, "Requests that a member was sent.", labels=[*labels, "status"])
        latency = HistogramMetricFamily(LATENCY_METRIC, "Seconds that a successful request took.", labels=labels)
        shares = GaugeMetricFamily("slipway_channel_share", "A member's percentage of the traffic.", labels=["member"])
        out = GaugeMetricFamily(OUT_METRIC, "1 while a member is out, else 0.", labels=["member", "problem"])
        for name, member in self._roster().members.items():
            shares.add_metric([name], member.share)
            out.add_metric([name, member.problem or ""], bool(member.problem))
            for source, counts in member.counts.items():
                for status, count in counts.statuses.items():
                    requests.add_metric([name, source, str(status)], count)
                if counts.statuses[200]:
                    buckets = list(zip(_BOUNDS, accumulate(counts.buckets), strict=True))
                    latency.add_metric([name, source], buckets, counts.seconds)
        yield from (requests, latency, shares, out)
        yield CounterMetricFamily("slipway_channel_retries", "Requests that went to a second member.", self._retries())

    async def log_counts(self) -> None:
        """Logs each member's real requests once a minute, and a last time when it is cancelled."""
        logged: dict[str, tuple[Counter[int], float]] = {}
        while True:
            try:
                await asyncio.sleep(_LOG_INTERVAL_SECONDS)
            finally:
                counts = {name: member.counts[REAL] for name, member in self._roster().members.items()}
                for name, now in counts.items():
                    statuses, seconds = logged.get(name, (Counter(), 0))
                    if new := now.statuses - statuses:
                        by_status = ", ".join(f"{count} with {status}" for status, count in sorted(new.items()))
                        mean = (
                            f"; a reply took {(now.seconds - seconds) / new[200]:.3f} s on average" if new[200] else ""
                        )
                        log.info("%s had %d real requests: %s%s.", name, new.total(), by_status, mean)
                logged = {name: (now.statuses.copy(), now.seconds) for name, now in counts.items()}
