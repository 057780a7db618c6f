"""The commands that call an endpoint, with the stand-in as their stack's. test_workflows.py gives them a real stack."""

import io
import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from cli.commands import chat
from cli.main import app
from fleet.core import Deployed, Fleet
from stack_state.journal import stack_journal
from stack_state.records import SubmissionRecord
from stack_state.site import Site
from submission.platform import Platform
from submission.spec import Spec
from tests.support.fake_predictor import REPLY, FakePredictor
from tests.support.gates import TINY_GATE


def slipway(*arguments, code=0, typed=None):
    result = CliRunner().invoke(app, list(arguments), input=typed, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLIPWAY_HOME", str(tmp_path / "home"))
    platform = Platform.model_validate({"gate": TINY_GATE})

    def deploy(script):
        server = servers.enter_context(FakePredictor(script, api_key="key"))
        plan = SimpleNamespace(submission_id="m_v1", revision=server.revision, platform=platform)
        plan.spec = Spec(model_repo="acme/m")
        plan.generation_params = plan.spec.generation_params
        record = SubmissionRecord.model_construct(plan=plan, site=Site.for_stack(platform, "m_v1", "b"), api_key="key")
        stack_journal(record.site).record_success("http://x")
        monkeypatch.setattr(Fleet, "deployed", lambda *_: Deployed(record, {"url": server.url}))
        return server

    with ExitStack() as servers:
        yield deploy


def histories(server):
    return [[turn["message"] for turn in request["instances"][0]["chat_history"]] for request in server.requests]


def test_piped_lines_are_one_conversation_even_across_an_update(deploy):
    server = deploy("healthy,wrong_revision")
    result = slipway("chat", "m_v1", "--bot-name", "Cook", typed=b"\xef\xbb\xbfHello\r\n\n/reset \xff\n")
    assert result.stdout == f"Cook: {REPLY}\n" * 2
    assert histories(server) == [["Hello"], ["Hello", REPLY, "/reset \ufffd"]]


def test_the_prompt_and_the_candidates(deploy):
    deploy("healthy")
    lines = slipway("chat", "m_v1", "-m", "Hi \x1b[2J", "--show-prompt", "--candidates").stdout.splitlines()
    assert "User: Hi \\x1b[2J" in lines
    assert lines[-3:] == [f'*   -0.500  "{REPLY}"', '    -2.500  "Not today."', f"Assistant: {REPLY}"]


def test_json_holds_every_prediction_or_the_error(deploy):
    deploy("healthy*2,status:503")
    assert len(json.loads(slipway("chat", "m_v1", "-m", "One", "-m", "Two", "--json").stdout)) == 2
    assert "HTTP 503" in json.loads(slipway("chat", "m_v1", "-m", "Three", "--json", code=1).stdout)["error"]


def test_at_a_terminal_an_error_loses_one_message_and_commands_work(deploy, monkeypatch, capsys):
    server = deploy("healthy,status:503,healthy")
    keyboard = io.StringIO("One\nLost\n\n/candidates\nTwo\n/reset\n/prompt\nThree\n/quit\nNever\n")
    keyboard.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", keyboard)
    chat.chat("m_v1")
    shown = capsys.readouterr()
    assert histories(server)[2:] == [["One", REPLY, "Two"], ["Three"]]
    assert (shown.out.count("Not today."), shown.out.count("--- prompt")) == (2, 1)
    assert "HTTP 503" in shown.err


def test_a_check_on_demand_uses_the_stacks_gate_unless_given_another(deploy, tmp_path):
    server = deploy("healthy")
    (tmp_path / "platform.yaml").write_text("gate: {requests: 4}")
    counts = [
        json.loads(slipway("stress", "m_v1", "--json", *options).stdout)["count"]
        for options in ([], ["--platform", "platform.yaml"], ["--requests", "6", "--rate", "200"])
    ]
    assert (counts, len(server.scored)) == ([2, 4, 6], 1)


def test_a_failed_check_is_in_the_report_and_leaves_the_status(deploy, tmp_path):
    deploy("wrong_revision")
    assert "wrong revision ×3" in slipway("stress", "m_v1", code=1).stdout
    assert json.loads(slipway("report", "m_v1", "--json").stdout)["file"] == "m_v1.html"
    page = (tmp_path / "m_v1.html").read_text()
    for words in ("<title>m_v1: deployed", "on demand", "wrong revision ×3"):
        assert words in page


def test_a_sweep(deploy):
    server = deploy("healthy*12,status:429")
    lines = slipway("stress", "m_v1", "--sweep", "--concurrency", "2").stdout.splitlines()
    assert [line.split()[:3] for line in lines[1:3]] == [["1", "4", "0"], ["2", "8", "0"]]
    assert lines[-1].startswith("The highest throughput within budget is")
    assert len(server.requests) == 12
    assert "Not even one request at a time" in slipway("stress", "m_v1", "--sweep", code=1).stdout
    assert json.loads(slipway("stress", "m_v1", "--sweep", "--json", code=1).stdout)["best"] is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("stress m_v1 --requests 0", "--requests is 0, but should be greater"),
        ("stress m_v1 --rate nan", "--rate is nan"),
        ("stress m_v1 --sweep --concurrency 0", "--concurrency is 0"),
        ("stress m_v1 --sweep --rate 1", "neither"),
        ("chat m_v1 --bot-name User", "both User"),
        ("report m_v2", "Did you mean m_v1?"),
        ("report ../m_v1", "not a submission id"),
    ],
)
def test_refusals(deploy, arguments, words):
    server = deploy("healthy")
    assert words in slipway(*arguments.split(), code=2).stderr
    assert server.requests == []
