"""The comparison's main loop: collect each submission's replies, have them judged, and compute the metrics."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from statistics import fmean

from checks.client import HttpEndpoint, PredictorClient, RequestError
from checks.compare.judges import PairwiseJudge
from checks.compare.results import ComparisonResult, ConversationReplies, PairResult, SubmissionMetrics, SubmissionReply
from checks.compare.statistics import kl_divergence, top1_agreement, win_rate_interval
from checks.responses import ScoreBody
from checks.scoring_texts import PASSAGES
from checks.stress.model_quality import score_dialogues
from checks.stress.results import percentile
from submission.errors import SlipwayError
from submission.prompts.prompt import Conversation

_TOP_LOGPROBS = 512
# The comparison is abandoned if a submission fails this many requests before its first reply.
_MAX_INITIAL_FAILURES = 3


@dataclass(frozen=True)
class ComparedSubmission:
    endpoint: HttpEndpoint
    # Only the fields that identify the submission are set. The comparison fills in the rest.
    metrics: SubmissionMetrics


async def compare(
    submissions: Sequence[ComparedSubmission],
    conversations: Sequence[Conversation],
    judge_context: AbstractAsyncContextManager[PairwiseJudge | None],
    *,
    seed: int,
    timeout: float,
    on_progress: Callable[[str, str, float], None] = lambda *_: None,
) -> ComparisonResult:
    """Compares the submissions. `on_progress` gets a stage name, a message and the fraction that is done."""
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(PredictorClient(each.endpoint)) for each in submissions]
        run = _ComparisonRun(clients, [each.metrics.model_copy() for each in submissions], timeout, on_progress)
        judge = await stack.enter_async_context(judge_context)
        exchanges = await run.collect_replies(conversations, seed)
        pairs = await run.judge_replies(judge, exchanges) if judge else []
        await run.measure_models()
    for index, metrics in enumerate(run.metrics):
        run.add_reply_metrics(metrics, [exchange.replies[index] for exchange in exchanges], pairs)
    name = judge.name if judge else None
    return ComparisonResult(
        judge=name, seed=seed, submissions=run.metrics, pairs=pairs, notes=run.notes, exchanges=exchanges
    )


@dataclass
class _ComparisonRun:
    clients: list[PredictorClient]
    metrics: list[SubmissionMetrics]
    timeout: float
    on_progress: Callable[[str, str, float], None]
    notes: list[str] = field(default_factory=list)

    async def collect_replies(self, conversations: Sequence[Conversation], seed: int) -> list[ConversationReplies]:
        """Sends one request at a time, to each submission in turn, so that all see the same load and the same seed."""
        exchanges: list[ConversationReplies] = []
        for done, conversation in enumerate(conversations):
            self.on_progress("replies", f"conversation {done + 1} of {len(conversations)}", done / len(conversations))
            replies = [await self._request_reply(client, conversation, seed * 2**20 + done) for client in self.clients]
            exchanges.append(ConversationReplies(conversation=conversation, replies=replies))
            if len(exchanges) == min(_MAX_INITIAL_FAILURES, len(conversations)):
                for index, metrics in enumerate(self.metrics):
                    if all(exchange.replies[index].error for exchange in exchanges):
                        raise SlipwayError(f"{metrics.submission_id} does not answer: {replies[index].error}")
        return exchanges

    async def _request_reply(self, client: PredictorClient, conversation: Conversation, seed: int) -> SubmissionReply:
        began = time.monotonic()
        try:
            prediction = (await client.predict(conversation.model_dump(), self.timeout, {"seed": seed})).prediction
        except RequestError as error:
            return SubmissionReply(error=str(error))
        seconds = time.monotonic() - began
        return SubmissionReply(text=prediction.model_output, seconds=seconds, tokens=prediction.usage.completion_tokens)

    async def judge_replies(self, judge: PairwiseJudge, exchanges: list[ConversationReplies]) -> list[PairResult]:
        outcomes = defaultdict(list)
        for done, exchange in enumerate(exchanges):
            self.on_progress("judging", f"conversation {done + 1} of {len(exchanges)}", done / len(exchanges))
            try:
                for indexes, outcome in (await judge.judge(exchange)).items():
                    outcomes[indexes].append(outcome)
            except SlipwayError as error:
                self.notes.append(f"Only {done} of {len(exchanges)} conversations were judged. {error}")
                break
        if not outcomes:
            self.notes.append("The judge decided no pair.")
        names = [metrics.submission_id for metrics in self.metrics]
        return [pair_result(names[b], names[a], outcomes[a, b], len(outcomes)) for a, b in sorted(outcomes)]

    async def measure_models(self) -> None:
        """Measures each model's bits per byte, and how far its token probabilities are from the first model's."""
        baseline: list[ScoreBody] = []
        for index, (client, metrics) in enumerate(zip(self.clients, self.metrics, strict=True)):
            self.on_progress("likelihoods", metrics.submission_id, index / len(self.clients))
            try:
                metrics.bits_per_byte = (await score_dialogues(client, self.timeout)).bits_per_byte_if_whole
                requests = ({"text": text, "top_logprobs": _TOP_LOGPROBS} for text in PASSAGES)
                scores = [await client.score(request, self.timeout) for request in requests]
            except RequestError as error:
                cause = "its predictor is from an older image" if error.status == 400 else error
                self.notes.append(f"{metrics.submission_id} lacks some figures: {cause}.")
                continue
            if not index:
                baseline = scores
                continue
            # Texts that were truncated to different lengths are skipped. Equal ids in the rest show a shared tokenizer.
            comparable = [(a, b) for a, b in zip(baseline, scores, strict=False) if a.characters == b.characters]
            if comparable and all(a.ids == b.ids for a, b in comparable):
                first, other = ([top for pair in comparable for top in pair[side].top_logprobs] for side in (0, 1))
                metrics.top1_agreement = top1_agreement(first, other)
                metrics.kl_divergence = kl_divergence(first, other)

    def add_reply_metrics(
        self, metrics: SubmissionMetrics, replies: list[SubmissionReply], pairs: list[PairResult]
    ) -> None:
        name, good = metrics.submission_id, [reply for reply in replies if reply.text is not None]
        if errors := [reply.error for reply in replies if reply.error]:
            failed = f"{len(errors)} of {len(replies)} requests"
            self.notes.append(f"{name} failed {failed}, which are left out: {errors[0]}")
        seconds, scores = [r.seconds for r in good], [r.score for r in good if r.score is not None]
        rates = [pair.win_rate for pair in pairs if pair.challenger == name]
        rates += [1 - pair.win_rate for pair in pairs if pair.against == name]
        metrics.failures = len(errors)
        metrics.score, metrics.win_rate = (fmean(values) if values else None for values in (scores, rates))
        metrics.characters = fmean(len((reply.text or "").strip()) for reply in good)
        metrics.p50, metrics.p90 = percentile(seconds, 50), percentile(seconds, 90)
        metrics.tokens_per_second = sum(reply.tokens for reply in good) / sum(seconds)


def pair_result(challenger: str, against: str, outcomes: Sequence[float], pair_count: int = 1) -> PairResult:
    low, high = win_rate_interval(outcomes, pair_count)
    winner = challenger if low > 0.5 else against if high < 0.5 else None
    count, rate = len(outcomes), fmean(outcomes)
    return PairResult(
        challenger=challenger, against=against, judged=count, win_rate=rate, low=low, high=high, winner=winner
    )
