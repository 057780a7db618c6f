"""The interface of an inference engine. Prompts are token ids, so no engine tokenizes or adds a BOS."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from serving.datatypes import TextCallback, TokenLogprobs
from serving.engines.replies import Reply, ReplyParser
from serving.tokenizer import ModelTokenizer
from submission.chat.reasoning import ReasoningParser
from submission.spec import GenerationParams

# As in vLLM, a temperature below _GREEDY_BELOW counts as 0, and any other is raised to at least _MIN_TEMPERATURE.
_GREEDY_BELOW = 1e-5
_MIN_TEMPERATURE = 1e-2


@dataclass(frozen=True)
class GenerationRequest:
    prompt: list[int]
    params: GenerationParams
    ignore_eos: bool = False  # stop words and `stop_token_ids` still end a reply
    # The markers that separate reasoning from the reply. With None, all generated text is the reply.
    reasoning: ReasoningParser | None = None
    on_text: TextCallback | None = None
    # The number of most likely tokens in each candidate's `logprobs`. None leaves `logprobs` empty.
    top_logprobs: int | None = None
    stop_token_ids: tuple[int, ...] = ()

    def reply_parser(self, tokenizer: ModelTokenizer, end_tokens: Collection[int]) -> ReplyParser:
        ends = {*(() if self.ignore_eos else end_tokens), *self.stop_token_ids}
        return ReplyParser(tokenizer, self.params.stopping_words, ends, self.reasoning, self.min_tokens)

    @property
    def min_tokens(self) -> int:
        return min(self.params.min_tokens, self.params.max_output_tokens)

    @property
    def temperature(self) -> float:
        return 0.0 if self.params.temperature < _GREEDY_BELOW else max(self.params.temperature, _MIN_TEMPERATURE)

    @property
    def num_candidates(self) -> int:
        """Returns `best_of`, or 1 for greedy sampling, whose candidates would all be equal."""
        return self.params.best_of if self.temperature else 1


@dataclass(frozen=True)
class Candidate:
    reply: Reply
    mean_logprob: float  # from the raw logits, before penalties and temperature
    ids: Sequence[int] = ()
    logprobs: Sequence[TokenLogprobs] = ()
    # The predictor fills these in from the reward model. Without one, `score` is `mean_logprob`.
    score: float = 0.0
    reward_input: str | None = None


@dataclass(frozen=True)
class GenerationResult:
    candidates: list[Candidate]
    cached_tokens: int
    prefill_seconds: float
    decode_seconds: float


class InferenceEngine(Protocol):
    """Generates and scores tokens. Cancelling a call stops its work."""

    description: str  # the engine and its hardware, for the log
    concurrency: int  # the number of calls that it can work on at once

    async def generate(self, request: GenerationRequest) -> GenerationResult: ...

    async def prompt_logprobs(self, ids: list[int]) -> list[float]:
        """Returns the log-probability of each token after the first, given the tokens before it."""

    async def prompt_top_logprobs(self, ids: list[int], count: int) -> list[TokenLogprobs]:
        """Returns log-probabilities for each position after the first: its token's and the top `count` tokens'."""

    def failure_reason(self) -> str | None:
        """Returns the reason that the engine is down, or None if it is healthy."""

    async def close(self) -> None: ...
