"""Engines that share this machine's GPUs and become spares, with stand-ins for vLLM and `nvidia-smi`. In order."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest

from tests.quantize.lora import CAUSAL
from tests.serving.predictors import REAL_VLLM, stand_in_python
from tests.serving.test_shared_engine import expected_logprobs, prompt_logprobs
from tests.support.checkpoints import fine_tune, tiny_checkpoint
from tests.support.gpus import stand_in_gpus
from tests.support.minio import wait_until
from tests.support.slipway import ENGINE, Slipway, ask
from tests.support.traffic import traffic

pytestmark = pytest.mark.filterwarnings("ignore")

slow = pytest.mark.slow


class Team(Slipway):
    def __init__(self, folder, serving, **environment):
        super().__init__(folder, **environment)
        self.serving = serving
        base = tiny_checkpoint(folder / "a", dtype="float32", hidden_size=128, tie_word_embeddings=False)
        for seed, name in enumerate("bc"):
            fine_tune(base, folder / name, seed)

    def keep(self, **rule):
        spares = [{"shape": "gemma-*", "min": 5}, {"shape": "llama-*-none", **rule}] if rule else []
        self.platform(serving=self.serving, spares=spares)

    def file(self, model, name=None):
        return self.submission(self.folder / model, f"{name or model}_v1", {"max_input_tokens": 128}, profile="none")

    def up(self, model, name=None):
        """Deploys the model, and checks that its own weights answer."""
        outputs = self.json("up", self.file(model, name))
        served = prompt_logprobs(SimpleNamespace(url=outputs["url"].partition("/v1/")[0]))
        np.testing.assert_allclose(served, expected_logprobs(CAUSAL.from_pretrained(self.folder / model)), atol=2e-3)
        return outputs

    def servers(self):
        return {process.pid: process.environ() for process in self.processes(ENGINE)}

    def start_of(self, name):
        return self.json("status", f"{name}_v1")["engine_start"]


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spares")
    # Each GPU has room for one engine of about 1.7 GiB.
    with Team(
        folder, {"vllm": {"python": stand_in_python(folder)}}, **stand_in_gpus(folder, ("L4", 3), ("L4", 3.1))
    ) as made:
        made.keep(max=1)
        yield made


def test_a_released_engine_is_taken_over_by_the_next_fine_tune(team):
    team.up("a")
    servers = team.servers()
    assert team.start_of("a")["kind"] == "cold"
    team.run("destroy", "a_v1")
    (spare,) = team.json("spares")
    assert re.fullmatch(r"llama-\d+m-none", spare["shape"]) and not list(team.home.engines.iterdir())
    assert f"takes over the spare engine {spare['name']}" in team.run("check", team.file("b")).stdout
    team.up("b")
    assert team.servers() == servers and team.json("spares") == []
    assert "engine start:  swapped into a spare" in team.run("status", "b_v1").stdout
    assert "swap" in [phase["name"] for phase in team.start_of("b")["phases"]]
    team.run("report", "b_v1", "--output", team.folder / "report.html")
    assert "<span>swap</span>" in (team.folder / "report.html").read_text()


@slow
def test_an_update_starts_beside_the_old_version_on_a_gpu_that_has_room(team):
    before = team.up("b")
    with traffic(lambda: ask(before["url"])) as answers:
        after = team.up("c", "b")
    assert set(answers) == {before["revision"], after["revision"]}
    assert team.start_of("b")["kind"] == "cached" and len(team.json("spares")) == 1
    servers = list(team.servers().values())
    assert sorted(each["CUDA_VISIBLE_DEVICES"] for each in servers) == ["0", "1"]
    assert all(json.loads(each["SLIPWAY_ENGINE"])["kv_cache_bytes"] for each in servers)
    assert "--kv-cache-memory-bytes" in team.run("logs", "b_v1").stdout


@slow
def test_a_spare_gives_way_to_another_shape_and_a_full_machine_refuses(team):
    other = team.submission(team.folder / "a", "other_v1", profile="w8a16")
    assert ask(team.json("up", other)["url"]).ok and team.json("spares") == [] and len(team.servers()) == 2
    assert "no room for it now" in team.run("check", team.file("a")).stdout
    refusal = team.json("up", team.file("a"), code=2)
    assert re.search(r"needs 1\.\d GiB on a GPU, and this machine has room for .* on GPU \d .L4.", refusal["error"])
    team.run("destroy", "other_v1")


@slow
def test_a_spare_is_started_ahead_and_replaced_within_the_cap(team):
    team.run("destroy", "b_v1")
    team.run("spares", "--stop")
    team.keep(min=1, max=1)
    team.up("a")
    (first,) = team.json("spares")
    team.run("deactivate", "a_v1")
    (second,) = team.json("spares")
    assert first["name"] != second["name"], "the newer one stays"
    team.up("b")
    assert team.start_of("b")["kind"] == "swapped" and len(team.json("spares")) == 1
    team.run("destroy", "a_v1")


@slow
def test_up_mends_an_engine_of_a_pool_after_a_reboot(team):
    team.reboot()
    team.keep(max=1, lifetime="21s")
    assert team.json("status", "b_v1")["status"] == "stopped" and team.json("spares") == []
    team.up("b")
    assert team.json("status", "b_v1")["status"] == "deployed"


def test_nothing_is_left_once_the_last_spare_has_ended(team):
    team.run("destroy", "b_v1")
    if "lifetime" not in team.platform_file.read_text():  # the slow tests, which shorten it, have not run
        assert "ended" in team.run("spares", "--stop").stdout
    wait_until(lambda: not team.processes())
    team.assert_nothing_left()


@pytest.mark.vllm
def test_the_same_on_real_vllm(tmp_path):
    with Team(tmp_path, {"engine": "vllm", "vllm": {"python": REAL_VLLM}}) as team:
        team.keep(max=1)
        first = team.up("a")
        with traffic(lambda: ask(first["url"])) as answers:
            second = team.up("b", "a")
        assert set(answers) == {first["revision"], second["revision"]} and team.start_of("a")["kind"] == "cached"
        team.up("c")
        assert team.start_of("c")["kind"] == "swapped"
        team.run("destroy", "a_v1", "c_v1")
        team.run("spares", "--stop")
        team.assert_nothing_left()
