"""Two operators' submissions on one engine of the test cluster, with the real engine. The tests run in order."""

from types import SimpleNamespace

import pytest
import requests

from tests.cluster.rig import kserve
from tests.cluster.rig.cluster import Operator
from tests.quantize.lora import adapter, change_settings
from tests.support.minio import wait_until
from tests.support.traffic import traffic

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

GPU_CLASS = {"name": "one", "gpus": 1, "node_selector": {}, "cpus": 1}


@pytest.fixture(scope="module", params=["standard", "knative"])
def team(request, cluster, tiny_hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    lora = change_settings(adapter(folder / "lora", tiny_hub.model_folder), base_model_name_or_path="acme/tiny")
    tiny_hub.publish("acme/lora", lora)
    settings = cluster.settings(mode=request.param) | {"image": "serve:real", "serving_classes": [GPU_CLASS]}
    settings["cluster"]["deadlines"] |= {"settle": 1}
    cluster.prepare(settings)
    role = "admin" if request.param == "knative" else "deployer"  # Knative's gateway is in another namespace
    with (
        Operator(folder / "ann", cluster, settings, tiny_hub, role) as ann,
        Operator(folder / "bo", cluster, settings, tiny_hub, role) as bo,
    ):
        base = ann.json("up", ann.submission("acme/tiny", "base_v1"))
        lora = bo.json("up", bo.submission("acme/lora", "lora_v1"))
        yield SimpleNamespace(ann=ann, bo=bo, base=base, lora=lora, namespace=ann.namespace, mode=request.param)


def engine_pods(team):
    found = team.ann.cluster.admin.items(
        "v1", "Pod", team.namespace, labelSelector="app.kubernetes.io/component=engine"
    )
    return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]


def gpus(service):
    return service["spec"]["predictor"]["containers"][0]["resources"]["limits"].get("nvidia.com/gpu")


def test_only_the_engine_has_a_gpu_and_only_predictors_can_call_it(team, cluster):
    (engine,) = cluster.engines(team.namespace)
    assert team.base["engine"] == team.lora["engine"] == engine["metadata"]["labels"]["slipway/engine"]
    assert [gpus(engine), *map(gpus, cluster.services(team.namespace))] == ["1", None, None]
    assert len(cluster.admin.items("batch/v1", "Job", team.namespace)) == 2
    assert cluster.ask(team.base["url"]).ok and cluster.ask(team.lora["url"]).ok
    url = f"http://{engine['metadata']['name']}-predictor.{team.namespace}.svc/call"
    assert cluster.ask(url).status_code == 401
    (listed,) = team.bo.json("engines")
    assert (listed["submissions"], listed["gpus"], listed["ready_replicas"]) == (["base_v1", "lora_v1"], 1, 1)
    assert listed["resident_bytes"] and f"[engine {team.base['engine']}" in team.bo.run("logs", "lora_v1").stdout


def test_a_full_platform_takes_a_change_of_sampling_and_no_new_engine(team, cluster):
    bo, (pod,) = team.bo, engine_pods(team)
    bo.platform(capacity={"gpus": 1}, cluster={"strategy": "recreate"})
    assert "capacity.gpus" in bo.run("up", bo.submission("acme/tiny", "other_v1", profile="none"), code=2).text
    with traffic(lambda: cluster.ask(team.lora["url"])) as answers:
        after = bo.json("up", bo.submission("acme/lora", "lora_v1", {"top_k": 3}))
    assert set(answers) == {team.lora["revision"], after["revision"]}
    assert [each["metadata"]["uid"] for each in engine_pods(team)] == [pod["metadata"]["uid"]]
    team.lora = after


def test_an_added_replica_gets_the_adapter_and_goes_with_the_stack_that_asked_for_it(team, cluster):
    if team.mode == "knative":
        pytest.skip("the stand-in for Knative makes no new revision for a new minimum")
    team.ann.platform(cluster={"replicas": {"min": 2}})
    team.ann.run("up", "base_v1.yaml")
    pods = [cluster.kubelet.pods[pod["metadata"]["uid"]] for pod in engine_pods(team)]
    assert len(pods) == 2 and ("PodDisruptionBudget", f"engine-{team.base['engine']}") in cluster.contents(
        team.namespace, "slipway/engine"
    )
    assert all(cluster.ask(team.lora["url"]).ok for _ in range(30))
    for pod in pods:
        assert "slipway_engine_adapters 1.0" in requests.get(f"http://{pod.address}:8080/metrics", timeout=60).text


def test_the_first_stack_leaves_and_the_second_loses_no_request(team, cluster):
    with traffic(lambda: cluster.ask(team.lora["url"])) as answers:
        team.ann.pulumi("destroy", "-s", "base_v1", "--yes", "--skip-preview")
    assert set(answers) == {team.lora["revision"]}
    (engine,) = cluster.engines(team.namespace)
    assert [engine["spec"]["predictor"][key] for key in ("minReplicas", "maxReplicas")] == [1, 1]
    assert "PodDisruptionBudget" not in dict(cluster.contents(team.namespace, "slipway/engine"))


def test_up_mends_a_deleted_engine_and_the_last_stack_removes_everything(team, cluster):
    cluster.remove(cluster.engines(team.namespace)[0])
    wait_until(
        lambda: (
            not cluster.admin.items(
                "v1", "Pod", team.namespace, labelSelector=f"{kserve.LABEL}=engine-{team.base['engine']}"
            )
        )
    )
    assert team.bo.json("up", "lora_v1.yaml")["revision"] == team.lora["revision"] and cluster.ask(team.lora["url"]).ok
    team.bo.run("destroy", "lora_v1")
    team.bo.assert_only_the_journal_is_left()
