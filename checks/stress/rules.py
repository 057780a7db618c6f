"""The stress check's pass and fail rules for errors, latency and degenerate replies, as pure functions."""

import re

from checks.stress.results import RequestResult, percentiles
from submission.settings.gate import Gate

_REPEATED_FRAGMENT = re.compile(r"(.{1,24}?)\1{3,}")
_MIN_REPEATED_CHARACTERS = 8


def is_repetitive(reply: str, share: float = 0.8) -> bool:
    """Returns True if one short fragment, repeated four or more times in a row, makes up `share` of the reply."""
    text = "".join(reply[:1000].split())
    longest = max((len(run[0]) for run in _REPEATED_FRAGMENT.finditer(text)), default=0)
    return longest >= max(_MIN_REPEATED_CHARACTERS, share * len(text))


def too_many_errors(gate: Gate, attempt: list[RequestResult]) -> bool:
    """Counts the errors of one attempt only, so that a later attempt can pass after a transient fault."""
    return sum(result.is_error for result in attempt) > gate.allowed_errors


def missed_budgets(budgets: dict[str, float], results: list[RequestResult], remaining: int = 0) -> dict[str, float]:
    """Returns the percentiles that are over budget even if `remaining` more requests took no time at all."""
    measured = percentiles(results + [RequestResult(seconds=0)] * remaining, budgets)
    return {name: value for name, value in measured.items() if value > budgets[name]}


def count_degenerate(results: list[RequestResult]) -> tuple[int, int, int]:
    """Returns the numbers of empty replies, of repetitive replies, and of all replies."""
    replies = [result for result in results if not result.is_error]
    return sum(r.failure == "empty_reply" for r in replies), sum(r.repetitive for r in replies), len(replies)


def too_many_degenerate(gate: Gate, results: list[RequestResult], remaining: int = 0) -> bool:
    """Returns True if too many replies are empty or repetitive, even if `remaining` more were good."""
    empty, repetitive, replies = count_degenerate(results)
    if gate.max_degenerate_rate is None or not replies:
        return False
    return (empty + repetitive) / (replies + remaining) > gate.max_degenerate_rate


def cannot_pass(gate: Gate, results: list[RequestResult], remaining: int) -> bool:
    """Returns True if the check must fail however well the `remaining` requests of all its attempts go.

    If `remaining` covered only one attempt, that attempt would stop right after its slow replies. Attempts are pooled,
    so slow replies would then be overrepresented in the percentiles.
    """
    return bool(missed_budgets(gate.latency, results, remaining)) or too_many_degenerate(gate, results, remaining)
