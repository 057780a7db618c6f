"""The words of a verdict: each figure beside its budget, where the time went, and what to change."""

import math
from collections import Counter
from dataclasses import dataclass

from checks import rules
from checks.results import (
    Attempt,
    Result,
    bits_per_token,
    failures_by_kind,
    latencies,
    percentile,
    pooled,
    rank_of,
    streamed,
    time_split,
)
from submission.settings.gate import Gate
from submission.spec import GenerationParams

# A phase with less of the time than this is not worth a change.
_WORTH_CHANGING = 0.15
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
    finding: str
    advice: tuple[str, ...]


def seconds(value: float) -> str:
    return "0 s" if value < 0.0005 else f"{value:.3f} s" if value < 0.1 else f"{value:.2f} s"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def kind_name(kind: str) -> str:
    return kind.replace("_", " ").replace("http", "HTTP")


def split_text(split: dict[str, float]) -> str:
    return ", ".join(f"{phase} {seconds(value)}" for phase, value in split.items())


def errors(gate: Gate, params: GenerationParams, attempt: list[Result], everything: list[Result]) -> Problem:
    failed = [result for result in everything if result.is_error]
    parts = [
        f"{kind_name(kind)} ×{count} ({_commonest_detail(failed, kind, gate)})"
        for kind, count in failures_by_kind(failed).items()
    ]
    allowed = f"{gate.allowed_errors} in {gate.requests}" if gate.allowed_errors else "none"
    finding = f"{len(failed)} of {counted(len(everything), 'request')} failed, and the budget allows {allowed}"
    kinds = failures_by_kind(result for result in attempt if result.is_error)
    remedies = [_remedy(kind, _commonest_detail(attempt, kind, gate), params) for kind in kinds]
    return Problem(f"{finding}: {'; '.join(parts)}.", tuple(remedies))


def slowness(gate: Gate, params: GenerationParams, results: list[Result], missed: dict[str, float]) -> Problem:
    figures = [f"{name} is {_beside(value, gate.latency[name])}" for name, value in missed.items()]
    finding = f"Too slow: {'; '.join(figures)} ({counted(len(latencies(results)), 'reply', 'replies')})."
    tightest = min(gate.latency[name] for name in missed)
    split = time_split(result for result in results if result.seconds > tightest)
    cut = math.ceil(100 * max(1 - gate.latency[name] / value for name, value in missed.items()))
    where = [f"A slow reply spent: {split_text(split)}."] if split else []
    return Problem(finding, (*where, f"To cut {min(cut, 99)}% of the time, {_knobs(params, split)}."))


def late_start(gate: Gate, params: GenerationParams, missed: dict[str, float]) -> Problem:
    figures = "; ".join(f"{name} is {_beside(value, gate.first_token[name])}" for name, value in missed.items())
    advice = f"Lower max_input_tokens ({params.max_input_tokens}), or add capacity. Reasoning counts as waiting."
    return Problem(f"The first token is too late: {figures} (gate.first_token).", (advice,))


def degeneracy(gate: Gate, params: GenerationParams, results: list[Result]) -> Problem:
    empty, repetitive, replies = rules.degenerate(results)
    counts = [f"{n} {what}" for n, what in ((empty, "empty"), (repetitive, "repeating one token")) if n]
    finding = (
        f"Broken replies: {' and '.join(counts)} of {replies}, "
        f"and the budget is {100 * (gate.max_degenerate_rate or 0):g}%."
    )
    stops = ", ".join(ascii(word) for word in params.stopping_words[:4]) or "none"
    advice = [
        f"Check that the templates are the model's own (`slipway init` chooses them), that a reply does not begin "
        f"with one of stopping_words ({stops}), and that a model which reasons has enough max_output_tokens."
        if empty >= repetitive
        else f"Check the weights and the templates, or raise temperature ({params.temperature:g}) or "
        f"frequency_penalty ({params.frequency_penalty:g})."
    ]
    return Problem(finding, tuple(advice))


def perplexity(gate: Gate, value: float | None) -> Problem:
    figure = "not a finite number" if value is None else f"{value:,.1f}"
    return Problem(
        f"Broken model: its perplexity on the fixed text is {figure}, and the budget is {gate.max_perplexity:g}.",
        ("Check that the weights and the tokenizer belong together. If `profile: none` passes, use a milder profile.",),
    )


def unscored(kind: str, detail: str) -> Problem:
    return Problem(
        f"The perplexity could not be measured: {kind_name(kind)} ({detail}).",
        ("Look at the predictor's log. For a server without a :score route, set gate.max_perplexity to null.",),
    )


def failure_text(gate: Gate, attempts: list[Attempt], problems: list[Problem]) -> str:
    early = len(pooled(attempts)) < gate.requests * gate.attempts
    heading = f"The stress check failed after {counted(len(attempts), 'attempt')}"
    heading += ", cut short once it could not pass." if early else "."
    return "\n".join([heading, *(line for problem in problems for line in (problem.finding, *problem.advice))])


def success_text(gate: Gate, attempts: list[Attempt]) -> str:
    results = pooled(attempts)
    good = latencies(results)
    failed = ", ".join(f"{kind_name(kind)} ×{count}" for kind, count in failures_by_kind(results).items())
    when = f" on attempt {len(attempts)}" if len(attempts) > 1 else ""
    figures = [
        f"{name} {seconds(percentile(good, rank_of(name)))} (budget {budget:g} s)"
        for name, budget in gate.latency.items()
        if good
    ]
    if (score := attempts[-1].perplexity) is not None:
        figures.append(f"perplexity {score:.1f}{_budget(gate.max_perplexity)}")
    first = latencies(streamed(attempts))
    figures += [
        f"first token {name} {seconds(percentile(first, rank_of(name)))} (budget {budget:g} s)"
        for name, budget in gate.first_token.items()
        if first
    ]
    facts = ", ".join([counted(len(results), "request"), failed or "no failures", *figures])
    split = time_split(results)
    spent = [f"A reply spent: {split_text(split)}."] if split else []
    return "\n".join([f"The stress check passed{when}: {facts}.", *_quality(gate, attempts), *spent])


def _quality(gate: Gate, attempts: list[Attempt]) -> list[str]:
    figures = []
    if (quality := attempts[-1].quality) and quality.bits_per_byte is not None:
        figures.append(f"{quality.bits_per_byte:.3f} bits for each byte{_budget(gate.rule('max_bits_per_byte'))}")
        figures += [f"against {quality.before:.3f} in the version before"] if quality.before else []
    if (budget := gate.rule("max_reply_bits")) and (bits := bits_per_token(pooled(attempts))) is not None:
        figures.append(f"{bits:.1f} bits for each token of its replies{_budget(budget)}")
    return [f"The model needs {', '.join(figures)}."] if figures else []


def _budget(value: float | None) -> str:
    return "" if value is None else f" (budget {value:g})"


def _beside(value: float, budget: float) -> str:
    """With as many digits as it takes to show that the two differ."""
    figure = seconds(value) if float(seconds(value)[:-2]) > budget else f"{value:.6g} s"
    return f"{figure}, over its budget of {budget:g} s"


def _commonest_detail(results: list[Result], kind: str, gate: Gate) -> str:
    detail = Counter(result.detail for result in results if result.failure == kind).most_common(1)[0][0]
    return detail.replace("in time", f"within {gate.timeout:g} s") if kind == "timeout" else detail


def _remedy(kind: str, detail: str, params: GenerationParams) -> str:
    if kind == "timeout":
        return f"If the predictor's log shows that it was only slow, {_knobs(params, {})}."
    return _STATUS_REMEDIES.get(detail.partition(":")[0], _REMEDIES[kind])


def _knobs(params: GenerationParams, split: dict[str, float]) -> str:
    """What shortens each phase that matters, the largest first."""
    knobs = {
        "decode": f"lower best_of ({params.best_of}) or max_output_tokens ({params.max_output_tokens})"
        if params.best_of > 1
        else f"lower max_output_tokens ({params.max_output_tokens})",
        "prefill": f"lower max_input_tokens ({params.max_input_tokens})",
        "reward": f"lower reward_max_token_input ({params.reward_max_token_input})",
        "queue": "add capacity or lower the gate's concurrency or rate",
        "other": "run the check nearer to the endpoint",
    }
    total = sum(split.values())
    largest = [phase for phase in sorted(split, key=lambda p: -split[p]) if split[phase] >= _WORTH_CHANGING * total]
    return ", or ".join(knobs[phase] for phase in largest or ("decode", "prefill"))
