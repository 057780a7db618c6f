from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks.stress.results import Attempt, RequestResult, SampleReply, Verdict
from cli.commands.report import journal_data
from cli.commands.report import plot as report_plot
from cli.commands.report.page import render_page
from stack_state.events import Event
from stack_state.status import Status

MARKUP = '</pre></title><script src="x">alert(1)</script><img src=x> {{ 7 * 7 }} &amp; " \''


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def verdict(results, text="Passed.", budgets=None, reply="Hello."):
    attempt = Attempt(
        number=1, planned=5, seconds=9, results=results, samples=[SampleReply(message=reply, reply=reply)]
    )
    return Verdict(passed=True, text=text, timeout=12, budgets=budgets or {"p90": 5}, attempts=[attempt])


def event(kind, time, document=None, **fields):
    return Event(kind=kind, time=time, **({"data": document.model_dump(mode="json")} if document else {}), **fields)


def test_every_text_stays_text_and_nothing_is_fetched():
    results = [RequestResult(seconds=2), RequestResult(seconds=1, failure="http_status", detail=f"detail{MARKUP}")]
    events = [
        event("plan", 0, data={"spec": {"model_name": f"name{MARKUP}"}}),
        event("stage", 5, name=f"stage{MARKUP}", seconds=5),
        event("verdict", 6, verdict(results, f"verdict{MARKUP}", reply=f"reply{MARKUP}")),
        event("log", 7, name=f"title{MARKUP}", text=f"\x1b[31mlog{MARKUP}\x1b[0m"),
        event("status", 8, name="failed", ok=False, text=f"earlier{MARKUP}"),
    ]
    status = Status(submission_id=f"id{MARKUP}", state="failed", reason=f"cause{MARKUP}", developer_uid=f"dev{MARKUP}")
    parsed = Page(render_page(status, events))
    for label in ("detail", "name", "stage", "verdict", "reply", "title", "log", "earlier", "id", "cause", "dev"):
        assert label + MARKUP in parsed.text
    assert not parsed.tags & {"script", "img", "link", "a", "iframe"}
    assert not parsed.attributes & {"src", "href"}
    assert "\x1b" not in parsed.text


@pytest.mark.parametrize(
    ("state", "refused", "heading"),
    [
        ("failed", True, "Why it was refused"),
        ("torndown", False, "Why it failed"),
        ("deployed", False, "before it remains"),
    ],
)
def test_a_status_alone_makes_a_page(state, refused, heading):
    text = Page(
        render_page(Status(submission_id="m_v1", state=state, reason="No config.json.", refused=refused), [])
    ).text
    for words in (heading, "No config.json.", "No events are left"):
        assert words in text


def test_an_interrupted_check_and_an_unreadable_verdict():
    attempt = verdict([RequestResult(seconds=12, failure="timeout")]).attempts[0]
    events = [event("verdict", 1, data={"from": "a later release"}), event("attempt", 2, attempt)]
    text = Page(render_page(Status(submission_id="m_v1"), events)).text
    assert "has no verdict" in text
    assert "p90" not in text


def test_stages_are_grouped_by_run_and_placed_by_their_start():
    events = [
        event("plan", 100),
        event("status", 101, name="pending"),
        event("stage", 104, name="build reward", seconds=2),
        event("stage", 110, name="build model", seconds=9),
        event("status", 110, name="deployed"),
        event("plan", 200),
        event("stage", 201, name="preflight", seconds=1),
        event("status", 90_000, name="torndown"),
    ]
    first, killed, teardown = journal_data.timeline_runs(events)
    assert [(stage.name, first.span(stage)) for stage in first.stages] == [
        ("build model", (10, 90)),
        ("build reward", (20, 20)),
    ]
    assert (killed.outcome, teardown.started, teardown.outcome.name) == (None, 90_000, "torndown")


def test_a_failure_that_is_written_again_after_the_clean_up_shows_once():
    statuses = [event("status", 2, name=name, ok=False, text="Too slow.") for name in ("failed", "torndown", "failed")]
    runs = journal_data.timeline_runs([event("stage", 1, name="stress check", ok=False), *statuses])
    assert [run.outcome.name for run in runs] == ["failed", "torndown"]


def test_a_bar_over_budget_crosses_its_line_and_a_far_budget_is_named():
    results = [RequestResult(seconds=4, phases={"prefill": 1, "decode": 2}), RequestResult(seconds=6)]
    plot = report_plot.latency_plot(verdict(results, budgets={"p90": 5, "p99": 180}))
    under, over = (min(top for _, top, _ in bar.parts) for bar in plot.bars)
    assert over < plot.budgets[0][1] < under
    assert [phase for phase, *_ in plot.bars[0].parts] == ["prefill", "decode", "other"]
    assert plot.budgets_above == ["p99 180 s"]


def test_thousands_of_requests_make_a_small_plot_that_keeps_the_worst():
    results = [RequestResult(seconds=1)] * 5000 + [
        RequestResult(seconds=4),
        *[RequestResult(seconds=1)] * 99,
        RequestResult(seconds=0, failure="timeout"),
    ]
    plot = report_plot.latency_plot(verdict(results))
    assert len(plot.bars) <= 200
    assert plot.bars[-1].failed
    assert any(bar.title.startswith("4.00 s") for bar in plot.bars)


@given(st.lists(st.tuples(st.floats(1e-4, 3600), st.floats(0, 9999)), min_size=1, max_size=8), st.floats(1e-3, 3600))
def test_the_plot_stays_in_its_frame(timings, budget):
    results = [RequestResult(seconds=seconds, phases={"decode": claimed}) for seconds, claimed in timings]
    plot = report_plot.latency_plot(verdict(results, budgets={"p50": budget}))
    heights = [top for bar in plot.bars for _, top, _ in bar.parts] + [line[1] for line in plot.budgets + plot.ticks]
    assert all(report_plot.TOP - 1e-6 <= y <= report_plot.BOTTOM + 1e-6 for y in heights)
