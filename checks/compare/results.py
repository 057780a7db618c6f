"""What a comparison finds. `--json` prints it."""

from pydantic import BaseModel

from submission.prompts.prompt import Conversation


class Reply(BaseModel):
    # None where the request failed.
    text: str | None = None
    error: str | None = None
    seconds: float = 0
    # Of all its candidates.
    tokens: int = 0
    # A reward model's.
    score: float | None = None


class Exchange(BaseModel):
    conversation: Conversation
    # In the order of the submissions.
    replies: list[Reply]


class Figures(BaseModel):
    """Of one submission. One that could not be measured is None."""

    submission_id: str
    model_repo: str
    profile: str
    revision: str | None
    artifact_bytes: int
    failures: int = 0
    # The mean of a reward model's scores, and of its win rates against each of the others.
    score: float | None = None
    win_rate: float | None = None
    # The mean length of a reply.
    characters: float | None = None
    p50: float | None = None
    p90: float | None = None
    tokens_per_second: float | None = None
    bits_per_byte: float | None = None
    # Beside the first submission, if they share a tokenizer.
    top1_agreement: float | None = None
    kl_divergence: float | None = None


class Pair(BaseModel):
    """How often `challenger` was better than `against`. A tie counts half."""

    challenger: str
    against: str
    judged: int
    win_rate: float
    low: float
    high: float
    # None: no clear difference.
    winner: str | None

    @property
    def text(self) -> str:
        """From the side of the winner, if there is one."""
        flip = self.winner == self.against
        one, other = (self.against, self.challenger) if flip else (self.challenger, self.against)
        rate, low, high = (
            (1 - self.win_rate, 1 - self.high, 1 - self.low) if flip else (self.win_rate, self.low, self.high)
        )
        figures = f"{one} wins {rate:.0%} of {self.judged} ({low:.0%} to {high:.0%})"
        return (
            f"{one} beats {other}: {figures}." if self.winner else f"{one} and {other}: no clear difference; {figures}."
        )


class Comparison(BaseModel):
    judge: str | None
    seed: int
    submissions: list[Figures]
    pairs: list[Pair]
    notes: list[str]
    exchanges: list[Exchange]

    def against_the_first(self, identifier: str) -> Pair | None:
        first = self.submissions[0].submission_id
        return next((pair for pair in self.pairs if (pair.challenger, pair.against) == (identifier, first)), None)
