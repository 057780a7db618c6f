"""The stress check's main loop: warm up, then send and judge attempts until one passes or none could."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from checks.client import HttpEndpoint, PredictorClient, RequestError, await_with_polling, run_coroutine
from checks.conversations import cycle_conversations
from checks.stress import messages, rules
from checks.stress.load_generator import LoadGenerator
from checks.stress.messages import Problem
from checks.stress.model_quality import ModelAssessment, assess_model
from checks.stress.reply_quality import reply_problems
from checks.stress.results import Attempt, Note, RequestResult, Verdict, all_results, all_streamed_results, time_split
from submission.settings.gate import QUALITY_RULES, Gate
from submission.spec import GenerationParams

_MAX_RETRY_AFTER_SECONDS = 30
_PROGRESS_LINES = 10
_NO_STREAMING_NOTE = Note("the predictor is from an older image and does not stream, so first_token is not judged.")
_NO_SCORE_ADVICE = "Look at the predictor's log. For a server without a :score route, set gate.max_perplexity to null."


def run_gate(
    endpoint: HttpEndpoint,
    gate: Gate,
    params: GenerationParams,
    on_attempt: Callable[[Attempt], None] = lambda _: None,
    on_progress: Callable[[str], None] = lambda _: None,
    on_waiting: Callable[[], None] = lambda: None,
    before: float | None = None,
) -> Verdict:
    """Runs the stress check. Any behaviour of the endpoint gives a verdict; only a callback can raise.

    `on_waiting` is called a few times a second, so that it can interrupt a request that hangs.
    `before` is the `bits_per_byte` of the version that this one is to replace.
    """
    check = _StressCheck(endpoint, gate, params, on_progress, on_waiting, before)
    check.warm_up()
    while True:
        problems = check.run_attempt()
        on_attempt(check.attempts[-1])
        if not problems or not check.should_retry():
            return check.verdict(problems)
        on_progress(f"attempt {len(check.attempts)} of {gate.attempts} failed. {problems[0].finding}")
        retry_after = max(result.retry_after for result in check.attempts[-1].results)
        pause = max(gate.pause, min(retry_after, _MAX_RETRY_AFTER_SECONDS))
        run_coroutine(await_with_polling(asyncio.sleep(pause), on_waiting))


@dataclass
class _StressCheck:
    endpoint: HttpEndpoint
    gate: Gate
    params: GenerationParams
    on_progress: Callable[[str], None]
    on_waiting: Callable[[], None]
    previous_bits: float | None
    attempts: list[Attempt] = field(default_factory=list)
    assessment: ModelAssessment | None = None
    notes: list[Note] = field(default_factory=list)

    def warm_up(self) -> None:
        """Sends unmeasured requests. It stops at the first error, which the attempts will meet again and count."""
        if self.gate.warmup:
            self.on_progress(f"warming up with {messages.plural(self.gate.warmup, 'request')}")
            self._send(self.gate.warmup, lambda results: not results[-1].is_error)

    def run_attempt(self) -> list[Problem]:
        load = self._send(self.gate.requests, self._should_continue)
        attempt = Attempt(
            number=len(self.attempts) + 1,
            planned=self.gate.requests,
            seconds=load.seconds,
            results=load.results,
            samples=load.samples,
        )
        self.attempts.append(attempt)
        problems = self._check_load(attempt) or self._check_quality(attempt) or self._check_first_token(attempt)
        attempt.problems = [problem.finding for problem in problems]
        return problems

    def should_retry(self) -> bool:
        remaining = (self.gate.attempts - len(self.attempts)) * self.gate.requests
        if remaining <= 0 or (self.assessment and self.assessment.problems):
            return False
        return not rules.cannot_pass(self.gate, all_results(self.attempts), remaining)

    def verdict(self, problems: list[Problem]) -> Verdict:
        gate, attempts = self.gate, self.attempts
        text = messages.failure_text(gate, attempts, problems) if problems else messages.success_text(gate, attempts)
        return Verdict(
            passed=not problems,
            text="\n".join([text, *map(str, self.notes)]),
            rules={name: budget for name in QUALITY_RULES if (budget := gate.quality_budget(name)) is not None},
            notes=list(map(str, self.notes)),
            conclusion=text,
            remarks=self.notes,
            revision=self.endpoint.revision,
            budgets=gate.latency,
            timeout=gate.timeout,
            max_perplexity=gate.max_perplexity,
            time_split=time_split(all_results(attempts)),
            attempts=attempts,
        )

    def _send(
        self, count: int, should_continue: Callable[[list[RequestResult]], bool], stream: bool = False
    ) -> LoadGenerator:
        """Sends `count` requests. It always starts at the first conversation, so a retry meets a failing one again."""
        source = cycle_conversations(self.gate.conversations, self.params.max_input_tokens)
        load = LoadGenerator(self.endpoint, self.gate, source, should_continue, stream)
        return run_coroutine(await_with_polling(load.send(count), self.on_waiting))

    def _should_continue(self, results: list[RequestResult]) -> bool:
        gate, last, done = self.gate, results[-1], len(results)
        if done % math.ceil(gate.requests / _PROGRESS_LINES) == 0:
            failure = last.failure and messages.format_failure_kind(last.failure)
            outcome = failure or messages.format_seconds(last.seconds)
            self.on_progress(f"attempt {len(self.attempts) + 1}, request {done} of {gate.requests}: {outcome}")
        if last.is_error:
            return not rules.too_many_errors(gate, results)
        # `cannot_pass` sorts all latencies on the event loop that times the requests, so it runs only after a bad one.
        if last.failure or last.repetitive or last.seconds > min(gate.latency.values(), default=math.inf):
            remaining = (gate.attempts - len(self.attempts)) * gate.requests - done
            return not rules.cannot_pass(gate, all_results(self.attempts) + results, remaining)
        return True

    def _check_load(self, attempt: Attempt) -> list[Problem]:
        gate, results, problems = self.gate, all_results(self.attempts), []
        if rules.too_many_errors(gate, attempt.results):
            problems.append(messages.error_rate_problem(gate, self.params, attempt.results, results))
        if missed := rules.missed_budgets(gate.latency, results):
            problems.append(messages.latency_problem(gate, self.params, results, missed))
        if rules.too_many_degenerate(gate, results):
            problems.append(messages.degenerate_replies_problem(gate, self.params, results))
        return problems

    def _check_quality(self, attempt: Attempt) -> list[Problem]:
        """Checks the model before its replies, so that sampling is not blamed for bad weights."""
        gate = self.gate
        if self.assessment is None and (gate.max_perplexity is not None or gate.has_quality_rules):
            self.on_progress("measuring the model's quality")
            try:
                self.assessment = run_coroutine(await_with_polling(self._assess(), self.on_waiting))
            except RequestError as error:
                finding = f"The perplexity could not be measured: {messages.format_failure_kind(error.kind)} ({error})."
                return [Problem(finding, (_NO_SCORE_ADVICE,))]
            self.notes += self.assessment.notes
        if not (assessment := self.assessment):
            return []
        attempt.perplexity, attempt.quality = assessment.perplexity, assessment.quality
        return assessment.problems or reply_problems(gate, self.params, all_results(self.attempts))

    async def _assess(self) -> ModelAssessment:
        async with PredictorClient(self.endpoint) as client:
            return await assess_model(client, self.gate, self.previous_bits)

    def _check_first_token(self, attempt: Attempt) -> list[Problem]:
        gate = self.gate
        if not gate.first_token:
            return []
        if (best_of := self.params.best_of) > 1 and self.params.temperature:
            self.notes.append(Note(f"with best_of {best_of} nothing streams, so first_token is not judged."))
            return []
        if all(result.bits is None for result in attempt.results):  # a predictor that streams also reports `bits`
            self.notes.append(_NO_STREAMING_NOTE)
            return []
        self.on_progress("timing the first token")
        attempt.streamed = self._send(gate.requests, lambda done: not rules.too_many_errors(gate, done), True).results
        streamed = all_streamed_results(self.attempts)
        if rules.too_many_errors(gate, attempt.streamed):
            return [messages.error_rate_problem(gate, self.params, attempt.streamed, streamed)]
        missed = rules.missed_budgets(gate.first_token, streamed)
        return [messages.first_token_problem(gate, self.params, missed)] if missed else []
