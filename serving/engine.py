"""What the predictor needs of an engine. Prompts go in as token ids, so no engine tokenizes or adds a BOS."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from serving.asking import Place
from serving.replies import Reply, ReplyReader
from serving.tokenizer import ModelTokenizer
from submission.chat.thoughts import Thoughts
from submission.spec import GenerationParams

# As in vLLM: below the first a temperature is greedy, and between the two it is raised to the second.
_GREEDY_BELOW = 1e-5
_LOWEST_TEMPERATURE = 1e-2


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    params: GenerationParams
    # Go on past end-of-text tokens. Stop words still apply.
    ignore_eos: bool = False
    # How to tell reasoning from the reply. None: all is reply.
    thoughts: Thoughts | None = None
    # Of a single candidate, it is told all the text that is settled, as that grows. It may be called on any thread.
    on_text: Callable[[str], None] | None = None
    # How many of the likeliest tokens each candidate's `places` name. None: it has no places.
    likeliest: int | None = None
    # These end a reply even with `ignore_eos`.
    stop_token_ids: tuple[int, ...] = ()

    def reader(self, tokenizer: ModelTokenizer, end_tokens: Collection[int]) -> ReplyReader:
        ends = {*(() if self.ignore_eos else end_tokens), *self.stop_token_ids}
        return ReplyReader(tokenizer, self.params.stopping_words, ends, self.thoughts, self.min_tokens)

    @property
    def min_tokens(self) -> int:
        return min(self.params.min_tokens, self.params.max_output_tokens)

    @property
    def temperature(self) -> float:
        return 0.0 if self.params.temperature < _GREEDY_BELOW else max(self.params.temperature, _LOWEST_TEMPERATURE)

    @property
    def count(self) -> int:
        """How many candidates to make. Greedy ones would all be the same."""
        return self.params.best_of if self.temperature else 1


@dataclass(frozen=True)
class Candidate:
    reply: Reply
    # Under the model itself, before penalties and temperature.
    mean_logprob: float
    ids: Sequence[int] = ()
    places: Sequence[Place] = ()


@dataclass(frozen=True)
class Generation:
    candidates: list[Candidate]
    cached_tokens: int
    prefill_seconds: float
    decode_seconds: float


class Engine(Protocol):
    """Cancelling a call stops its work."""

    # Names the engine and its hardware, for the log.
    description: str
    # The calls that it can work on at once.
    concurrency: int

    async def generate(self, job: Job) -> Generation: ...

    async def logprobs(self, ids: list[int]) -> list[float]:
        """Of each token after the first, given those before it."""

    async def likeliest(self, ids: list[int], count: int) -> list[Place]:
        """For the same places, the log-probabilities of that token and of up to `count` likeliest."""

    def fault(self) -> str | None:
        """Why it cannot work, if it cannot."""

    async def close(self) -> None: ...
