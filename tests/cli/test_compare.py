"""`slipway compare` on real predictors and judges of tiny models. tests/end_to_end gives it real stacks."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from checks.compare.results import ComparisonResult
from cli.commands.compare import page, text
from fleet.core import Deployed, Fleet
from quantize.build import build
from stack_state.records import SubmissionRecord
from stack_state.site import Site
from submission.platform import Platform
from submission.spec import Spec
from tests.cli.test_chat_and_stress import slipway
from tests.cli.test_report_page import MARKUP, Page
from tests.serving.predictors import run_predictor
from tests.support.checkpoints import tiny_checkpoint, tiny_classifier
from tests.support.fake_predictor import FakePredictor

pytestmark = pytest.mark.heavy

PARAMS = {"best_of": 1, "max_input_tokens": 512, "max_output_tokens": 6, "stopping_words": []}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    tiny_classifier(folder / "judge")
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("SLIPWAY_HOME", str(folder / "home"))
        patch.setenv("SLIPWAY_CACHE", str(folder / "cache"))
        urls, source = {}, tiny_checkpoint(folder / "tiny")
        for profile in ("none", "w8a16"):
            build(str(source), str(folder / profile), profile)
            server = stack.enter_context(run_predictor("--model", folder / profile, generation_params=PARAMS))
            urls[profile] = f"{server.wait_until_ready().url}/v1/models/model:predict"
        urls["copy"] = urls["none"]
        for name, script in {"older": "healthy", "flaky": "status:500,healthy", "down": "status:503"}.items():
            urls[name] = stack.enter_context(FakePredictor(script)).url

        def deployed(_, name):
            model = SimpleNamespace(facts=SimpleNamespace(prequantized=None, artifact_bytes=2_000_000))
            plan = SimpleNamespace(submission_id=name, revision=None, platform=Platform(), model=model)
            plan.spec = Spec(model_repo="acme/m", generation_params=PARAMS)
            site = Site.for_stack(plan.platform, name, "b")
            return Deployed(SubmissionRecord.model_construct(plan=plan, site=site), {"url": urls[name]})

        patch.setattr(Fleet, "deployed", deployed)
        yield folder


def run_compare(*arguments):
    return ComparisonResult.model_validate_json(slipway("compare", *arguments, "--json").stdout)


@pytest.fixture(scope="module")
def result(folder):
    return run_compare("none", "copy", "w8a16", "older", "--judge", "./judge", "--requests", "6", "--seed", "1")


def test_a_copy_is_no_different_in_anything(result):
    first, copy = result.submissions[:2]
    assert (copy.score, copy.bits_per_byte) == (first.score, first.bits_per_byte)
    assert (copy.top1_agreement, copy.kl_divergence) == (1, pytest.approx(0, abs=1e-6))
    assert (result.pairs[0].win_rate, result.pairs[0].judged) == (0.5, 6)
    assert "copy and none: no clear difference" in text.format_plain(result)


def test_quantizing_shows_and_an_older_predictor_gives_what_it_can(result):
    quantized, older = result.submissions[2:]
    assert 0 < quantized.kl_divergence < 0.01
    assert older.score is not None and older.p90 > 0 and older.bits_per_byte is None


def test_a_seed_repeats_it_and_no_judge_is_needed(result):
    again = run_compare("none", "copy", "--requests", "6", "--seed", "1")
    assert [each.replies[0].text for each in again.exchanges] == [each.replies[0].text for each in result.exchanges]
    assert (
        again.pairs == []
        and "There is no judge" in text.format_plain(again)
        and "score" not in text.table_rows(again)[0]
    )


def test_failed_requests_are_counted_and_a_dead_endpoint_ends_it(folder):
    assert "flaky failed 1 of 4 requests" in slipway("compare", "none", "flaky", "--requests", "4").stdout
    assert "down does not answer: HTTP 503" in slipway("compare", "none", "down", code=1).stderr


def test_a_files_conversations_reach_the_page_as_text(folder):
    (folder / "chats.json").write_text(json.dumps([{"messages": [{"role": "user", "content": MARKUP}]}]))
    shown = slipway("compare", "none", "copy", "--conversations", "chats.json", "--markdown", "-o", "out/page.html")
    assert shown.stdout.startswith("## Slipway comparison") and "1 conversation with" in shown.stdout
    assert MARKUP in Page((folder / "out/page.html").read_text()).text


def test_replies_and_errors_stay_text(result):
    result = result.model_copy(deep=True, update={"judge": f"judge{MARKUP}", "notes": [f"```\n@all {MARKUP}"]})
    result.exchanges[0].replies[0].text, result.exchanges[0].replies[1].error = f"reply{MARKUP}", f"error{MARKUP}"
    shown = Page(page.render_page(result))
    assert all(f"{kind}{MARKUP}" in shown.text for kind in ("judge", "reply", "error"))
    assert not {"script", "img", "link"} & shown.tags and not {"src", "href"} & shown.attributes
    assert "@all" in text.format_markdown(result).split("````")[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("none", "Name 2 to 32"),
        ("none none", "different submissions"),
        ("none copy --markdown --json", "Choose one"),
        ("none copy --conversations missing.jsonl", "missing.jsonl"),
        ("none copy --html tiny", "is a folder"),
        ("none copy --judge-model big", "that server's URL"),
        ("none copy --judge ./tiny", "The judge cannot be used"),
    ],
)
def test_refusals(folder, arguments, words):
    assert words in slipway("compare", *arguments.split(), code=2).output
