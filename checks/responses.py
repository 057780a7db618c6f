"""The response bodies of a predictor, as the client validates them, and the ways in which a request can fail."""

import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

FailureKind = Literal["timeout", "connection", "http_status", "wrong_shape", "wrong_revision", "empty_reply"]
_FiniteOrNone = Annotated[float | None, AfterValidator(lambda value: value if value and math.isfinite(value) else None)]


class _StrictBody(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", protected_namespaces=())


class ReportedUsage(_StrictBody):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class ReportedCandidate(_StrictBody):
    text: str
    score: float | None = None


class ReportedPrediction(_StrictBody):
    model_output: str
    model_input: str = ""
    usage: ReportedUsage = ReportedUsage()
    candidates: list[ReportedCandidate] = []


class ChatPredictBody(_StrictBody):
    predictions: list[ReportedPrediction] = Field(min_length=1, max_length=1)


class TextPredictBody(_StrictBody):
    """The response to a raw prompt, which is sent as a string instead of a conversation."""

    predictions: list[str] = Field(min_length=1, max_length=1)


class ScoreBody(_StrictBody):
    """The response of the `:score` route. A predictor of the first release gives only `perplexity`."""

    perplexity: _FiniteOrNone = None
    bits_per_byte: _FiniteOrNone = None
    # False if the text was truncated to max_input_tokens, or altered by the templates.
    whole: bool | None = None
    characters: int = 0  # how many were scored, from the end of the text
    # The text after encoding and decoding: with the predictor's tokenizer, and with the unmodified tokenizer.json.
    decoded: str = ""
    decoded_as_saved: str | None = None
    unused_chat_template: bool = False  # the model has one, and the submission does not use it
    ids: list[int] = []
    top_logprobs: list[dict[int, float]] = []

    @property
    def bits_per_byte_if_whole(self) -> float | None:
        return self.bits_per_byte if self.whole else None


class _StreamedChoice(_StrictBody):
    delta: dict[str, Any] = {}


class StreamedChunk(_StrictBody):
    choices: list[_StreamedChoice] = []
    error: Any = None
