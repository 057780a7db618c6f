"""The text of the stress check's verdict: each measurement with its budget, where the time went, and what to change."""

import math
from collections import Counter
from dataclasses import dataclass

from checks.stress import rules
from checks.stress.results import (
    Attempt,
    RequestResult,
    all_results,
    all_streamed_results,
    bits_per_token,
    failures_by_kind,
    latencies,
    percentiles,
    time_split,
)
from submission.settings.gate import Gate
from submission.spec import GenerationParams

# Advice is given only for phases that take at least this share of the time.
_MIN_PHASE_SHARE = 0.15
_REMEDIES = {
    "connection": "Look at the predictor's log for a crash, or for a lack of memory.",
    "http_status": "Look at the predictor's log for the cause.",
    "wrong_shape": "Check that the serving image is Slipway's, and that no proxy rewrites its replies.",
    "wrong_revision": "Another version answers at this address: let its rollout end, and run `up` again.",
}
_KEY_REMEDY = "Check that the API key is the one that the predictor was started with."
_STATUS_REMEDIES = {
    "HTTP 401": _KEY_REMEDY,
    "HTTP 403": _KEY_REMEDY,
    "HTTP 429": "The predictor's queue is full: lower gate.concurrency or gate.rate, give it more capacity, or raise "
    "serving.max_queue and serving.drain_seconds.",
}


@dataclass(frozen=True)
class Problem:
    """One reason why the check failed, and what the user can do about it."""

    finding: str
    advice: tuple[str, ...]


def format_seconds(value: float) -> str:
    return "0 s" if value < 0.0005 else f"{value:.3f} s" if value < 0.1 else f"{value:.2f} s"


def plural(count: int, noun: str, plural_noun: str = "") -> str:
    return f"{count} {noun if count == 1 else plural_noun or noun + 's'}"


def format_failure_kind(kind: str) -> str:
    return kind.replace("_", " ").replace("http", "HTTP")


def format_time_split(split: dict[str, float]) -> str:
    return ", ".join(f"{phase} {format_seconds(value)}" for phase, value in split.items())


def error_rate_problem(
    gate: Gate, params: GenerationParams, attempt: list[RequestResult], all_attempts: list[RequestResult]
) -> Problem:
    failed = [result for result in all_attempts if result.is_error]
    parts = [
        f"{format_failure_kind(kind)} ×{count} ({_most_common_detail(failed, kind, gate)})"
        for kind, count in failures_by_kind(failed).items()
    ]
    allowed = f"{gate.allowed_errors} in {gate.requests}" if gate.allowed_errors else "none"
    finding = f"{len(failed)} of {plural(len(all_attempts), 'request')} failed, and the budget allows {allowed}"
    kinds = failures_by_kind(result for result in attempt if result.is_error)
    remedies = [_remedy(kind, _most_common_detail(attempt, kind, gate), params) for kind in kinds]
    return Problem(f"{finding}: {'; '.join(parts)}.", tuple(remedies))


def latency_problem(
    gate: Gate, params: GenerationParams, results: list[RequestResult], missed: dict[str, float]
) -> Problem:
    values = [f"{name} is {_format_overrun(value, gate.latency[name])}" for name, value in missed.items()]
    finding = f"Too slow: {'; '.join(values)} ({plural(len(latencies(results)), 'reply', 'replies')})."
    tightest = min(gate.latency[name] for name in missed)
    split = time_split(result for result in results if result.seconds > tightest)
    percent = math.ceil(100 * max(1 - gate.latency[name] / value for name, value in missed.items()))
    breakdown = [f"A slow reply spent: {format_time_split(split)}."] if split else []
    return Problem(finding, (*breakdown, f"To cut {min(percent, 99)}% of the time, {_speedup_advice(params, split)}."))


def first_token_problem(gate: Gate, params: GenerationParams, missed: dict[str, float]) -> Problem:
    values = "; ".join(f"{name} is {_format_overrun(value, gate.first_token[name])}" for name, value in missed.items())
    advice = f"Lower max_input_tokens ({params.max_input_tokens}), or add capacity. A model's reasoning delays it too."
    return Problem(f"The first token is too late: {values} (gate.first_token).", (advice,))


def degenerate_replies_problem(gate: Gate, params: GenerationParams, results: list[RequestResult]) -> Problem:
    empty, repetitive, replies = rules.count_degenerate(results)
    counts = [f"{n} {what}" for n, what in ((empty, "empty"), (repetitive, "repeating one token")) if n]
    finding = (
        f"Broken replies: {' and '.join(counts)} of {replies}, "
        f"and the budget is {100 * (gate.max_degenerate_rate or 0):g}%."
    )
    stops = ", ".join(ascii(word) for word in params.stopping_words[:4]) or "none"
    advice = (
        f"Check that the templates are the model's own (`slipway init` chooses them), that a reply does not begin "
        f"with one of stopping_words ({stops}), and that a model which reasons has enough max_output_tokens."
        if empty >= repetitive
        else f"Check the weights and the templates, or raise temperature ({params.temperature:g}) or "
        f"frequency_penalty ({params.frequency_penalty:g})."
    )
    return Problem(finding, (advice,))


def failure_text(gate: Gate, attempts: list[Attempt], problems: list[Problem]) -> str:
    early = len(all_results(attempts)) < gate.requests * gate.attempts
    heading = f"The stress check failed after {plural(len(attempts), 'attempt')}"
    heading += ", cut short once it could not pass." if early else "."
    return "\n".join([heading, *(line for problem in problems for line in (problem.finding, *problem.advice))])


def success_text(gate: Gate, attempts: list[Attempt]) -> str:
    results = all_results(attempts)
    failed = ", ".join(f"{format_failure_kind(kind)} ×{count}" for kind, count in failures_by_kind(results).items())
    when = f" on attempt {len(attempts)}" if len(attempts) > 1 else ""
    values = _format_percentiles(results, gate.latency)
    if (score := attempts[-1].perplexity) is not None:
        values.append(f"perplexity {score:.1f}{_budget_suffix(gate.max_perplexity)}")
    values += [f"first token {text}" for text in _format_percentiles(all_streamed_results(attempts), gate.first_token)]
    facts = ", ".join([plural(len(results), "request"), failed or "no failures", *values])
    split = time_split(results)
    breakdown = [f"A reply spent: {format_time_split(split)}."] if split else []
    return "\n".join([f"The stress check passed{when}: {facts}.", *_quality_lines(gate, attempts), *breakdown])


def _format_percentiles(results: list[RequestResult], budgets: dict[str, float]) -> list[str]:
    measured = percentiles(results, budgets)
    return [f"{name} {format_seconds(value)} (budget {budgets[name]:g} s)" for name, value in measured.items()]


def _quality_lines(gate: Gate, attempts: list[Attempt]) -> list[str]:
    values = []
    if (quality := attempts[-1].quality) and quality.bits_per_byte is not None:
        suffix = _budget_suffix(gate.quality_budget("max_bits_per_byte"))
        values.append(f"{quality.bits_per_byte:.3f} bits for each byte{suffix}")
        values += [f"against {quality.before:.3f} in the version before"] if quality.before else []
    budget, bits = gate.quality_budget("max_reply_bits"), bits_per_token(all_results(attempts))
    if budget and bits is not None:
        values.append(f"{bits:.1f} bits for each token of its replies{_budget_suffix(budget)}")
    return [f"The model needs {', '.join(values)}."] if values else []


def _budget_suffix(value: float | None) -> str:
    return "" if value is None else f" (budget {value:g})"


def _format_overrun(value: float, budget: float) -> str:
    """Formats a latency and its budget, with enough digits to show that they differ."""
    shown = format_seconds(value) if float(format_seconds(value)[:-2]) > budget else f"{value:.6g} s"
    return f"{shown}, over its budget of {budget:g} s"


def _most_common_detail(results: list[RequestResult], kind: str, gate: Gate) -> str:
    detail = Counter(result.detail for result in results if result.failure == kind).most_common(1)[0][0]
    return detail.replace("in time", f"within {gate.timeout:g} s") if kind == "timeout" else detail


def _remedy(kind: str, detail: str, params: GenerationParams) -> str:
    if kind == "timeout":
        return f"If the predictor's log shows that it was only slow, {_speedup_advice(params, {})}."
    return _STATUS_REMEDIES.get(detail.partition(":")[0], _REMEDIES[kind])


def _speedup_advice(params: GenerationParams, split: dict[str, float]) -> str:
    """Names the settings that shorten each significant phase, starting with the longest phase."""
    best_of = f"best_of ({params.best_of}) or " if params.best_of > 1 else ""
    advice = {
        "decode": f"lower {best_of}max_output_tokens ({params.max_output_tokens})",
        "prefill": f"lower max_input_tokens ({params.max_input_tokens})",
        "reward": f"lower reward_max_token_input ({params.reward_max_token_input})",
        "queue": "add capacity or lower the gate's concurrency or rate",
        "other": "run the check nearer to the endpoint",
    }
    total = sum(split.values())
    largest = [phase for phase in sorted(split, key=lambda p: -split[p]) if split[phase] >= _MIN_PHASE_SHARE * total]
    return ", or ".join(advice[phase] for phase in largest or ("decode", "prefill"))
