"""The HTML pages in a real Chromium, at the widths of a desktop, a tablet and a phone."""

import os
import shutil

import pytest

from arena.bradley_terry import Effect
from arena.duels import Duel
from arena.standings import Standing, Standings
from checks.compare.results import ComparisonResult, PairResult, SubmissionMetrics
from checks.stress.results import RequestResult
from cli.commands.compare import page as compare_page
from cli.commands.leaderboard import document, text
from cli.commands.leaderboard import page as leaderboard_page
from cli.commands.report import page as report_page
from fleet.leaderboard import Leaderboard
from fleet.usage import Usage
from stack_state.status import Status
from tests.cli.test_report_page import MARKUP, Page, event, verdict

NAMES = ["base_v1", "x" * 63, "developer-a-model-with-a-long-name_v12"]
# Each visible text, with its box and the height of its letters on the screen.
TEXTS = """() => {
  const found = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode, parent = node.parentElement, range = document.createRange();
    range.selectNodeContents(node);
    const {left, right, top, bottom, width} = range.getBoundingClientRect();
    const size = parseFloat(getComputedStyle(parent).fontSize) * (parent.getScreenCTM?.()?.a ?? 1);
    if (width && node.data.trim() && parent.checkVisibility())
      found.push({text: node.data.trim(), left, right, top, bottom, size, isTick: !!parent.closest('.ticks, svg')});
  }
  return found;
}"""


def board(names=NAMES, channel="prod"):
    entries = [
        Standing(name, "0123abcd", rating, rating - 40, rating + 40, 12_345, 1010, 120, 1.5, Duel(90, 40, 3), 5, 4, 3)
        for name, rating in zip(names, (1130, 1000, 870), strict=False)
    ]
    standings = Standings([*entries, Standing("new_v1", "0123abcd")], 20_000, *[Effect(0.55, 0.5, 0.6)] * 2)
    usages = [Usage(name, gpu_hours=1234.5, cost=4321) for name in names]
    return document.describe(Leaderboard(channel, standings, names[0], {f"{names[0]}@0123abcd": "incumbent"}), usages)


def comparison():
    figures = dict.fromkeys(
        ("score", "win_rate", "p50", "p90", "bits_per_byte", "top1_agreement", "kl_divergence"), 0.5
    )
    fields = {"model_repo": "a/b", "profile": "w8a16", "revision": "r", "artifact_bytes": 10**9, **figures}
    metrics = [SubmissionMetrics(submission_id=n, characters=321, tokens_per_second=77, **fields) for n in NAMES]
    pair = PairResult(challenger=NAMES[1], against=NAMES[0], judged=9, win_rate=0.6, low=0.4, high=0.8, winner=None)
    return ComparisonResult(judge="j", seed=1, submissions=metrics, pairs=[pair], notes=[], exchanges=[])


def report():
    check = verdict([RequestResult(seconds=0.3 + number % 7 / 3) for number in range(50)], budgets={"p50": 3, "p90": 5})
    return report_page.render_page(Status(submission_id=NAMES[1], state="deployed"), [event("verdict", 6, check)])


PAGES = {
    "leaderboard": (lambda: leaderboard_page.render_page(board()), ["1090 to 1170", "69% won", "1.50 s", "4,321.00"]),
    "compare": (lambda: compare_page.render_page(comparison()), ["w8a16", "321", "77", "50.0%", "0.5000"]),
    "report": (report, ["0 s", "p90 ≤ 5 s"]),
}


def test_a_leaderboards_texts_stay_text_and_an_empty_one_has_a_page():
    parsed = Page(leaderboard_page.render_page(board([f"name{MARKUP}"], f"channel{MARKUP}")))
    assert f"name{MARKUP}" in parsed.text and f"channel{MARKUP}" in parsed.text
    assert not parsed.tags & {"script", "img", "link", "a", "iframe"} and not parsed.attributes & {"src", "href"}
    empty = document.describe(Leaderboard("prod", Standings([], 0), "a", {}), [])
    assert text.format_plain(empty) == "No battle has a vote yet." in leaderboard_page.render_page(empty)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "Install Chromium, or give its path in CHROMIUM."
    with sync_playwright() as driver, driver.chromium.launch(executable_path=path, args=["--disable-quic"]) as made:
        yield made


@pytest.mark.browser
@pytest.mark.parametrize("width", [1280, 860, 390, 320])
@pytest.mark.parametrize("name", PAGES)
def test_everything_is_on_the_screen_and_large_enough_to_read(browser, tmp_path, name, width):
    render, expected = PAGES[name]
    (file := tmp_path / "page.html").write_text(render())
    with browser.new_page(viewport={"width": width, "height": 800}) as tab:
        fetched = []
        tab.on("request", lambda request: fetched.append(request.url))
        tab.goto(file.as_uri())
        shown, scroll_width = tab.evaluate(TEXTS), tab.evaluate("document.documentElement.scrollWidth")
        tab.screenshot(path=tmp_path / "page.png", full_page=True)
    assert fetched == [file.as_uri()] and scroll_width <= width
    assert [each for each in shown if each["left"] < 0 or each["right"] > width or each["size"] < 8.3] == []
    assert set(expected) <= {each["text"] for each in shown}
    ticks = [each for each in shown if each["isTick"]]
    assert [(a["text"], b["text"]) for n, a in enumerate(ticks) for b in ticks[:n] if overlap(a, b)] == []


def overlap(a, b):
    return all(
        min(a[end], b[end]) - max(a[start], b[start]) > 1 for start, end in (("left", "right"), ("top", "bottom"))
    )


@pytest.mark.browser
@pytest.mark.parametrize("width", [1280, 390])
def test_an_interval_is_drawn_where_the_axis_says(browser, width):
    with browser.new_page(viewport={"width": width, "height": 800}) as tab:
        tab.set_content(leaderboard_page.render_page(board()))
        ticks = [(int(e["text"]), (e["left"] + e["right"]) / 2) for e in tab.evaluate(TEXTS) if e["isTick"]]
        box = tab.locator(".interval").first.bounding_box()
    (low, left), (high, right) = ticks[0], ticks[-1]
    ends = [low + (x - left) * (high - low) / (right - left) for x in (box["x"], box["x"] + box["width"])]
    assert ends == pytest.approx([1090, 1170], abs=2)
