"""One channel over real predictors of a tiny model, from its first member to its teardown. The tests run in order."""

import re
import signal
import subprocess
from collections import Counter

import openai
import pytest
import requests

from submission.reading import read_channel
from tests.support.gates import TINY_GATE
from tests.support.slipway import PULUMI_FAILED, Slipway, ask, finish
from tests.support.traffic import traffic

WHO = "X-Slipway-Submission"
UNWATCHED = ("--min-requests", "0")
KEYED = {"Authorization": "Bearer shared"}


@pytest.fixture(scope="module")
def slipway(tmp_path_factory, tiny):
    with Slipway(tmp_path_factory.mktemp("channels"), SLIPWAY_API_KEY="shared") as made:
        subprocess.run(["git", "init", "-q", made.folder], check=True)
        files = [made.channel(a_v1=90, a_v2=10), *(made.submission(tiny, name) for name in ("a_v1", "a_v2"))]
        *_, made.outputs = made.json("up", *files)
        made.url, made.file = made.outputs["url"], files[0]
        yield made


def who(slipway, wanted=None, session=requests):
    return ask(slipway.url, session, headers=KEYED | ({WHO: wanted} if wanted else {})).headers[WHO]


def load(slipway):
    session = requests.Session()
    return traffic(lambda: ask(slipway.url, session, headers=KEYED), header=WHO)


def shares(slipway):
    in_force = slipway.json("status", "prod")["traffic"]
    assert read_channel(slipway.file).traffic == in_force
    return in_force


def test_the_weights_decide_unless_a_member_is_asked_for(slipway):
    assert slipway.outputs == {
        "channel": "prod",
        "url": slipway.url,
        "traffic": {"a_v1": 90, "a_v2": 10},
        "replicas": None,
    }
    ready = slipway.url.removesuffix(":predict")
    counts = Counter(requests.get(ready, headers={WHO: "gone_v1"}).headers[WHO] for _ in range(600))
    assert 25 < counts["a_v2"] < 105 and counts.total() == counts["a_v1"] + counts["a_v2"]
    assert {who(slipway, "a_v2") for _ in range(10)} == {"a_v2"}
    assert {who(slipway, spelling) for spelling in ("a-v2", "A_V2") for _ in range(3)} == {"a_v2"}
    refused = ask(slipway.url, headers={WHO: "a_v1"})
    assert (refused.status_code, refused.headers[WHO]) == (401, "a_v1")


def test_openais_client_knows_it_by_the_channels_name(slipway):
    with openai.OpenAI(base_url=slipway.url.partition("/models")[0], api_key="shared") as client:
        assert [model.id for model in client.models.list()] == [client.models.retrieve("prod").id] == ["prod"]
        chunks = list(client.completions.create(model="prod", prompt="the river", stream=True, temperature=0))
        assert {chunk.model for chunk in chunks} == {"prod"} and chunks[-1].choices[0].finish_reason
        create = client.completions.with_raw_response.create
        for name in ("a_v2", "a-v2"):
            reply = create(model=name, prompt="the river")
            assert (reply.headers[WHO], reply.parse().model) == ("a_v2", name)
        stays = {create(model="prod", prompt="the river", user="ann").headers[WHO] for _ in range(10)}
        predicted = requests.post(slipway.url, json={"instances": ["Hi"], "user": "ann"}, headers=KEYED)
        assert predicted.ok and stays == {predicted.headers[WHO]}


@pytest.mark.slow
def test_each_command_takes_its_file_or_its_name(slipway):
    for given in ("prod", slipway.file):
        assert slipway.json("check", given)["traffic"] == slipway.json("status", given)["traffic"]
        assert [row["submission_id"] for row in slipway.json("ls", given)] == ["prod"]
        assert slipway.json("changes", given)["files"] == ["prod.yaml"]
        assert slipway.json("preview", given)[0]["outcome"] == "no changes"
    assert slipway.json("up", "prod") == slipway.outputs
    assert "channel: a_v1 90%, a_v2 10%" in slipway.run("ls").stdout
    assert slipway.json("ls", "a_v2")[0]["channels"] == ["prod"] and slipway.json("status", "prod")["answers"]
    assert "is a channel" in slipway.run("deactivate", "prod", code=2).text


def test_a_key_that_its_members_do_not_check_is_refused(slipway, monkeypatch):
    monkeypatch.setitem(slipway.environment, "SLIPWAY_API_KEY", "another")
    assert "they require another key" in slipway.run("up", "prod", code=2).text
    assert who(slipway)


def test_a_member_cannot_be_taken_away(slipway):
    for command in (("destroy", "a_v2"), ("deactivate", "a_v2")):
        assert "a member of the channel prod" in slipway.run(*command, code=2).text
    assert slipway.json("destroy", "--older-than", "0s", "--yes") == []
    assert "the channel prod" in slipway.pulumi("destroy", "-s", "a_v2", "--yes", code=PULUMI_FAILED).text
    assert who(slipway, "a_v2") == "a_v2" and slipway.json("status", "a_v2")["status"] == "deployed"


@pytest.mark.slow
def test_members_must_be_deployed_and_share_their_key(slipway, tiny):
    slipway.environment["SLIPWAY_API_KEY"] = "another"
    slipway.run("up", slipway.submission(tiny, "b_v1"))
    assert "whose members share one" in slipway.run("up", "a_v1.yaml", code=2).text
    slipway.environment["SLIPWAY_API_KEY"] = "shared"
    slipway.channel(a_v1=50, b_v1=25, c_v1=25)
    for command in ("check", "preview", "up"):
        text = slipway.run(command, slipway.file, code=2).text
        assert "c_v1 is not a deployed submission" in text and "(a_v1: a key; b_v1: a key)" in text
    assert "is a submission's id" in slipway.run("up", slipway.channel("b_v1", a_v1=100), code=2).text
    slipway.run("destroy", "b_v1")
    assert "is a channel" in slipway.run("up", slipway.submission(tiny, "prod"), code=2).text
    slipway.channel(a_v1=90, a_v2=10)
    assert shares(slipway) == {"a_v1": 90, "a_v2": 10}


@pytest.mark.slow
def test_a_members_update_is_followed(slipway, tiny):
    with load(slipway) as answers:
        revision = slipway.json("up", slipway.submission(tiny, "a_v1", {"top_k": 3}))["revision"]
    assert set(answers) <= {"a_v1", "a_v2"}
    assert ask(slipway.url, headers=KEYED | {WHO: "a_v1"}).headers["X-Slipway-Revision"] == revision


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["a miss", "Ctrl-C"])
def test_a_promotion_goes_back(slipway, ending):
    text = slipway.file.read_bytes()
    slipway.platform(gate=TINY_GATE | {"attempts": 1, "latency": {"p90": 1e-6 if ending == "a miss" else 100}})
    with load(slipway) as answers:
        running = slipway.start("promote", "prod", "a_v2", "--steps", "50,100", "--hold", "1h")
        if ending == "Ctrl-C":
            next(line for line in running.stderr if "watching real requests" in line)
            running.send_signal(signal.SIGINT)
        result = finish(running, code=1)
    slipway.platform()
    as_it_was = result.text.partition("prod is as it was: ")[2].partition(".")[0]
    assert sorted(as_it_was.split(", ")) == ["a_v1 90%", "a_v2 10%"]
    assert ("missed the gate's budgets at 50%" in result.text) == (ending == "a miss")
    assert set(answers) <= {"a_v1", "a_v2"} and slipway.file.read_bytes() == text and shares(slipway)["a_v2"] == 10
    assert "has only ever had" in slipway.run("rollback", "prod", code=2).text


@pytest.mark.slow
def test_its_file_and_the_commands_take_any_spelling(slipway):
    slipway.channel(**{"a-v1": 90, "A_V2": 10})
    assert slipway.json("preview", slipway.file)[0]["outcome"] == "no changes"
    assert slipway.json("up", slipway.file) == slipway.outputs
    assert slipway.json("promote", "PROD", "A-V2", "--steps", "20", *UNWATCHED)["traffic"] == {"a_v1": 80, "a_v2": 20}
    assert read_channel(slipway.file).traffic == {"a-v1": 80, "a_v2": 20}
    assert slipway.json("rollback", "Prod")["traffic"] == {"a_v1": 90, "a_v2": 10}
    slipway.channel(a_v1=90, a_v2=10)


def test_promote_and_rollback_lose_no_request_and_keep_git_true(slipway):
    with load(slipway) as answers:
        assert slipway.json("promote", "prod", "a_v2", "--steps", "50,100", "--min-requests", "3")["url"] == slipway.url
        assert (shares(slipway), who(slipway, "a_v1")) == ({"a_v2": 100}, "a_v2")
        assert "a rollback of prod would restore it, for 23h more" in slipway.run("destroy", "a_v1", code=2).text
        slipway.run("rollback", "prod")
        assert (shares(slipway), who(slipway, "a_v1")) == ({"a_v1": 90, "a_v2": 10}, "a_v1")
    assert set(answers) == {"a_v1", "a_v2"}


def test_shares_that_were_rolled_back_are_refused_until_confirmed(slipway):
    slipway.channel(a_v2=100)
    for command in ("check", "preview", "up"):
        assert "was rolled back from a_v2 100%" in slipway.run(command, slipway.file, code=2).text
    assert slipway.json("status", "prod")["traffic"] == {"a_v1": 90, "a_v2": 10}
    slipway.run("up", slipway.file, "--undo-rollback")
    assert shares(slipway) == {"a_v2": 100}
    assert slipway.json("up", slipway.channel(a_v1=99.5, a_v2=0.5))["traffic"] == {"a_v1": 99.5, "a_v2": 0.5}
    slipway.run("check", slipway.channel(a_v2=100))
    slipway.channel(a_v1=99.5, a_v2=0.5)


def test_status_logs_and_report_show_the_routers_counts_and_the_shares(slipway):
    def counts():
        members = slipway.json("status", "prod")["members"].values()
        return [sum(each[key] for each in members) for key in ("requests", "own_requests")]

    real, own = counts()
    who(slipway, "a_v2")
    assert slipway.json("chat", "prod", "-m", "Hi", "-m", "Again")[1]["model_output"] is not None
    assert counts() == [real + 1, own + 2]
    assert slipway.json("stress", "prod")["failures"] == 0 and counts()[0] == real + 1
    text = slipway.run("status", "prod").stdout
    assert re.search(r"a_v2 +0.5% +answers", text) and "A rollback would restore a_v2 100%" in text
    assert "[router] " in (log := slipway.run("logs", "prod").stdout) and "a_v1 99.5%, a_v2 0.5%" in log
    slipway.run("report", "prod", "-o", "prod.html")
    periods = re.findall(r"\((\w+)\)</th><td>(.*?)</td>", (slipway.folder / "prod.html").read_text())
    assert periods[:3] == [("up", "a_v1 99.5%, a_v2 0.5%"), ("up", "a_v2 100%"), ("rollback", "a_v1 90%, a_v2 10%")]


@pytest.mark.slow
def test_plain_pulumi_takes_the_channel_and_after_a_reboot_the_url_is_the_same(slipway):
    config = ["-s", "prod", "--config", f"channel={slipway.channel(a_v1=20, a_v2=80)}"]
    slipway.pulumi("up", "--yes", *config)
    slipway.pulumi("preview", "--refresh", "--expect-no-changes", *config)
    assert shares(slipway) == {"a_v1": 20, "a_v2": 80}
    slipway.reboot()
    assert slipway.json("up", "prod.yaml", "a_v1.yaml", "a_v2.yaml")[-1]["url"] == slipway.url
    assert who(slipway, "a_v1") == "a_v1"


def test_destroy_takes_the_channel_first_and_leaves_nothing(slipway):
    slipway.run("destroy", "a_v1", "a_v2", slipway.file)
    slipway.assert_nothing_left()
    assert slipway.json("gc") == []
