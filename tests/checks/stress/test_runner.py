"""The stress check over real sockets. The fake predictor may be slower than scripted, so timings are lower bounds."""

import asyncio
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from checks.client import HttpEndpoint
from checks.conversations import cycle_conversations
from checks.scoring_texts import PERPLEXITY_TEXT
from checks.stress.load_generator import LoadGenerator
from checks.stress.results import Verdict
from checks.stress.runner import run_gate
from checks.stress.sweep import SweepLevel, next_concurrency, run_sweep
from submission.prompts.prompt import Conversation
from submission.settings.gate import Gate
from submission.spec import GenerationParams
from tests.support.fake_predictor import REPLY, FakePredictor

LENIENT_GATE = {"requests": 5, "warmup": 0, "timeout": 120, "pause": 0, "latency": {"p90": 120}}


def run_against(server, **settings):
    return run_gate(
        HttpEndpoint(server.url, server.revision), Gate(**LENIENT_GATE | settings), GenerationParams(best_of=16)
    )


def run_script(script, **settings):
    with FakePredictor(script) as server:
        return run_against(server, **settings), server


def test_a_healthy_endpoint_passes_and_its_verdict_survives_json():
    attempts, lines = [], []
    with FakePredictor() as server:
        gate = Gate(**LENIENT_GATE | {"warmup": 2, "latency": {"p99.9": 120}})
        verdict = run_gate(
            HttpEndpoint(server.url, server.revision), gate, GenerationParams(), attempts.append, lines.append
        )
    summary = verdict.summary()
    assert verdict.passed
    assert (summary["count"], summary["failures"], summary["perplexity"]) == (5, 0, 12.5)
    assert (len(server.requests), server.scored, server.most_in_flight) == (7, [PERPLEXITY_TEXT], 1)
    assert list(summary["percentiles"])[-1] == "p99.9"
    assert attempts == verdict.attempts
    assert attempts[0].samples[0].reply == REPLY
    assert lines[5].startswith("attempt 1, request 5 of 5")
    assert Verdict.model_validate(json.loads(verdict.model_dump_json())) == verdict


@pytest.mark.parametrize(
    ("script", "kind", "words"),
    [
        ("hang", "timeout", "no reply within 0.2 s"),
        ("trickle", "timeout", "within 0.2 s"),
        ("disconnect", "connection", "closed the connection"),
        ("cut_off", "connection", "the reply broke off"),
        ("status:500", "http_status", "HTTP 500: the engine is not well"),
        ("status:401", "http_status", "Check that the API key"),
        ("status:307", "http_status", "HTTP 307"),
        ("wrong_shape", "wrong_shape", "predictions[0].model_output is null"),
        ("flood", "wrong_shape", "longer than 16 MiB"),
        ("wrong_revision", "wrong_revision", "revision 0ldc0de0, not by revision abcd1234"),
    ],
)
def test_each_failure_has_a_kind_and_ends_its_attempt(script, kind, words):
    verdict, _ = run_script(script, timeout=0.2 if kind == "timeout" else 120)
    summary = verdict.summary()
    assert not verdict.passed
    assert (summary["count"], summary["failures_by_kind"], summary["percentiles"]) == (3, {kind: 3}, {})
    assert "mean" not in summary
    assert words in verdict.text
    assert len(verdict.text.splitlines()) == 3


def test_a_transient_fault_costs_one_attempt_and_is_recorded():
    verdict, _ = run_script("healthy*2,status:503,healthy")
    assert [(attempt.passed, len(attempt.results)) for attempt in verdict.attempts] == [(False, 3), (True, 5)]
    assert "passed on attempt 2: 8 requests, HTTP status ×1" in verdict.text


def test_retry_after_lengthens_the_pause(monkeypatch):
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr("checks.stress.runner.asyncio", SimpleNamespace(sleep=sleep))
    assert run_script("status:429,status:500,healthy", pause=0.25)[0].passed
    assert pauses == [1, 0.25]


@pytest.mark.parametrize(("errors", "passed"), [(2, True), (3, False)])
def test_the_error_budget(errors, passed):
    verdict, _ = run_script(f"status:500*{errors},healthy", requests=10, max_error_rate=0.2, attempts=1)
    assert verdict.passed is passed


def test_every_attempt_meets_the_full_window_that_failed_the_first():
    _, server = run_script("healthy*2,status:500,healthy", requests=3, warmup=1)
    full = [len(request["instances"][0]["chat_history"]) > 50 for request in server.requests]
    assert full == [False, False, True, False, True, False]


@pytest.mark.parametrize(
    ("script", "callback", "settings"),
    [
        ("hang", "on_waiting", {"timeout": 3600}),
        ("status:500", "on_waiting", {"pause": 600}),
        ("healthy,hang", "on_progress", {"rate": 1, "timeout": 3600}),
    ],
)
def test_a_callback_can_interrupt_any_wait(script, callback, settings):
    def interrupt(*_):
        raise InterruptedError

    with FakePredictor(script) as server, pytest.raises(InterruptedError):
        run_gate(
            HttpEndpoint(server.url, None), Gate(**LENIENT_GATE | settings), GenerationParams(), **{callback: interrupt}
        )


def test_a_failed_warm_up_stops_and_is_not_counted():
    verdict, server = run_script("status:503,healthy", warmup=4)
    assert (verdict.passed, verdict.summary()["failures"], len(server.requests)) == (True, 0, 6)


def test_one_lucky_attempt_does_not_pass_a_slow_model():
    verdict, _ = run_script("slow:0.3*2,healthy*2,slow:0.3", requests=2, latency={"p50": 0.1})
    assert not verdict.passed
    assert "Too slow: p50" in verdict.attempts[1].problems[0]


def test_a_slow_model_ends_the_check_as_soon_as_it_cannot_pass():
    verdict, server = run_script("slow:0.05", requests=20, latency={"p90": 0.01})
    # Seven of sixty is the first count that puts p90 among the slow ones.
    assert (verdict.passed, len(verdict.attempts), server.scored) == (False, 1, [])
    assert len(server.requests) <= 7
    for words in ("p90 is", "budget of 0.01 s", "prefill 0.010 s, decode 0.040 s", "reward 0 s"):
        assert words in verdict.text


@pytest.mark.parametrize(("script", "words"), [("empty", "13 empty of 13"), ("repeat", "13 repeating one token of 13")])
def test_fast_but_degenerate_replies_fail_unless_the_rule_is_off(script, words):
    verdict, _ = run_script(script)
    assert not verdict.passed
    assert words in verdict.text
    assert run_script(script, max_degenerate_rate=None)[0].passed


def test_an_occasional_empty_reply_is_counted_and_forgiven():
    verdict, _ = run_script("empty,healthy")
    assert (verdict.passed, verdict.summary()["failures_by_kind"]) == (True, {"empty_reply": 1})


@pytest.mark.parametrize("perplexity", [48_000, None, float("nan"), float("inf")])
def test_a_bad_perplexity_is_final_unless_the_rule_is_off(perplexity):
    with FakePredictor() as server:
        server.perplexity = perplexity
        verdict = run_against(server)
        assert run_against(server, max_perplexity=None).passed
    assert (verdict.passed, len(verdict.attempts), len(server.scored)) == (False, 1, 1)
    assert ("48,000.0" if perplexity == 48_000 else "not a finite number") in verdict.text
    json.dumps(verdict.summary(), allow_nan=False)


def test_a_missing_score_route_is_no_pass():
    with FakePredictor() as server:
        server.scores = False
        verdict = run_against(server)
    assert not verdict.passed
    assert "could not be measured: HTTP status (HTTP 404" in verdict.text


def test_concurrency_keeps_that_many_in_flight_and_drops_them_when_hopeless():
    verdict, server = run_script("hang*3,status:500", concurrency=4, requests=8, attempts=1)
    assert (server.most_in_flight, len(server.requests)) == (4, 4)
    assert verdict.summary()["failures_by_kind"] == {"http_status": 1}


def test_a_fixed_rate_does_not_wait_for_replies():
    verdict, _ = run_script("serial:0.1", rate=100)
    results = verdict.attempts[0].results
    assert [result.start for result in results] == pytest.approx([0, 0.01, 0.02, 0.03, 0.04], abs=1e-6)
    assert max(result.seconds for result in results) >= 0.45


def test_a_request_that_leaves_late_counts_from_when_it_was_due():
    def stall(results):
        time.sleep(0.5 if len(results) == 1 else 0)
        return True

    with FakePredictor() as server:
        load = LoadGenerator(
            HttpEndpoint(server.url, None), Gate(**LENIENT_GATE, rate=5), cycle_conversations(None, 64), stall
        )
        asyncio.run(load.send(2))
    assert max(result.seconds for result in load.results) >= 0.3


def test_it_runs_in_any_thread_and_inside_an_event_loop():
    async def inside_a_loop():
        return run_script("healthy")[0]

    assert asyncio.run(inside_a_loop()).passed
    with ThreadPoolExecutor(2) as pool:
        assert [verdict.passed for verdict, _ in pool.map(run_script, ["healthy", "empty"])] == [True, False]


@pytest.mark.parametrize("window", [16, 1024, 8192])
def test_built_in_conversations_differ_from_their_start_and_some_fill_the_window(window):
    sent = list(itertools.islice(cycle_conversations(None, window), 60))
    words = [sum(len(turn.message.split()) for turn in conversation.chat_history) for conversation in sent]
    assert len({conversation.memory[:13] for conversation in sent}) == 60
    assert len({conversation.prompt[:13] for conversation in sent}) == 60
    assert words[0] < 16 <= window <= words[1]
    assert sum(count >= window for count in words) >= 15


def test_the_operators_conversations_are_sent_in_turn():
    own = [Conversation(memory="Kind.", chat_history=[{"sender": "User", "message": text}]) for text in ("one", "two")]
    _, server = run_script("healthy", conversations=own)
    instances = [request["instances"][0] for request in server.requests]
    assert [instance["chat_history"][0]["message"] for instance in instances] == ["one", "two", "one", "two", "one"]
    assert len({instance["memory"] for instance in instances}) == 5
    assert all(instance["memory"].endswith(" Kind.") for instance in instances)


@pytest.mark.parametrize(
    ("limit", "saturation", "highest", "visited"),
    [
        (11, 99, 64, [1, 2, 4, 8, 16, 12, 10, 11]),
        (99, 99, 6, [1, 2, 4, 6]),
        (99, 2, 64, [1, 2, 4, 8]),
        (0, 99, 64, [1]),
    ],
)
def test_a_sweep_doubles_then_bisects_and_stops_on_a_plateau(limit, saturation, highest, visited):
    levels = []
    while level := next_concurrency(levels, highest):
        rate = min(level, saturation)
        levels.append(SweepLevel.model_construct(concurrency=level, passed=level <= limit, replies_per_second=rate))
    assert [level.concurrency for level in levels] == visited


def test_a_sweeps_best_level_is_within_budget():
    with FakePredictor("healthy*13,status:429") as server:
        result = run_sweep(
            HttpEndpoint(server.url, server.revision), Gate(**LENIENT_GATE, rate=1), GenerationParams(), 64
        )
    assert [(level.concurrency, level.passed) for level in result.levels] == [
        (1, True),
        (2, True),
        (3, False),
        (4, False),
    ]
    assert result.best.replies_per_second == max(level.replies_per_second for level in result.levels[:2])
    assert "HTTP 429" in result.levels[-1].problems[0]
