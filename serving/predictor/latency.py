"""An estimate of how long a request will take, from moving averages of recent predictions. The queue uses it."""

from dataclasses import dataclass

# The weight of the newest prediction in each moving average.
_SMOOTHING = 0.25


@dataclass(frozen=True)
class RequestSize:
    prompts: int
    # The bounds on the length of each reply.
    max_tokens: int = 0
    min_tokens: int = 0


class LatencyEstimator:
    def __init__(self) -> None:
        self._prompt_seconds, self._token_seconds, self._reply_tokens = 0.0, 1 / 64, 64.0  # a first guess: 1 s a reply
        self._samples = 0

    def estimate_seconds(self, size: RequestSize) -> float:
        tokens = min(size.max_tokens, max(size.min_tokens, self._reply_tokens))
        return size.prompts * (self._prompt_seconds + self._token_seconds * tokens)

    def record(self, prompt_seconds: float, decode_seconds: float, tokens: int, stopped: bool) -> None:
        """Adds a prediction: the time for prefill and reward scoring, then the longest candidate's time and length."""
        self._samples += 1
        weight = max(_SMOOTHING, 1 / self._samples)
        self._prompt_seconds += weight * (prompt_seconds - self._prompt_seconds)
        if tokens > 1:
            self._token_seconds += weight * (decode_seconds / (tokens - 1) - self._token_seconds)
        # A truncated reply only gives a lower bound on the usual length.
        if stopped or tokens > self._reply_tokens:
            self._reply_tokens += _SMOOTHING * (tokens - self._reply_tokens)
