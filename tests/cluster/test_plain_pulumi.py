"""One stack under plain `pulumi`, with a reward model, GPUs and an ingress, through one failure after another.

The tests run in order. The quantizer is real, and the predictor is the stand-in that can misbehave.
"""

import json

import pytest

from tests.cluster.rig.cluster import GPUS, Operator
from tests.support.gates import TINY_GATE
from tests.support.slipway import PULUMI_FAILED

pytestmark = pytest.mark.slow

UP = ("up", "--yes", "--skip-preview")


@pytest.fixture(scope="module")
def operator(cluster, tiny_hub, tmp_path_factory):
    settings = cluster.settings(reach="ingress", strategy="recreate") | {
        "route": {"host": "{name}.{namespace}.test", "scheme": "http"},
        "serving_classes": [{"name": "whole-node", "gpus": GPUS}],
    }
    cluster.prepare(settings)
    with Operator(tmp_path_factory.mktemp("plain"), cluster, settings, tiny_hub) as made:
        made.stack("m_v1", made.submission("acme/tiny"))
        yield made


def jobs(operator):
    return operator.cluster.admin.items("batch/v1", "Job", operator.namespace)


def test_unreadable_weights_are_refused_by_preview(operator, tiny_hub, tmp_path):
    for path in tiny_hub.model_folder.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes()[: 5000 if path.suffix == ".safetensors" else None])
    tiny_hub.publish("acme/cut-short", tmp_path)
    operator.submission("acme/cut-short")
    assert "model.safetensors" in operator.pulumi("preview", code=PULUMI_FAILED).text
    assert operator.cluster.contents(operator.namespace) == []


def test_the_pods_own_message_is_the_error(operator):
    operator.submission("acme/tiny", reward_repo="acme/reward")
    operator.platform(build_image="build:refuse")
    assert "tensor lm_head is missing" in operator.pulumi(*UP, code=PULUMI_FAILED).text


def test_a_second_up_retries_the_jobs_and_then_finds_no_controller(operator, cluster):
    cluster.kserve.ignored.add(operator.namespace)
    operator.platform(cluster={"deadlines": {"controller": 1}})
    text = operator.pulumi(*UP, code=PULUMI_FAILED).text
    assert [job["status"].get("succeeded") for job in jobs(operator)] == [1, 1]
    assert "build model: built: " in text and "build reward: built: " in text
    assert f"starts an engine: {GPUS} × " in text
    assert "no controller picked it up" in text


def test_a_ready_service_whose_requests_all_time_out(operator, cluster):
    cluster.kserve.resume()
    operator.platform(image="serve:fake.hang", gate=TINY_GATE | {"timeout": 1, "latency": {"p90": 1}, "attempts": 1})
    text = operator.pulumi(*UP, code=PULUMI_FAILED).text
    assert "timeout" in text and "p90 is" not in text


def test_healthy_but_slow_replies(operator):
    operator.platform(image="serve:fake.slow.1", gate=TINY_GATE | {"latency": {"p90": 0.5}, "attempts": 1})
    text = operator.pulumi(*UP, code=PULUMI_FAILED).text
    assert "p90" in text and "0.5" in text and "best_of" in text


def test_it_comes_up_behind_the_ingress_and_the_failures_go(operator, cluster):
    operator.platform()
    tunnels = len(cluster.network.forwarded)
    operator.pulumi(*UP)
    outputs = json.loads(operator.pulumi("stack", "output", "--json").stdout)
    assert outputs["url"] == f"http://m-v1.{operator.namespace}.test/v1/models/m-v1:predict"
    assert cluster.ask(outputs["url"]).headers["X-Slipway-Revision"] == outputs["revision"]
    assert f"m-v1-{outputs['revision']}.{operator.namespace}.test" in cluster.network.hosts
    assert all(pod.startswith("engine-") for pod in cluster.network.forwarded[tunnels:]), (
        "the check went through the ingress"
    )
    assert len(cluster.services(operator.namespace)) == 1


def test_nothing_has_drifted(operator):
    operator.pulumi(*UP, "--refresh", "--expect-no-changes")


def test_a_viewer_previews_an_update_and_is_told_its_cost(operator, cluster):
    cluster.plane.kubeconfig(operator.kubeconfig, "viewer")
    operator.platform(image="serve:real", cluster={"strategy": "surge"})
    before = cluster.contents(operator.namespace)
    assert f"The update needs {GPUS} extra GPUs" in operator.pulumi("preview").text
    operator.platform(cluster={"replicas": {"max": 2}})
    steps = json.loads(operator.pulumi("preview", "--json").stdout)["steps"]
    changed = {step["urn"].split("::")[2].rpartition(":")[2] for step in steps if step["op"] != "same"}
    assert changed == {"InferenceService", "EngineLease", "Engine", "Replicas", "Record"}, (
        "it is neither restarted nor checked again"
    )
    assert cluster.contents(operator.namespace) == before
    cluster.plane.kubeconfig(operator.kubeconfig, "deployer")


def test_destroy_removes_the_reward_model_too(operator):
    assert list(operator.objects("rewards").entries())
    operator.pulumi("destroy", "--yes", "--skip-preview")
    operator.assert_only_the_journal_is_left()
