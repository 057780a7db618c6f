"""The results of a comparison, which `slipway compare --json` prints field by field."""

from pydantic import BaseModel

from submission.prompts.prompt import Conversation


class SubmissionReply(BaseModel):
    # None if the request failed.
    text: str | None = None
    error: str | None = None
    seconds: float = 0
    # The tokens generated, over all best-of candidates.
    tokens: int = 0
    # The judge's score, if the judge is a reward model.
    score: float | None = None


class ConversationReplies(BaseModel):
    """One conversation, and each submission's reply to it."""

    conversation: Conversation
    # In the order of the submissions.
    replies: list[SubmissionReply]


class SubmissionMetrics(BaseModel):
    """The measurements of one submission. A value that could not be measured is None."""

    submission_id: str
    model_repo: str
    profile: str
    revision: str | None
    artifact_bytes: int
    failures: int = 0
    # Its mean score from a reward model, and its mean win rate against the other submissions.
    score: float | None = None
    win_rate: float | None = None
    # The mean length of a reply, and percentiles of the seconds that it took.
    characters: float | None = None
    p50: float | None = None
    p90: float | None = None
    tokens_per_second: float | None = None
    bits_per_byte: float | None = None
    # Measured against the first submission, if both have the same tokenizer.
    top1_agreement: float | None = None
    kl_divergence: float | None = None


class PairResult(BaseModel):
    """The win rate of `challenger` over `against`, with its interval from `low` to `high`. A tie counts as half."""

    challenger: str
    against: str
    judged: int  # the number of conversations
    win_rate: float
    low: float
    high: float
    # None if the interval includes 0.5.
    winner: str | None

    @property
    def text(self) -> str:
        """Describes the result, from the winner's side if there is one."""
        one, other, rate, low, high = self.challenger, self.against, self.win_rate, self.low, self.high
        if self.winner == self.against:
            one, other, rate, low, high = other, one, 1 - rate, 1 - high, 1 - low
        record = f"{one} wins {rate:.0%} of {self.judged} ({low:.0%} to {high:.0%})"
        verdict = f"{one} beats {other}:" if self.winner else f"{one} and {other}: no clear difference;"
        return f"{verdict} {record}."


class ComparisonResult(BaseModel):
    judge: str | None
    seed: int
    submissions: list[SubmissionMetrics]
    pairs: list[PairResult]
    notes: list[str]
    exchanges: list[ConversationReplies]

    def pair_with_baseline(self, identifier: str) -> PairResult | None:
        first = self.submissions[0].submission_id
        return next((pair for pair in self.pairs if (pair.challenger, pair.against) == (identifier, first)), None)
