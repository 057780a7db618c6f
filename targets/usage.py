"""Reads metrics: when a predictor was last used, and the load and state of an engine."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from submission.assignment import STATE_PATH, EngineState
from submission.errors import SlipwayError
from submission.settings.serving import IDLE_METRIC
from targets import http_client

_TIMEOUT_SECONDS = 10


@dataclass
class EngineLoad:
    """The sums over an engine's replicas that answer."""

    ready_replicas: int = 0
    in_flight: int = 0
    queued: int = 0
    resident_bytes: int = 0

    def add_replica(self, origin: str) -> None:
        with suppress(SlipwayError):
            values = Counter({sample.name: int(sample.value) for sample in read_samples(origin) if not sample.labels})
            self.ready_replicas += values["slipway_ready"]
            self.in_flight += values["slipway_requests_in_flight"]
            self.queued += values["slipway_engine_queued"]
            self.resident_bytes += values["slipway_engine_memory_bytes"]


def read_samples(origin: str, server: str = "predictor") -> list[Sample]:
    try:
        response = http_client.send(f"{origin}/metrics", _TIMEOUT_SECONDS)
        text = response.content.decode() if response.status_code == 200 else ""
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    except (OSError, ValueError):
        raise SlipwayError(f"its {server} does not answer") from None


def last_request_time(origin: str) -> float | None:
    """Returns the Unix time of a predictor's last request, or of its start. An earlier release's gives None."""
    ages = (sample.value for sample in read_samples(origin) if sample.name == IDLE_METRIC)
    return next((time.time() - age for age in ages), None)  # it is an age, so the two clocks need not agree


def read_engine_state(origin: str) -> EngineState | None:
    with suppress(OSError, ValueError):
        response = http_client.send(origin + STATE_PATH, _TIMEOUT_SECONDS)
        return EngineState.model_validate_json(response.content) if response.status_code == 200 else None
    return None
