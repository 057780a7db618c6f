"""The ways in which such pipelines are known to fail, and what the user is told."""

import json
import shutil

import pytest

from tests.support.checkpoints import tiny_classifier
from tests.support.gates import TINY_GATE
from tests.support.slipway import PREDICTOR, PULUMI_FAILED, finish


def test_an_unreadable_checkpoint_is_refused_from_its_headers(slipway, hub, tiny, tmp_path):
    broken = shutil.copytree(tiny, tmp_path / "broken")
    config = json.loads((broken / "config.json").read_text())
    layers = config["num_hidden_layers"]
    (broken / "config.json").write_text(json.dumps({**config, "num_hidden_layers": layers + 1}))
    hub.publish("acme/broken", broken)
    file = slipway.submission("acme/broken")

    slipway.pulumi("stack", "init", "m_v1")
    slipway.pulumi("config", "set", "submission", file)
    assert f"layers.{layers}" in slipway.pulumi("preview", code=PULUMI_FAILED).text
    assert f"layers.{layers}" in slipway.json("check", file, code=2)["error"]
    assert f"layers.{layers}" in slipway.json("up", file, code=2)["error"]

    assert not slipway.home.s3.joinpath("data").exists()
    (row,) = slipway.json("ls")
    assert (row["status"], row["model_repo"]) == ("failed", "acme/broken")
    assert f"layers.{layers}" in row["reason"]
    slipway.assert_nothing_left()


@pytest.mark.parametrize(
    ("behaviour", "gate", "said", "unsaid"),
    [
        ("hang", {"timeout": 0.5}, ["timeout", "0.5 s"], ["p90 0.5"]),
        ("slow:0.3", {"latency": {"p90": 0.1}}, ["p90", "0.1 s", "best_of"], ["%s"]),
        ("wrong_shape", {}, ["model_output", "null"], []),
    ],
    ids=["ready but silent", "healthy but slow", "reply is no text"],
)
@pytest.mark.slow
def test_a_first_deployment_that_fails_its_check_says_why_and_is_removed(slipway, behaviour, gate, said, unsaid):
    slipway.stand_in_predictor(behaviour)
    slipway.platform(gate={**TINY_GATE, **gate})
    error = slipway.json("up", slipway.submission("acme/tiny"), code=1)["error"]
    assert all(words in error for words in said) and not any(words in error for words in unsaid), error
    assert len(error.splitlines()) < 10
    slipway.assert_nothing_left()
    status = slipway.json("status", "m_v1")
    assert status["status"] == "failed"
    assert said[0] in status["reason"]


@pytest.mark.slow
def test_two_teardowns_at_once_leave_nothing_of_a_kept_failure(slipway, hub, tmp_path):
    hub.publish("acme/judge", tiny_classifier(tmp_path / "judge"))
    slipway.stand_in_predictor("status:500")
    slipway.run("up", slipway.submission("acme/tiny", reward_repo="acme/judge"), "--keep-failed", code=1)
    assert len(slipway.processes(PREDICTOR)) == 1
    assert slipway.bucket("slipway-rewards").folders("_artifacts/")

    assert "Add --yes" in slipway.run("destroy", "--failed", code=2).text
    assert slipway.json("destroy", "--older-than", "1h", "--yes") == []
    for teardown in [slipway.start("destroy", "m_v1"), slipway.start("destroy", "m_v1")]:
        assert "torn down" in finish(teardown).stdout
    slipway.assert_nothing_left()
    assert "500" in slipway.run("logs", "m_v1").stdout
    assert "Did you mean m_v1?" in slipway.run("destroy", "m_v2", code=2).text
