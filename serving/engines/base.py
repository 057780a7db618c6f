"""The interface of an inference engine. Prompts are token ids, so no engine tokenizes or adds a BOS."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from serving.datatypes import TextCallback, TokenLogprobs
from serving.engines.replies import Reply, ReplyParser
from serving.tokenizer import ModelTokenizer
from submission.chat.reasoning import ReasoningParser
from submission.spec import GenerationParams

if TYPE_CHECKING:
    from serving.engines.lora import LoraWeights

# As in vLLM, a temperature below _GREEDY_BELOW counts as 0, and any other is raised to at least _MIN_TEMPERATURE.
_GREEDY_BELOW = 1e-5
_MIN_TEMPERATURE = 1e-2


@dataclass(frozen=True)
class Caller:
    """The submission that a call to a shared engine is made for. Callers with different names share no cache."""

    name: str = ""
    # The name of the loaded adapter to apply.
    adapter: str | None = None
    # Returns whether more of its calls are waiting, in which case it gives way to other callers.
    has_backlog: Callable[[], bool] = lambda: False


# The caller of an engine that is not shared.
SOLE_CALLER = Caller()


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
    caller: Caller = SOLE_CALLER
    # False lets an engine leave `mean_logprob` out, where that saves it work.
    needs_mean_logprob: bool = True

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
    mean_logprob: float | None  # from the raw logits, before penalties and temperature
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
    queue_seconds: float = 0.0  # spent in a shared engine's queue


class InferenceEngine(Protocol):
    """Generates and scores tokens. Cancelling a call stops its work."""

    description: str  # the engine and its hardware, for the log

    @property
    def concurrency(self) -> int:
        """The number of one caller's calls that it can work on at once."""

    async def generate(self, request: GenerationRequest) -> GenerationResult: ...

    async def prompt_logprobs(self, ids: list[int]) -> list[float]:
        """Returns the log-probability of each token after the first, given the tokens before it."""

    async def prompt_top_logprobs(self, ids: list[int], count: int) -> list[TokenLogprobs]:
        """Returns log-probabilities for each position after the first: its token's and the top `count` tokens'."""

    def failure_reason(self) -> str | None:
        """Returns the reason that the engine is down, or None if it is healthy."""


class ShareableEngine(InferenceEngine, Protocol):
    """An engine that holds the weights, and can serve several callers with an adapter each."""

    async def prompt_logprobs(self, ids: list[int], caller: Caller = SOLE_CALLER) -> list[float]: ...

    async def prompt_top_logprobs(
        self, ids: list[int], count: int, caller: Caller = SOLE_CALLER
    ) -> list[TokenLogprobs]: ...

    def memory_share(self, tokens: int) -> float:
        """Returns the part of its spare memory that a call needs to cache this many tokens."""

    async def load_adapter(self, name: str, weights: "LoraWeights") -> None: ...

    async def unload_adapter(self, name: str) -> None: ...


class RewardScorer(Protocol):
    """A reward model, in this process or in a shared engine."""

    tokenizer: ModelTokenizer
    context: int | None

    async def score_rows(self, rows: list[list[int]]) -> list[float]: ...
