"""Spares and compiled code on the test cluster, with the real engine and downloader and a stand-in vLLM. In order."""

from types import SimpleNamespace

import pytest

from tests.cluster.rig.cluster import Operator
from tests.serving.predictors import stand_in_python
from tests.support.checkpoints import fine_tune
from tests.support.minio import wait_until
from tests.support.slipway import PULUMI_FAILED, finish
from tests.support.traffic import traffic

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def team(cluster, tiny_hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spares")
    for seed, name in enumerate("bc"):
        tiny_hub.publish(f"acme/{name}", fine_tune(tiny_hub.model_folder, folder / name, seed))
    # The node has room for two engines.
    gpus = int(cluster.admin.items("v1", "Node")[0]["status"]["allocatable"]["nvidia.com/gpu"]) // 2
    vllm = {"python": stand_in_python(folder), "arguments": ["-tp", "1"]}
    settings = cluster.settings() | {
        "image": "serve:real",
        "serving": {"engine": "vllm", "vllm": vllm},
        "serving_classes": [{"name": "half", "gpus": gpus, "cpus": 1}],
        "spares": [{"shape": "llama-*-w8a16", "max": 1}],
    }
    cluster.prepare(settings)
    with Operator(folder / "ann", cluster, settings, tiny_hub, "deployer") as ann:

        def pods():
            found = cluster.admin.items("v1", "Pod", ann.namespace, labelSelector="app.kubernetes.io/component=engine")
            return {each["metadata"]["uid"] for each in found if "deletionTimestamp" not in each["metadata"]}

        def up(repo, name, **fields):
            outputs = ann.json("up", ann.submission(repo, name, **fields))
            return outputs | ann.json("status", name)["engine_start"]

        yield SimpleNamespace(ann=ann, pods=pods, up=up, cluster=cluster)


def perplexity(team, outputs):
    url = outputs["url"].replace(":predict", ":score")
    return team.cluster.ask(url, body={"text": "Once upon a time there was a river."}).json()["perplexity"]


def test_the_second_pod_of_a_config_gets_what_the_first_compiled(team):
    first, second = team.up("acme/tiny", "a_v1"), team.up("acme/b", "b_v1")
    assert (first["kind"], second["kind"]) == ("cold", "cached")
    assert {"download", "imports", "vLLM", "compile", "warm-up"} <= {phase["name"] for phase in first["phases"]}
    assert len(list(team.ann.objects().entries("_compiled/"))) == 1
    team.a, team.perplexities = first, {"tiny": perplexity(team, first), "b": perplexity(team, second)}
    assert team.perplexities["tiny"] != team.perplexities["b"]


def test_a_released_engines_pod_is_taken_over_and_serves_the_new_weights_after_a_restart_too(team, cluster):
    pods = team.pods()
    team.ann.pulumi("destroy", "-s", "b_v1", "--yes", "--skip-preview")
    (spare,) = team.ann.json("spares")
    assert (
        f"takes over the spare engine {spare['name']}"
        in team.ann.run("check", team.ann.submission("acme/c", "c_v1")).stdout
    )
    with traffic(lambda: cluster.ask(team.a["url"])) as answers:
        after = team.up("acme/c", "a_v1")
    assert set(answers) == {team.a["revision"], after["revision"]}
    assert after["kind"] == "swapped" and team.pods() == pods and len(team.ann.json("spares")) == 1
    assert (swapped := perplexity(team, after)) not in team.perplexities.values()
    assert [each["ready_replicas"] for each in team.ann.json("engines")] == [1] and not team.ann.json("gc")

    for pod in cluster.admin.items("v1", "Pod", team.ann.namespace, labelSelector=f"slipway/engine={spare['name']}"):
        cluster.remove(pod)
    wait_until(lambda: len(team.pods() - pods) == 1 and cluster.ask(after["url"]).ok)
    assert perplexity(team, after) == pytest.approx(swapped)


def test_a_spare_gives_its_gpus_to_an_engine_of_another_shape(team):
    assert team.up("acme/tiny", "other_v1", profile="none")["kind"] == "cold"
    assert team.ann.json("spares") == []
    team.ann.run("destroy", "other_v1")
    assert len(team.pods()) == 1


def test_a_failed_build_gives_back_the_spare_that_was_started_ahead(team, tiny_hub):
    team.ann.platform(spares=[{"min": 1, "max": 1}])
    team.ann.run("destroy", "a_v1")
    team.ann.run("spares", "--stop")
    team.up("acme/tiny", "a_v2")
    (spare,) = team.ann.json("spares")
    wait_until(lambda: "is a spare" in "".join(logs_of(team, spare["name"])))
    team.ann.platform(spares=[{"min": 1, "max": 1}], build_image="build:refuse")
    team.ann.run("up", team.ann.submission("acme/b", "b_v2"), code=2)
    assert [each["name"] for each in team.ann.json("spares")] == [spare["name"]]
    team.ann.platform(spares=[{"max": 1, "lifetime": "25s"}])
    outputs = team.up("acme/b", "b_v3")
    assert outputs["kind"] == "swapped" and perplexity(team, outputs) == pytest.approx(team.perplexities["b"])


def logs_of(team, server):
    pods = [pod for pod in team.cluster.kubelet.pods.values() if pod.labels.get("slipway/engine") == server]
    return [path.read_text() for pod in pods if (path := pod.log("kserve-container")).exists()]


def test_kubernetes_itself_removes_a_spare_at_the_end_of_its_life(team, cluster):
    team.ann.run("up", "a_v2.yaml")
    team.ann.run("destroy", "a_v2", "b_v3")
    assert len(team.ann.json("spares")) == 1
    wait_until(lambda: not cluster.contents(team.ann.namespace, "slipway/engine"), 180)
    team.ann.assert_only_the_journal_is_left()


def test_an_engines_pod_starts_during_its_build_and_goes_when_that_fails(team, cluster):
    team.ann.platform(spares=[], build_image="build:idle")
    team.ann.stack("early_v1", team.ann.submission("acme/c", "early_v1"))
    update = team.ann.start_pulumi("up", "--yes", "--skip-preview")
    wait_until(lambda: team.pods() and cluster.admin.items("batch/v1", "Job", team.ann.namespace))
    cluster.remove(cluster.admin.items("batch/v1", "Job", team.ann.namespace)[0])
    assert "the Job was deleted" in finish(update, PULUMI_FAILED).text and not team.pods()
    team.ann.pulumi("destroy", "--yes", "--skip-preview")
    team.ann.assert_only_the_journal_is_left()
