"""Submissions that share an engine and artifacts on this machine, with the real engine. The tests run in order."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import requests

from tests.quantize.lora import CAUSAL, edited_weights, train
from tests.serving.test_shared_engine import expected_logprobs, prompt_logprobs
from tests.support.checkpoints import tiny_checkpoint, tiny_classifier
from tests.support.minio import wait_until
from tests.support.slipway import ENGINE, PREDICTOR, Slipway, ask
from tests.support.traffic import traffic

pytestmark = pytest.mark.filterwarnings("ignore")

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    base = tiny_checkpoint(folder / "base", dtype="float32")
    references = {"base_v1": CAUSAL.from_pretrained(base), "lora_v1": train(folder / "lora", base)}
    return SimpleNamespace(
        base=base, lora=folder / "lora", reward=tiny_classifier(folder / "reward"), references=references
    )


@pytest.fixture(scope="module")
def slipway(tmp_path_factory, models):
    with Slipway(tmp_path_factory.mktemp("sharing")) as made:

        def file(name, model, **params):
            params = {"reward_max_token_input": 64, "max_input_tokens": 128, **params}
            return made.submission(model, name, params, profile="none", reward_repo=str(models.reward))

        made.file, files = file, [file("base_v1", models.base), file("lora_v1", models.lora, temperature=0.5)]
        made.previews = made.json("preview", *files)
        made.outputs = {each["submission_id"]: each for each in made.json("up", *files, "--parallel", "2")}
        made.engine = made.outputs["base_v1"]["engine"]
        yield made


def artifacts(slipway):
    return {name: slipway.bucket(f"slipway-{name}").folders("_artifacts/") for name in ("models", "rewards")}


def assert_answers_rightly(slipway, models, name):
    server = SimpleNamespace(url=slipway.outputs[name]["url"].partition("/v1/")[0])
    np.testing.assert_allclose(prompt_logprobs(server), expected_logprobs(models.references[name]), atol=5e-3)


def test_two_at_once_build_once_and_share_one_engine(slipway, models):
    base, lora = slipway.outputs.values()
    costs = [each["cost"] for each in slipway.previews]
    assert costs == ["starts an engine: a process on this machine", f"joins engine {slipway.engine}: no new GPU"]
    assert (lora["engine"], lora["reward_uri"]) == (base["engine"], base["reward_uri"]) and lora["url"] != base["url"]
    assert (len(slipway.processes(ENGINE)), len(slipway.processes(PREDICTOR))) == (1, 2)
    assert [len(found) for found in artifacts(slipway).values()] == [2, 1]
    logs = [slipway.run("logs", name).stdout for name in slipway.outputs]
    assert "".join(logs).count("progress: built:") == 3 and all(f"[engine {slipway.engine}]" in log for log in logs)
    for name, outputs in slipway.outputs.items():
        assert_answers_rightly(slipway, models, name)
        assert ask(outputs["url"]).json()["predictions"][0]["reward_input"]


def test_the_commands_know_the_engine(slipway, models):
    (engine,) = slipway.json("engines")
    assert (engine["name"], engine["submissions"], engine["adapters"]) == (slipway.engine, ["base_v1", "lora_v1"], 1)
    assert engine["ready_replicas"] == 1 and engine["resident_bytes"] > 2**26
    assert "base_v1, lora_v1 (1 unmerged LoRA)" in slipway.run("engines").stdout
    text = slipway.run("check", slipway.file("new_v1", models.lora, top_k=2)).stdout
    assert f"Cost: joins engine {slipway.engine}: no new GPU" in text and "LoRA: served unmerged" in text
    assert "**Cost:** `joins engine" in slipway.run("preview", "new_v1.yaml", "--markdown").stdout
    assert slipway.json("gc") == []


def test_a_change_of_sampling_keeps_the_engine_and_every_request(slipway, models):
    engine, before = slipway.processes(ENGINE), slipway.outputs["lora_v1"]
    with traffic(lambda: ask(before["url"])) as answers:
        after = slipway.json("up", slipway.file("lora_v1", models.lora, temperature=0.9, best_of=5))
    assert set(answers) == {before["revision"], after["revision"]} and slipway.processes(ENGINE) == engine


@slow
def test_a_killed_engine_comes_back_and_gets_its_adapter(slipway, models):
    slipway.processes(ENGINE)[0].kill()
    wait_until(lambda: ask(slipway.outputs["lora_v1"]["url"]).ok)
    assert_answers_rightly(slipway, models, "lora_v1")


@slow
def test_one_stack_brings_a_lost_engine_back_for_all(slipway, models):
    (engine,), predictors = slipway.processes(ENGINE), slipway.processes(PREDICTOR)
    for process in (engine.parent(), engine):
        process.kill()
    assert {row["status"] for row in slipway.json("ls")} == {"stopped"}
    failed = [row["check"] for row in slipway.json("doctor", code=1) if not row["ok"]]
    assert "engines" in failed
    slipway.run("redeploy", "base_v1")
    assert_answers_rightly(slipway, models, "lora_v1")
    assert slipway.processes(PREDICTOR) == predictors


@slow
def test_a_bad_adapter_fails_alone_and_leaves_nothing(slipway, models, tmp_path):
    with edited_weights(bad := shutil.copytree(models.lora, tmp_path / "bad")) as tensors:
        for tensor in tensors.values():
            tensor.fill_(1e30)
    engine, stored = slipway.processes(ENGINE), artifacts(slipway)
    with traffic(lambda: ask(slipway.outputs["base_v1"]["url"])) as answers:
        assert "overflow" in slipway.json("up", slipway.file("bad_v1", bad), code=(1, 2))["error"]
    assert set(answers) == {slipway.outputs["base_v1"]["revision"]}
    assert (slipway.processes(ENGINE), artifacts(slipway)) == (engine, stored)


@slow
def test_the_cap_refuses_a_dedicated_engine_and_not_a_stack_that_joins(slipway, models):
    slipway.platform(capacity={"gpus": 1}, engines={"dedicated": ["own-*"]})
    for command in ("preview", "up"):
        refused = slipway.json(command, slipway.file("own_v1", models.base), code=2)
        assert (refused[0] if command == "preview" else refused)["code"] == "capacity"
    assert slipway.json("up", slipway.file("joins_v1", models.base, top_k=7))["engine"] == slipway.engine
    slipway.platform(engines={"dedicated": ["own-*"]})
    stored, own = artifacts(slipway), slipway.json("up", "own_v1.yaml")
    assert own["engine"] != slipway.engine and len(slipway.processes(ENGINE)) == 2 and artifacts(slipway) == stored
    slipway.run("destroy", "own_v1", "joins_v1")
    slipway.platform()


@slow
def test_a_stack_changes_from_the_base_to_a_lora_of_it_and_back(slipway, models):
    engine = slipway.processes(ENGINE)
    for model in (models.lora, models.base):
        assert slipway.json("up", slipway.file("base_v1", model))["engine"] == slipway.engine
    assert slipway.processes(ENGINE) == engine and slipway.json("engines")[0]["submissions"] == ["base_v1", "lora_v1"]
    assert_answers_rightly(slipway, models, "base_v1")


@slow
def test_up_restores_a_lost_ledger_and_gc_removes_nothing_meanwhile(slipway):
    shutil.rmtree(slipway.home.leases)
    found = slipway.json("gc", "--remove")
    assert len(found) == 4 and not any(each["removed"] for each in found)
    slipway.run("up", "base_v1.yaml", "lora_v1.yaml")
    assert slipway.json("gc") == [] and len(slipway.json("engines")[0]["submissions"]) == 2


def test_the_last_to_leave_removes_the_engine_and_then_the_artifacts(slipway, models):
    slipway.pulumi("destroy", "-s", "base_v1", "--yes", "--skip-preview")
    assert_answers_rightly(slipway, models, "lora_v1")
    assert slipway.json("deactivate", "lora_v1")["engine"] is None
    assert slipway.processes(ENGINE) == slipway.json("engines") == []
    assert [len(found) for found in artifacts(slipway).values()] == [2, 1]
    with pytest.raises(requests.ConnectionError):
        ask(slipway.outputs["lora_v1"]["url"])
    slipway.run("destroy", "lora_v1")
    slipway.assert_nothing_left()
