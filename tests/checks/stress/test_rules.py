import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks.stress import messages, rules
from checks.stress.load_generator import schedule
from checks.stress.results import Attempt, RequestResult, Verdict, percentile, time_split
from checks.stress.table import format_stress_table
from submission.settings.gate import Gate
from submission.spec import GenerationParams

SLOW = [8.11637830734253, 4.163012742996216, 1.475658655166626, 4.301113843917847, 8.979495525360107]
durations = st.lists(st.floats(0, 100), min_size=1, max_size=30)


def results_taking(*seconds, **more):
    return [RequestResult(seconds=value, **more) for value in seconds]


def summary(results, budgets=None):
    attempt = Attempt(number=1, planned=len(results), seconds=1, results=results)
    verdict = Verdict(
        passed=False, text="", timeout=12, budgets=budgets or {}, time_split=time_split(results), attempts=[attempt]
    )
    return verdict.summary()


def test_the_figures_of_a_known_attempt():
    actual = summary(results_taking(*SLOW))
    assert list(actual["percentiles"]) == [f"p{n}" for n in (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)]
    assert [actual["percentiles"][name] for name in ("p5", "p50", "p70", "p90", "p99")] == pytest.approx(
        [2.013129472732544, 4.301113843917847, 7.353325414657592, 8.634248638153077, 8.944970836639405], rel=1e-15
    )
    assert actual["mean"] == pytest.approx(5.407131814956665, rel=1e-15)


@given(durations, st.floats(0.001, 100))
def test_percentiles_are_numpys(values, rank):
    assert percentile(values, rank) == pytest.approx(numpy.percentile(values, rank), abs=1e-9)


def test_failures_stay_out_of_the_figures():
    actual = summary(
        results_taking(2.0) + results_taking(12, 12, failure="timeout") + results_taking(0.01, failure="empty_reply")
    )
    assert (actual["count"], actual["failures"], actual["mean"]) == (4, 3, 2.0)
    assert actual["failures_by_kind"] == {"timeout": 2, "empty_reply": 1}
    assert set(actual["percentiles"].values()) == {2.0}


@given(durations, durations, st.sampled_from(["p5", "p50", "p90", "p99.9", "p100"]))
def test_cannot_pass_is_never_followed_by_a_pass(so_far, to_come, name):
    gate = Gate(latency={name: 20})
    if rules.cannot_pass(gate, results_taking(*so_far), len(to_come)):
        for sent in range(len(to_come) + 1):
            assert rules.missed_budgets(gate.latency, results_taking(*so_far, *to_come[:sent]))


def test_a_figure_equal_to_its_budget_passes():
    assert not rules.missed_budgets(Gate().latency, results_taking(5.0, 5.0))


def test_a_schedule_is_even():
    assert schedule(4, 2.0) == [0, 0.5, 1.0, 1.5]


@pytest.mark.parametrize("reply", ["the " * 9, "!" * 64, "<unk>" * 8, "的" * 20, "I " + "am " * 30, "ab\n" * 5000])
def test_repetitive_replies(reply):
    assert rules.is_repetitive(reply)


@pytest.mark.parametrize(
    "reply", ["", "...", "Hi", "No, no, no.", "Hahahaha, that is a good one!", "今天天气很好，我们去公园吧。"]
)
def test_ordinary_replies_are_not_repetitive(reply):
    assert not rules.is_repetitive(reply)


def test_empty_and_repetitive_replies_count_together():
    mixed = results_taking(1, 1, 1, failure="empty_reply") + results_taking(1, 1, repetitive=True)
    assert rules.too_many_degenerate(Gate(), mixed)
    assert not rules.too_many_degenerate(Gate(), mixed[1:] + results_taking(1))
    assert not rules.too_many_degenerate(Gate(max_degenerate_rate=None), mixed)


@pytest.mark.parametrize(
    ("phase", "knob"),
    [
        ("decode", "lower best_of (16) or max_output_tokens (64)."),
        ("prefill", "lower max_input_tokens (1024)."),
        ("reward", "lower reward_max_token_input (256)."),
        ("queue", "add capacity or lower the gate's concurrency or rate."),
    ],
)
def test_slowness_names_the_figure_the_budget_and_the_knob_of_the_largest_phase(phase, knob):
    results = [RequestResult(seconds=value, phases={phase: 0.95 * value}) for value in SLOW]
    problem = messages.latency_problem(
        Gate(), GenerationParams(best_of=16), results, rules.missed_budgets(Gate().latency, results)
    )
    assert problem.finding == "Too slow: p90 is 8.63 s, over its budget of 5 s (5 replies)."
    assert f"{phase} 8.12 s" in problem.advice[0]
    assert problem.advice[1] == f"To cut 43% of the time, {knob}"


def test_a_narrow_miss_shows_enough_digits():
    problem = messages.latency_problem(Gate(), GenerationParams(), results_taking(5.001), {"p90": 5.001})
    assert "p90 is 5.001 s, over its budget of 5 s" in problem.finding


def test_the_table_reads_what_pulumi_hands_back():
    actual = summary(
        results_taking(*SLOW, phases={"decode": 1.0}) + results_taking(12, failure="timeout"), {"p90": 5.0}
    )
    actual |= {"count": 6.0, "failures": 1.0, "failures_by_kind": {"timeout": 1.0}, "attempts": 2.0}
    actual["percentiles"] = dict(sorted(actual["percentiles"].items()))
    assert format_stress_table(actual) == [
        "6 requests, 1 failed (timeout ×1), in 2 attempts",
        "          p5  p10  p20  p30  p40  p50  p60  p70  p80  p90  p95  p99",
        "seconds 2.01 2.55 3.63 4.19 4.25 4.30 5.83 7.35 8.29 8.63 8.81 8.94",
        "budget                                                  5",
        "mean 5.41 s: other 4.41 s, decode 1.00 s, queue 0 s, prefill 0 s, reward 0 s",
    ]


def test_a_wide_table_wraps_and_an_empty_one_says_so():
    lines = format_stress_table(summary(results_taking(*SLOW), {f"p99.{digit}": 9 for digit in range(1, 10)}))
    assert max(map(len, lines)) <= 80
    assert "p99.9" in "".join(lines)
    assert format_stress_table(summary(results_taking(12, failure="timeout")))[1] == "no good reply, so no latencies"
