"""The gate's error and latency budgets, applied to what a predictor has counted of real requests."""

import math
from collections.abc import Mapping

from checks.results import rank_of
from submission.settings.gate import Gate

_TURNED_AWAY = 429


def live_problems(gate: Gate, statuses: Mapping[int, int], within: Mapping[float, int]) -> list[str]:
    """`within` counts the replies that took at most each number of seconds. A client's own mistakes do not count."""
    failed = sum(count for status, count in statuses.items() if status >= 500 or status == _TURNED_AWAY)
    total, problems = failed + statuses.get(200, 0), []
    if failed > gate.max_error_rate * total:
        problems.append(
            f"{failed} of its {total} real requests failed or were turned away, and the budget is "
            f"{100 * gate.max_error_rate:g}% (gate.max_error_rate)."
        )
    replies = within.get(math.inf, 0)
    for name, budget in gate.latency.items():
        # Only a bound at or above the budget can show that it was missed.
        bound = min((bound for bound in within if bound >= budget), default=math.inf)
        slow = replies - within.get(bound, 0)
        if 100 * slow > (100 - rank_of(name)) * replies:
            problems.append(
                f"{slow} of its {replies} real replies took more than {bound:g} s, "
                f"and the budget for {name} is {budget:g} s."
            )
    return problems
