"""What predictors and routers must say alike: the bodies of errors, and the buckets of latency histograms."""

from typing import Any

OPENAI_PATHS = ("/v1/chat/completions", "/v1/completions")
# nginx's status for a client that disconnected before the response. It appears only in metrics and logs.
CLIENT_CLOSED_REQUEST = 499
LATENCY_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 3, 5, 8, 12, 20, 40, 120)

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(path: str, status: int, text: str) -> dict[str, Any]:
    """Returns an error in OpenAI's format on OpenAI's routes, and in KServe's elsewhere."""
    if path not in OPENAI_PATHS:
        return {"error": text}
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": text, "type": kind, "param": None, "code": None}}
