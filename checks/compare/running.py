"""Sends the conversations, and works out the figures."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from statistics import fmean

from checks.client import Client, Endpoint, RequestError, Score
from checks.compare.judges import Judge
from checks.compare.results import Comparison, Exchange, Figures, Pair, Reply
from checks.compare.statistics import agreement, divergence, win_interval
from checks.dialogues import PASSAGES
from checks.quality import bits_per_byte
from checks.results import percentile
from submission.errors import SlipwayError
from submission.prompts.prompt import Conversation

_LIKELIEST = 512
# A submission that fails this often before its first reply is not worth waiting for.
_HOPELESS = 3


@dataclass(frozen=True)
class Entrant:
    endpoint: Endpoint
    # What its stack says of it.
    known: Figures


async def compare(
    entrants: Sequence[Entrant],
    conversations: Sequence[Conversation],
    judging: AbstractAsyncContextManager[Judge | None],
    *,
    seed: int,
    timeout: float,
    on_progress: Callable[[str, str, float], None] = lambda *_: None,
) -> Comparison:
    """`on_progress` gets a stage, a text and the fraction that is done."""
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(Client(entrant.endpoint)) for entrant in entrants]
        run = _Run(clients, [entrant.known.model_copy() for entrant in entrants], timeout, on_progress)
        judge = await stack.enter_async_context(judging)
        exchanges = await run.converse(conversations, seed)
        pairs = await run.judged(judge, exchanges) if judge else []
        await run.measure_models()
    for number, figures in enumerate(run.figures):
        run.sum_up(figures, [exchange.replies[number] for exchange in exchanges], pairs)
    name = judge.name if judge else None
    return Comparison(judge=name, seed=seed, submissions=run.figures, pairs=pairs, notes=run.notes, exchanges=exchanges)


@dataclass
class _Run:
    clients: list[Client]
    figures: list[Figures]
    timeout: float
    tell: Callable[[str, str, float], None]
    notes: list[str] = field(default_factory=list)

    async def converse(self, conversations: Sequence[Conversation], seed: int) -> list[Exchange]:
        """One request at a time and in turns, so that all meet the same machine. All get the same seed."""
        exchanges: list[Exchange] = []
        for done, conversation in enumerate(conversations):
            self.tell("replies", f"conversation {done + 1} of {len(conversations)}", done / len(conversations))
            replies = [await self._ask(client, conversation, seed * 2**20 + done) for client in self.clients]
            exchanges.append(Exchange(conversation=conversation, replies=replies))
            if len(exchanges) == min(_HOPELESS, len(conversations)):
                for number, figures in enumerate(self.figures):
                    if all(exchange.replies[number].error for exchange in exchanges):
                        raise SlipwayError(f"{figures.submission_id} does not answer: {replies[number].error}")
        return exchanges

    async def _ask(self, client: Client, conversation: Conversation, seed: int) -> Reply:
        began = time.monotonic()
        try:
            prediction = (await client.ask(conversation.model_dump(), self.timeout, {"seed": seed})).prediction
        except RequestError as error:
            return Reply(error=str(error))
        seconds = time.monotonic() - began
        return Reply(text=prediction.model_output, seconds=seconds, tokens=prediction.usage.completion_tokens)

    async def judged(self, judge: Judge, exchanges: list[Exchange]) -> list[Pair]:
        outcomes = defaultdict(list)
        for done, exchange in enumerate(exchanges):
            self.tell("judging", f"conversation {done + 1} of {len(exchanges)}", done / len(exchanges))
            try:
                for numbers, outcome in (await judge.judge(exchange)).items():
                    outcomes[numbers].append(outcome)
            except SlipwayError as error:
                self.notes.append(f"Only {done} of {len(exchanges)} conversations were judged. {error}")
                break
        if not outcomes:
            self.notes.append("The judge decided no pair.")
        names = [figures.submission_id for figures in self.figures]
        return [paired(names[b], names[a], outcomes[a, b], len(outcomes)) for a, b in sorted(outcomes)]

    async def measure_models(self) -> None:
        first: list[Score] = []
        for number, (client, figures) in enumerate(zip(self.clients, self.figures, strict=True)):
            self.tell("likelihoods", figures.submission_id, number / len(self.clients))
            try:
                said = await bits_per_byte(client, self.timeout)
                figures.bits_per_byte = said.bits_per_byte if said.whole else None
                asked = ({"text": text, "top_logprobs": _LIKELIEST} for text in PASSAGES)
                scores = [await client.score(request, self.timeout) for request in asked]
            except RequestError as error:
                cause = "its predictor is from an older image" if str(error).startswith("HTTP 400") else error
                self.notes.append(f"{figures.submission_id} lacks some figures: {cause}.")
                continue
            if not number:
                first = scores
                continue
            # Equal ids for all these texts show a shared tokenizer. Windows may cut some of them differently.
            alike = [(a, b) for a, b in zip(first, scores, strict=False) if a.characters == b.characters]
            if alike and all(a.ids == b.ids for a, b in alike):
                ours, theirs = ([place for pair in alike for place in pair[side].top_logprobs] for side in (0, 1))
                figures.top1_agreement, figures.kl_divergence = agreement(ours, theirs), divergence(ours, theirs)

    def sum_up(self, figures: Figures, replies: list[Reply], pairs: list[Pair]) -> None:
        name, good = figures.submission_id, [reply for reply in replies if reply.text is not None]
        if errors := [reply.error for reply in replies if reply.error]:
            self.notes.append(
                f"{name} failed {len(errors)} of {len(replies)} requests, which are left out: {errors[0]}"
            )
        seconds, scores = [r.seconds for r in good], [r.score for r in good if r.score is not None]
        rates = [
            p.win_rate if p.challenger == name else 1 - p.win_rate for p in pairs if name in (p.challenger, p.against)
        ]
        figures.failures = len(errors)
        figures.score, figures.win_rate = (fmean(values) if values else None for values in (scores, rates))
        figures.characters = fmean(len((reply.text or "").strip()) for reply in good)
        figures.p50, figures.p90 = percentile(seconds, 50), percentile(seconds, 90)
        figures.tokens_per_second = sum(reply.tokens for reply in good) / sum(seconds)


def paired(challenger: str, against: str, outcomes: Sequence[float], pairs: int = 1) -> Pair:
    low, high = win_interval(outcomes, pairs)
    winner = challenger if low > 0.5 else against if high < 0.5 else None
    figures = {"judged": len(outcomes), "win_rate": fmean(outcomes), "low": low, "high": high}
    return Pair.model_validate({"challenger": challenger, "against": against, "winner": winner, **figures})
