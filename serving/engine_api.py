"""The protocol between a shared engine and its predictors.

A call is a POST whose body is a line of JSON. The response is JSON lines: any number of `{"text": …}`, and then one
`{"result": …}` or `{"error": …, "status": …}`. An engine that lacks the caller's adapter answers 409, and the predictor
repeats the call with the adapter's file after the line. One request carries both, so they reach the same replica.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from serving.tokenizer import TokenizerDescription
from submission.chat.reasoning import ReasoningParser
from submission.spec import GenerationParams
from submission.stored import skip_validation

CALL_PATH = "/call"
DESCRIPTION_PATH = "/description"
# Answers with an `EngineStatus`, and keeps the adapter in its query loaded.
STATUS_PATH = "/status"
ADAPTER_MISSING = 409


class GenerateCall(BaseModel):
    kind: Literal["generate"] = "generate"
    prompt: list[int]
    # The predictor has validated these.
    params: Annotated[GenerationParams, skip_validation(GenerationParams)]
    ignore_eos: bool
    reasoning: ReasoningParser | None
    streams: bool
    top_logprobs: int | None
    stop_token_ids: tuple[int, ...]
    needs_mean_logprob: bool = True


class LogprobsCall(BaseModel):
    kind: Literal["logprobs"] = "logprobs"
    ids: list[int]
    # None asks for only the log-probabilities of `ids`.
    top: int | None


class RewardCall(BaseModel):
    kind: Literal["reward"] = "reward"
    rows: list[list[int]]


class RoundTripCall(BaseModel):
    kind: Literal["round trip"] = "round trip"
    text: str


Work = GenerateCall | LogprobsCall | RewardCall | RoundTripCall


class EngineCall(BaseModel):
    # Identifies the submission, which has a queue and a prefix cache of its own.
    caller: str = Field(min_length=1, max_length=200)
    # The build digest of the adapter to apply.
    adapter: str | None = Field(pattern=r"^[0-9a-f]{24}$")
    work: Work = Field(discriminator="kind")
    # Whether it is for a client's request, not for Slipway's own, and whether it is the first call for that.
    is_real: bool = False
    starts_request: bool = False


@dataclass(frozen=True)
class EngineStatus:
    # Differs among replicas, and after a restart.
    replica: str
    concurrency: int


@dataclass(frozen=True)
class EngineDescription:
    """All that a predictor needs to know of the models."""

    summary: str
    tokenizer: TokenizerDescription
    context: int
    reward_tokenizer: TokenizerDescription | None
    reward_context: int | None
