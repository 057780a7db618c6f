"""The gate's rules, as pure functions of results."""

import re

from checks.results import Result, latencies, percentile, rank_of
from submission.settings.gate import Gate

_RUN = re.compile(r"(.{1,24}?)\1{3,}")
_SHORTEST_LOOP = 8


def is_repetitive(reply: str, share: float = 0.8) -> bool:
    """Whether one short piece, said four times or more in a row, makes up that share of the reply."""
    text = "".join(reply[:1000].split())
    longest = max((len(run[0]) for run in _RUN.finditer(text)), default=0)
    return longest >= max(_SHORTEST_LOOP, share * len(text))


def too_many_errors(gate: Gate, attempt: list[Result]) -> bool:
    """Judged on one attempt, so that the next can outlive a passing fault."""
    return sum(result.is_error for result in attempt) > gate.allowed_errors


def missed_budgets(gate: Gate, results: list[Result], still_to_come: int = 0) -> dict[str, float]:
    """The percentiles that are over budget, even if `still_to_come` more replies took no time at all."""
    return over_budget(gate.latency, latencies(results) + [0.0] * still_to_come)


def over_budget(budgets: dict[str, float], values: list[float]) -> dict[str, float]:
    found = {name: percentile(values, rank_of(name)) for name in budgets} if values else {}
    return {name: value for name, value in found.items() if value > budgets[name]}


def degenerate(results: list[Result]) -> tuple[int, int, int]:
    """How many replies were empty, how many repeated one token, and how many there were."""
    replies = [result for result in results if not result.is_error]
    return sum(r.failure == "empty_reply" for r in replies), sum(r.repetitive for r in replies), len(replies)


def too_degenerate(gate: Gate, results: list[Result], still_to_come: int = 0) -> bool:
    """Whether too many replies are empty or repetitive, even if `still_to_come` more were sound."""
    empty, repetitive, replies = degenerate(results)
    if gate.max_degenerate_rate is None or not replies:
        return False
    return (empty + repetitive) / (replies + still_to_come) > gate.max_degenerate_rate


def hopeless(gate: Gate, results: list[Result], still_to_come: int) -> bool:
    """Whether the gate fails however well the requests that it may still send, in all its attempts, turn out.

    Looking only to the end of one attempt would stop at the slow replies and then pool them with the next attempt's,
    which skews the percentiles.
    """
    return bool(missed_budgets(gate, results, still_to_come)) or too_degenerate(gate, results, still_to_come)
