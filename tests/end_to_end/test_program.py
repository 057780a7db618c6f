"""`Submission` in a Pulumi program of one's own: the example, as it is shipped. The tests run in order."""

import json
import shutil

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.hub import running_hub
from tests.support.slipway import PULUMI_FAILED, ROOT, Slipway, ask

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
UP = ("up", "--yes", "--skip-preview")


@pytest.fixture(scope="module")
def slipway(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("program")
    with running_hub() as hub, Slipway(folder, HF_ENDPOINT=hub.url) as slipway:
        slipway.hub, slipway.commit = hub, hub.publish(REPO, tiny)
        slipway.stand_in_predictor()
        slipway.pulumi("version")
        shutil.copytree(ROOT / "examples" / "program", folder / "project", dirs_exist_ok=True)
        shutil.copy(ROOT / "examples" / "smollm2.yaml", folder)
        slipway.pulumi("stack", "init", "dev")
        slipway.pulumi(*UP)
        yield slipway


@pytest.fixture
def edit(slipway):
    main = slipway.folder / "project" / "__main__.py"
    before = main.read_text()

    def replace(old, new):
        assert old in before
        main.write_text(before.replace(old, new))

    yield replace
    main.write_text(before)


def addresses(slipway):
    return json.loads((slipway.folder / "project" / "addresses.json").read_text())


def both_answer(slipway):
    return [ask(url).status_code for url in addresses(slipway).values()] == [200, 200]


def test_its_outputs_reach_other_resources_and_are_registered(slipway):
    assert both_answer(slipway)
    resources = json.loads(slipway.pulumi("stack", "export").stdout)["deployment"]["resources"]
    chat, titles = sorted(
        (each["outputs"] for each in resources if each["type"] == "slipway:index:Submission"),
        key=lambda outputs: outputs["submission_id"],
    )
    assert {"chat": chat["url"], "titles": titles["url"]} == addresses(slipway)
    assert (chat["model_commit"], chat["stress"]["count"], "record" in chat) == (slipway.commit, 2, False)


def test_the_commit_stays_pinned_though_the_program_exports_no_record(slipway, tmp_path):
    slipway.hub.publish(REPO, tiny_checkpoint(tmp_path / "retrained", seed=1))
    slipway.pulumi("preview", "--expect-no-changes")


def test_the_command_shows_them_and_leaves_them_alone(slipway):
    rows = slipway.json("ls", "--check")
    assert {(row["submission_id"], row["status"], row["stack"], row["answers"]) for row in rows} == {
        (name, "deployed", "organization/chat-app/dev", True) for name in ("chat", "titles")
    }
    assert slipway.json("chat", "titles", "-m", "Hello")[0]["model_output"]
    assert slipway.json("gc", "--remove", "chat") == slipway.json("destroy", "--older-than", "0s", "--yes") == []
    assert "part of the Pulumi stack organization/chat-app/dev" in slipway.run("destroy", "chat", code=2).text
    assert "another Pulumi backend or program" in slipway.run("up", slipway.submission(REPO, "chat"), code=2).text
    assert slipway.json("status", "chat")["status"] == "deployed"
    assert both_answer(slipway)


@pytest.mark.parametrize(
    ("old", "new", "command", "words"),
    [
        ("best_of=2", "best_of=65", ("preview",), "allows at most 64"),
        ("spec=terse", "spec=terse, submission_id='chat'", ("preview",), "Two submissions have the id chat"),
        ("spec=terse", "spec=terse, submission_id='other'", ("preview",), "submission_id was titles and is now other"),
        ("spec=terse", "spec=terse, api_key=chat.url", ("preview",), "api_key is an Output"),
        ('"titles", SubmissionArgs(', '"renamed", SubmissionArgs(submission_id="titles", ', UP, "is already here"),
    ],
    ids=["over a limit", "one id twice", "another id", "an output", "renamed"],
)
@pytest.mark.slow
def test_what_would_take_a_model_down_is_refused(slipway, edit, old, new, command, words):
    edit(old, new)
    assert words in slipway.pulumi(*command, code=PULUMI_FAILED).text
    assert both_answer(slipway)


@pytest.mark.slow
def test_a_failed_update_of_one_changes_no_output(slipway, edit):
    before = slipway.pulumi("stack", "output", "--json", "--show-secrets").stdout
    edit("temperature=0.3", "temperature=0.4")
    slipway.stand_in_predictor("status:500")
    assert "HTTP 500" in slipway.pulumi(*UP, code=PULUMI_FAILED).text
    assert slipway.pulumi("stack", "output", "--json", "--show-secrets").stdout == before
    assert both_answer(slipway)


def test_destroy_leaves_nothing(slipway):
    slipway.pulumi("destroy", "--yes", "--skip-preview")
    slipway.assert_nothing_left()
    assert not (slipway.folder / "project" / "addresses.json").exists()
    assert slipway.json("status", "titles")["status"] == "torndown"
