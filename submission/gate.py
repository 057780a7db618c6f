"""The platform file's `gate` section: what an endpoint must show before it gets traffic."""

from typing import Any

from submission.model import Model, Real, Whole

# Laid under the operator's own settings on the local target, where two busy cores must still pass.
LOCAL_DEFAULTS: dict[str, Any] = {"requests": 5, "timeout": 180, "latency": {"p90": 90}}


class Gate(Model):
    requests: Whole = 20
    timeout: Real = 12
    attempts: Whole = 3
    latency: dict[str, Real] = {"p90": 5.0}
