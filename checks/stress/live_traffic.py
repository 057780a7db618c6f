"""The stress check's error and latency budgets, applied to a router's counts of real traffic."""

import math
from collections.abc import Mapping

from checks.stress.results import percentile_rank
from submission.settings.gate import Gate

_TOO_MANY_REQUESTS = 429


def failed_requests(statuses: Mapping[int, int]) -> int:
    return sum(count for status, count in statuses.items() if status >= 500 or status == _TOO_MANY_REQUESTS)


def judged_requests(statuses: Mapping[int, int]) -> int:
    """Counts the requests that say something about the model, which client errors (4xx other than 429) do not."""
    return failed_requests(statuses) + statuses.get(200, 0)


def live_traffic_problems(gate: Gate, statuses: Mapping[int, int], buckets: Mapping[float, int]) -> list[str]:
    """Describes each missed budget.

    `statuses` counts requests by HTTP status, and `buckets` is the cumulative histogram of their seconds.
    """
    failed, total, problems = failed_requests(statuses), judged_requests(statuses), []
    if failed > gate.max_error_rate * total:
        problems.append(
            f"{failed} of its {total} real requests failed or were turned away, and the budget is "
            f"{100 * gate.max_error_rate:g}% (gate.max_error_rate)."
        )
    replies = buckets.get(math.inf, 0)
    for name, budget in gate.latency.items():
        # Only a bucket whose bound is at or above the budget can show that the budget was missed.
        bound = min((bound for bound in buckets if bound >= budget), default=math.inf)
        slow = replies - buckets.get(bound, 0)
        if 100 * slow > (100 - percentile_rank(name)) * replies:
            problems.append(
                f"{slow} of its {replies} real replies took more than {bound:g} s, "
                f"and the budget for {name} is {budget:g} s."
            )
    return problems
