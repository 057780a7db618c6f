"""How long work takes here, learnt from the work that was done."""

from dataclasses import dataclass

# The share that the newest prediction has in each figure.
_WEIGHT = 0.25


@dataclass(frozen=True)
class Work:
    prompts: int
    # The most that each reply may have, and the fewest.
    most_tokens: int = 0
    fewest_tokens: int = 0


class Pace:
    def __init__(self) -> None:
        self._reading, self._step, self._length = 0.0, 1 / 64, 64.0
        self._seen = 0

    def seconds(self, work: Work) -> float:
        tokens = min(work.most_tokens, max(work.fewest_tokens, self._length))
        return work.prompts * (self._reading + self._step * tokens)

    def learn(self, reading: float, decoding: float, tokens: int, stopped: bool) -> None:
        """`reading` is the time of the prompt and the reward model; the rest is of the longest candidate."""
        self._seen += 1
        weight = max(_WEIGHT, 1 / self._seen)
        self._reading += weight * (reading - self._reading)
        if tokens > 1:
            self._step += weight * (decoding / (tokens - 1) - self._step)
        # A reply that was cut short says little of how long replies are.
        if stopped or tokens > self._length:
            self._length += _WEIGHT * (tokens - self._length)
