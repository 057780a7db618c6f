"""The stress check: warm up, then measure and judge, until an attempt passes or none could."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from checks import explain, rules
from checks.client import Client, Endpoint, RequestError, run, watched
from checks.conversations import conversations
from checks.explain import Problem
from checks.load import Load
from checks.quality import Assessment, assess
from checks.replies import reply_problems
from checks.results import Attempt, Result, Verdict, latencies, pooled, streamed, time_split
from submission.settings.gate import QUALITY_RULES, Gate
from submission.spec import GenerationParams

__all__ = ["Attempt", "Endpoint", "Verdict", "run_gate"]

_LONGEST_RETRY_AFTER = 30
_PROGRESS_LINES = 10


def _ignore(*_: object) -> None:
    pass


def run_gate(
    endpoint: Endpoint,
    gate: Gate,
    params: GenerationParams,
    on_attempt: Callable[[Attempt], None] = _ignore,
    on_progress: Callable[[str], None] = _ignore,
    on_waiting: Callable[[], None] = _ignore,
    before: float | None = None,
) -> Verdict:
    """Whatever the endpoint does, the outcome is a verdict. Only a callback can end the check with an exception.

    `on_waiting` is called a few times a second, so that it can do so while a request hangs.
    `before` is the `bits_per_byte` of the version that this one is to replace.
    """
    check = _Check(endpoint, gate, params, on_progress, on_waiting, before)
    check.warm_up()
    while True:
        problems = check.attempt()
        on_attempt(check.attempts[-1])
        if not problems or not check.worth_another_attempt():
            return check.verdict(problems)
        on_progress(f"attempt {len(check.attempts)} of {gate.attempts} failed. {problems[0].finding}")
        asked = max(result.retry_after for result in check.attempts[-1].results)
        run(watched(asyncio.sleep(max(gate.pause, min(asked, _LONGEST_RETRY_AFTER))), on_waiting))


@dataclass
class _Check:
    endpoint: Endpoint
    gate: Gate
    params: GenerationParams
    say: Callable[[str], None]
    watch: Callable[[], None]
    before: float | None
    attempts: list[Attempt] = field(default_factory=list)
    assessment: Assessment | None = None
    notes: list[str] = field(default_factory=list)

    def warm_up(self) -> None:
        """Its first error ends it: the attempts will meet the same fault, and count it."""
        if self.gate.warmup:
            self.say(f"warming up with {explain.counted(self.gate.warmup, 'request')}")
            self._send(self.gate.warmup, lambda results: not results[-1].is_error)

    def attempt(self) -> list[Problem]:
        load = self._send(self.gate.requests, self._go_on)
        attempt = Attempt(
            number=len(self.attempts) + 1,
            planned=self.gate.requests,
            seconds=load.seconds,
            results=load.results,
            samples=load.samples,
        )
        self.attempts.append(attempt)
        problems = self._judge(attempt) or self._score(attempt) or self._stream(attempt)
        attempt.problems = [problem.finding for problem in problems]
        return problems

    def worth_another_attempt(self) -> bool:
        left = (self.gate.attempts - len(self.attempts)) * self.gate.requests
        is_broken = self.assessment and self.assessment.problems
        return left > 0 and not is_broken and not rules.hopeless(self.gate, pooled(self.attempts), left)

    def verdict(self, problems: list[Problem]) -> Verdict:
        gate, attempts = self.gate, self.attempts
        text = explain.failure_text(gate, attempts, problems) if problems else explain.success_text(gate, attempts)
        return Verdict(
            passed=not problems,
            text="\n".join([text, *self.notes]),
            rules={name: budget for name in QUALITY_RULES if (budget := gate.rule(name)) is not None},
            notes=self.notes,
            revision=self.endpoint.revision,
            budgets=gate.latency,
            timeout=gate.timeout,
            max_perplexity=gate.max_perplexity,
            time_split=time_split(pooled(attempts)),
            attempts=attempts,
        )

    def _send(self, count: int, go_on: Callable[[list[Result]], bool], streams: bool = False) -> Load:
        """Each attempt starts from the first conversation, so none can pass by missing the one that failed the last."""
        source = conversations(self.gate.conversations, self.params.max_input_tokens)
        return run(watched(Load(self.endpoint, self.gate, source, go_on, streams).send(count), self.watch))

    def _go_on(self, results: list[Result]) -> bool:
        gate, last, done = self.gate, results[-1], len(results)
        if done % math.ceil(gate.requests / _PROGRESS_LINES) == 0:
            outcome = explain.kind_name(last.failure) if last.failure else explain.seconds(last.seconds)
            self.say(f"attempt {len(self.attempts) + 1}, request {done} of {gate.requests}: {outcome}")
        if last.is_error:
            return not rules.too_many_errors(gate, results)
        # Judging sorts every latency, on the loop that times the other requests: do it only after a bad reply.
        if last.failure or last.repetitive or last.seconds > min(gate.latency.values(), default=math.inf):
            left = (gate.attempts - len(self.attempts)) * gate.requests - done
            return not rules.hopeless(gate, pooled(self.attempts) + results, left)
        return True

    def _judge(self, attempt: Attempt) -> list[Problem]:
        gate, everything, problems = self.gate, pooled(self.attempts), []
        if rules.too_many_errors(gate, attempt.results):
            problems.append(explain.errors(gate, self.params, attempt.results, everything))
        if missed := rules.missed_budgets(gate, everything):
            problems.append(explain.slowness(gate, self.params, everything, missed))
        if rules.too_degenerate(gate, everything):
            problems.append(explain.degeneracy(gate, self.params, everything))
        return problems

    def _score(self, attempt: Attempt) -> list[Problem]:
        """The model comes before its replies, so that the sampling is not blamed for what the weights do."""
        gate = self.gate
        if self.assessment is None and (gate.max_perplexity is not None or gate.has_newer_rules):
            self.say("measuring the model's quality")
            try:
                self.assessment = run(watched(self._assess(), self.watch))
            except RequestError as error:
                return [explain.unscored(error.kind, str(error))]
            self.notes += self.assessment.notes
        if not (found := self.assessment):
            return []
        attempt.perplexity, attempt.quality = found.perplexity, found.quality
        return found.problems or reply_problems(gate, self.params, pooled(self.attempts))

    async def _assess(self) -> Assessment:
        async with Client(self.endpoint) as client:
            return await assess(client, self.gate, self.before)

    def _stream(self, attempt: Attempt) -> list[Problem]:
        gate = self.gate
        if not gate.first_token:
            return []
        if self.params.best_of > 1 and self.params.temperature:
            self.notes.append(
                f"Note: with best_of {self.params.best_of} nothing streams, so first_token is not judged."
            )
            return []
        if all(result.bits is None for result in attempt.results):
            self.notes.append(
                "Note: the predictor is from an older image and does not stream, so first_token is not judged."
            )
            return []
        self.say("timing the first token")
        attempt.streamed = self._send(gate.requests, lambda done: not rules.too_many_errors(gate, done), True).results
        if rules.too_many_errors(gate, attempt.streamed):
            return [explain.errors(gate, self.params, attempt.streamed, streamed(self.attempts))]
        missed = rules.over_budget(gate.first_token, latencies(streamed(self.attempts)))
        return [explain.late_start(gate, self.params, missed)] if missed else []
