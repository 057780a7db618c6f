"""Types shared by the routes, the predictor and the engines. Importing them is fast, so the server starts early."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from submission.prompts.prompt import Conversation

# One input to predict on: a chat, or a raw prompt as text or token ids.
Instance = Conversation | str | list[int]
# Log-probabilities by token id at one position: of the actual token and of the most likely alternatives.
TokenLogprobs = dict[int, float]
# Streams a single candidate. It is called, on any thread, with all the text that is safe to send so far.
TextCallback = Callable[[str], object]
# vLLM and OpenAI report this in place of minus infinity.
MIN_LOGPROB = -9999.0


@dataclass(frozen=True)
class RequestOptions:
    """The options of a request other than its sampling parameters."""

    ignore_eos: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    # The number of most likely tokens to return at each position. None returns no log-probabilities.
    top_logprobs: int | None = None
    echo: bool = False  # the response repeats the prompt, so the prompt must not be truncated
    stop_token_ids: tuple[int, ...] = ()
    reports_logprob: bool = False  # the response has the winner's log-probability, even if that costs time
    add_special_tokens: bool = True  # adds the tokenizer's BOS to a prompt that is given as text


@dataclass
class RealRequest:
    """A request that is not Slipway's own. The engine counts it, and its tokens, as the submission's use."""

    has_called_engine: bool = False


real_request: ContextVar[RealRequest | None] = ContextVar("real_request", default=None)
