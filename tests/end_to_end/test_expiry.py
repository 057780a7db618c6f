"""Lifetimes and caps on real stacks. The first story has real predictors; the others have the stand-in."""

import json
import shutil
import signal
import time

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.slipway import PREDICTOR, PULUMI_FAILED, ask, finish
from tests.support.traffic import traffic


def states(slipway):
    return {row["submission_id"]: row["status"] for row in slipway.json("ls")}


def due(slipway, *options):
    return {each["submission_id"]: each["spared"] or each["action"] for each in slipway.json("expire", *options)}


@pytest.mark.slow
def test_only_what_is_known_to_be_unused_is_deactivated(slipway):
    names = ("idle_v1", "busy_v1", "member_v1", "demo_v1", "hung_v1")
    made = slipway.json(
        "up", *(slipway.submission("acme/tiny", name) for name in names), slipway.channel(member_v1=100)
    )
    assert due(slipway, "--yes") == {}
    slipway.platform(lifetimes={"deactivate_idle": "4s", "protected": ["demo_*"]})
    (hung,) = (each for each in slipway.processes(PREDICTOR) if "hung_v1" in " ".join(each.cmdline()))
    hung.send_signal(signal.SIGSTOP)
    expected = {
        "idle_v1": "deactivate",
        "member_v1": "it is a member of the channel prod",
        "demo_v1": "the platform protects it",
        "hung_v1": "its request metrics cannot be read: its predictor does not answer",
    }
    with traffic(lambda: ask(made[1]["url"])):
        time.sleep(4)
        assert due(slipway) == expected and set(states(slipway).values()) == {"deployed"}
        assert due(slipway, "--yes") == expected
    assert [name for name, state in states(slipway).items() if state != "deployed"] == ["idle_v1"]


@pytest.mark.slow
def test_what_has_expired_stays_so_until_its_file_changes_or_it_is_redeployed(slipway):
    slipway.stand_in_predictor()
    slipway.platform(lifetimes={"deactivate_after": "0s", "destroy_inactive": "0s"})
    file = slipway.submission("acme/tiny")
    plain = ["-s", "m_v1", "--yes", "--skip-preview", "--config", f"submission={file}"]
    slipway.run("up", file)
    assert due(slipway, "--yes") == {"m_v1": "deactivate"}
    assert slipway.json("preview", file)[0]["outcome"] == "no changes"
    assert slipway.json("up", file)["url"] is None
    assert "has expired" in slipway.pulumi("up", *plain).text and states(slipway) == {"m_v1": "inactive"}

    slipway.submission("acme/tiny", generation_params={"top_k": 3})
    assert slipway.json("preview", file)[0]["effects"][0]["kind"] == "endpoint"
    assert slipway.json("up", file)["url"]
    assert [due(slipway, "--yes")["m_v1"] for _ in range(2)] == ["deactivate", "destroy"]
    slipway.assert_nothing_left()
    assert "has expired" in slipway.run("up", file).stdout and "has expired" in slipway.run("preview", file).stdout
    slipway.pulumi("stack", "init", "m_v1")
    assert "has expired" in slipway.pulumi("up", *plain, code=PULUMI_FAILED).text
    assert states(slipway) == {"m_v1": "torndown"}

    assert slipway.json("redeploy", "m_v1")["url"]
    assert [due(slipway, "--yes")["m_v1"] for _ in range(2)] == ["deactivate", "destroy"]
    for path in (slipway.home.journal / "m_v1").glob("[es][vt]*"):  # as after 90 days
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert slipway.json("up", file)["expired"]
    assert slipway.json("up", slipway.submission("acme/tiny"))["url"]


@pytest.mark.slow
def test_a_submission_over_a_cap_is_refused_with_those_that_hold_the_places(slipway):
    slipway.stand_in_predictor()
    slipway.platform(capacity={"endpoints": 2, "endpoints_per_developer": 1})
    files = [slipway.submission("acme/tiny", name, developer_uid=name[0]) for name in ("a_v1", "a_v2", "b_v1", "c_v1")]
    for command in ("preview", "up", "preview"):
        errors = [each["error"] for each in slipway.json(command, *files, code=2) if each.get("error")]
        assert len(errors) == 2 and "allows 1 for a" in errors[0] and "held by a_v1, b_v1." in errors[1]
    slipway.pulumi("stack", "init", "a_v2")
    assert "held by a_v1." in slipway.pulumi("preview", "--config", f"submission={files[1]}", code=PULUMI_FAILED).text
    slipway.run("deactivate", "a_v1")
    slipway.run("up", *files[:3])
    assert "held by a_v2." in slipway.run("redeploy", "a_v1", code=2).text


@pytest.mark.slow
def test_of_two_commands_at_once_one_gets_the_last_place(slipway):
    slipway.stand_in_predictor()
    slipway.platform(capacity={"endpoints": 1})
    running = [slipway.start("up", slipway.submission("acme/tiny", name), "--json") for name in ("a_v1", "b_v1")]
    results = [json.loads(finish(process, code=(0, 2)).stdout) for process in running]
    assert sorted(result.get("code", "") for result in results) == ["", "capacity"]

    winner, loser = (result["submission_id"] for result in sorted(results, key=lambda result: "code" in result))
    slipway.run("deactivate", winner)
    slipway.stand_in_predictor("status:500")
    slipway.run("redeploy", winner, code=1)
    slipway.stand_in_predictor()
    assert slipway.json("up", slipway.folder / f"{loser}.yaml")["url"], "a failed update must hold no place"


@pytest.mark.slow
def test_what_expiry_destroyed_comes_back_with_its_commit_and_never_without_a_key(slipway, hub, tmp_path):
    slipway.stand_in_predictor()
    slipway.platform(lifetimes={"deactivate_after": "0s", "destroy_inactive": "0s"})
    slipway.environment["SLIPWAY_API_KEY"] = "the key"
    before = slipway.json("up", slipway.submission("acme/tiny"))
    del slipway.environment["SLIPWAY_API_KEY"]
    for state in ("inactive", "torndown"):
        due(slipway, "--yes")
        assert [(row["status"], row["expired"]) for row in slipway.json("ls")] == [(state, True)]
        assert "expired" in slipway.run("ls").stdout and "It has expired" in slipway.run("status", "m_v1").stdout
        assert slipway.json("chat", "m_v1", "-m", "Hello", code=2)["code"] == "expired"
    hub.publish("acme/tiny", tiny_checkpoint(tmp_path / "moved on", seed=1))

    changed = slipway.submission("acme/tiny", generation_params={"top_k": 3})
    for command in (("redeploy", "m_v1"), ("up", changed)):
        assert "had an API key when it expired" in slipway.json(*command, code=2)["error"]
    slipway.environment["SLIPWAY_API_KEY"] = "the key"
    after = slipway.json("redeploy", "m_v1")
    assert (after["model_commit"], after["revision"]) == (before["model_commit"], before["revision"])
    assert "expired" not in slipway.json("status", "m_v1")
