"""More end-to-end cases on the cluster, for `make test-faults`. The predictor is the stand-in."""

import json
import os
import signal

import pytest

from targets.kubernetes.client.conditions import is_stopped
from targets.kubernetes.naming import Owner
from tests.cluster.rig import kserve
from tests.cluster.rig.client import path_of, path_to
from tests.cluster.rig.cluster import GPUS, Operator
from tests.cluster.rig.control_plane import ControlPlane
from tests.cluster.rig.plugin import pruned
from tests.support.hub import running_hub
from tests.support.minio import wait_until
from tests.support.slipway import PULUMI_FAILED, finish

pytestmark = pytest.mark.faults


@pytest.fixture
def operator(cluster, tiny_hub, tmp_path):
    settings = cluster.settings()
    cluster.prepare(settings)
    with Operator(tmp_path, cluster, settings, tiny_hub) as made:
        yield made


def up(operator, *flags, code=0, name="m_v1", **params):
    file = operator.submission("acme/tiny", name, generation_params=params)
    return operator.json("up", file, *flags, code=code)


def destroy(operator, name="m_v1"):
    operator.run("destroy", name)
    operator.assert_only_the_journal_is_left()


def serves(operator, outputs):
    return operator.cluster.ask(outputs["url"]).headers.get("X-Slipway-Revision") == outputs["revision"]


def has_pod(operator, component):
    labels = f"app.kubernetes.io/component={component}"
    return operator.cluster.admin.items("v1", "Pod", operator.namespace, labelSelector=labels)


HELD = {"build": {"build_image": "build:idle"}, "predictor": {"image": "serve:fake.never_ready"}}


@pytest.mark.parametrize("then", ["up", "destroy"])
@pytest.mark.parametrize("stage", HELD)
def test_after_everything_was_killed(operator, stage, then):
    operator.platform(**HELD[stage])
    running = operator.start("up", operator.submission("acme/tiny"))
    wait_until(lambda: has_pod(operator, stage), 300)
    os.killpg(running.pid, signal.SIGKILL)
    finish(running, None)
    if then == "up":
        operator.platform()
        assert serves(operator, up(operator))
        assert len(operator.cluster.services(operator.namespace)) == 1
    destroy(operator)


@pytest.mark.parametrize("stage", HELD)
def test_ctrl_c_tears_a_first_deployment_down(operator, stage):
    operator.platform(**HELD[stage])
    running = operator.start("up", operator.submission("acme/tiny"))
    wait_until(lambda: has_pod(operator, stage), 300)
    os.killpg(running.pid, signal.SIGINT)
    finish(running, 1)
    operator.assert_only_the_journal_is_left()


def test_objects_that_state_never_recorded_are_taken_over_or_removed(operator, cluster):
    """As when the engine dies between a create and its checkpoint."""

    def leave_unrecorded(**fields):
        file = operator.submission("acme/tiny", **fields)
        for manifest in operator.json("render", file)["items"]:
            # An engine is never created before its lease is recorded.
            if manifest["kind"] != "Service" and "slipway/submission" in manifest["metadata"]["labels"]:
                cluster.admin.apply(manifest, "a-killed-run")
        return file

    # A revision covers the platform's key, which `render` cannot read.
    operator.settings["cluster"] |= {"open_endpoints": ["m_v1"]}
    operator.platform()
    up(operator)
    assert serves(operator, operator.json("up", leave_unrecorded(profile="w8a8")))
    assert len(cluster.services(operator.namespace)) == 1
    file = leave_unrecorded(profile="none")
    operator.platform(build_image="another:real")
    assert serves(operator, operator.json("up", file))
    operator.platform(build_image="build:idle")
    leave_unrecorded(profile="fp8")
    destroy(operator)


def test_a_second_up_retries_a_job_that_has_not_changed(operator, cluster, tiny_hub):
    keys = cluster.admin.get(path_of("v1", "Secret", operator.namespace, "slipway-builder-s3"))
    cluster.admin.merge(path_to(keys), {"stringData": {"AWS_SECRET_ACCESS_KEY": "a-wrong-key"}})
    assert "does not accept the S3 keys of slipway-builder" in up(operator, code=1)["error"]
    assert cluster.contents(operator.namespace) == []
    cluster.admin.merge(path_to(keys), {"data": keys["data"]})

    with running_hub() as pods_hub:
        operator.platform(cluster={"build": {"env": {"HF_ENDPOINT": pods_hub.url}, "retries": 0}})
        assert "acme/tiny" in up(operator, "--keep-failed", code=None)["error"]
        (failed,) = cluster.admin.items("batch/v1", "Job", operator.namespace)
        pods_hub.publish("acme/tiny", tiny_hub.model_folder)
        assert serves(operator, up(operator))
    (job,) = cluster.admin.items("batch/v1", "Job", operator.namespace)
    assert job["metadata"]["uid"] != failed["metadata"]["uid"]
    destroy(operator)


def test_recreate_serves_a_full_cluster_and_goes_back_after_a_failure(operator):
    full = {"serving_classes": [{"name": "all", "gpus": GPUS}]}
    operator.platform(**full)
    first = up(operator)
    operator.platform(**full, cluster={"strategy": "recreate"}, image="serve:crash")
    assert "keeps crashing" in up(operator, code=1)["error"]
    assert serves(operator, first)
    operator.platform(**full, cluster={"strategy": "recreate"})
    second = up(operator, temperature=0.5)
    assert second["url"] == first["url"] and serves(operator, second)
    assert all(not is_stopped(engine) for engine in operator.cluster.engines(operator.namespace))

    # Without a refresh in between, as under plain `pulumi`.
    operator.platform(**full, cluster={"strategy": "recreate"}, image="serve:crash")
    up(operator, "--keep-failed", temperature=0.5, code=1)
    operator.platform(**full, cluster={"strategy": "recreate"})
    operator.pulumi("stack", "select", "m_v1")
    files = f"--config=submission={operator.folder / 'm_v1.yaml'}", f"--config=platform={operator.platform_file}"
    operator.pulumi("up", "--yes", "--skip-preview", *files)
    assert serves(operator, second)
    assert [is_stopped(engine) for engine in operator.cluster.engines(operator.namespace)] == [False]
    destroy(operator)


def test_knative_mode_from_a_laptop(operator, cluster):
    cluster.plane.kubeconfig(operator.kubeconfig, "admin")  # the gateway is in another namespace
    operator.platform(cluster={"mode": "knative", "replicas": {"min": 2}})
    first = up(operator)
    operator.platform(cluster={"mode": "knative", "replicas": {"min": 0, "max": 4}})
    second = up(operator, temperature=0.5)
    up(operator, temperature=0.5)
    (service,) = cluster.services(operator.namespace)
    assert service["metadata"]["annotations"]["autoscaling.knative.dev/initial-scale"] == "2"
    assert service["metadata"]["generation"] == 1, "Knative would make new pods for any change"
    cluster.admin.merge(path_to(service), {"metadata": {"annotations": {kserve.ASLEEP: "true"}}})
    wait_until(lambda: not has_pod(operator, "predictor"))
    assert second["url"] == first["url"] and serves(operator, second)
    destroy(operator)


def test_direct_calls_scaling_in_place_and_deactivation(operator, cluster):
    operator.environment["STAND_IN_DOMAINS"] = ".svc.cluster.local"
    operator.platform(cluster={"reach": "direct"})
    tunnels, first = len(cluster.network.forwarded), up(operator)
    assert all(pod.startswith("engine-") for pod in cluster.network.forwarded[tunnels:])
    operator.platform(cluster={"reach": "direct", "replicas": {"min": 2}})
    assert up(operator)["revision"] == first["revision"]
    assert operator.json("status", "m_v1")["replicas"] == {"ready": 2, "wanted": 2}
    operator.run("deactivate", "m_v1")
    assert {kind for kind, _ in cluster.contents(operator.namespace)} == {"ConfigMap", "Job", "Pod", "Secret"}
    assert has_pod(operator, "predictor") == []
    operator.run("redeploy", "m_v1")
    assert serves(operator, first)
    destroy(operator)


def test_two_ids_with_one_kubernetes_name(operator):
    long = "long-" * 11 + "v1"
    first = up(operator, name=long)
    error = up(operator, name=Owner(long, operator.namespace, "").name, code=2)["error"]
    assert f"belongs to the submission {long}" in error
    assert serves(operator, first)
    destroy(operator, long)


def test_another_cluster_is_refused_and_nothing_is_forgotten(operator, cluster, tmp_path):
    first = up(operator)
    (tmp_path / "other").mkdir()
    with ControlPlane(tmp_path / "other").running() as other:
        other.kubeconfig(operator.kubeconfig, "admin")
        assert "cluster" in up(operator, code=2)["error"]
        assert "the kubeconfig leads to" in operator.run("destroy", "m_v1", code=2).text
    cluster.plane.kubeconfig(operator.kubeconfig, "deployer")
    assert serves(operator, first)
    assert up(operator)["revision"] == first["revision"]
    destroy(operator)


def test_a_stack_whose_cluster_is_gone_is_retired_without_writing_to_another(operator, tmp_path):
    up(operator)
    (tmp_path / "other").mkdir()
    operator.environment["PULUMI_K8S_DELETE_UNREACHABLE"] = "true"
    with ControlPlane(tmp_path / "other").running() as other:
        other.kubeconfig(operator.kubeconfig, "admin")
        admin, metadata = other.client(), {"name": "m-v1", "namespace": operator.namespace}
        admin.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": operator.namespace}})
        theirs = {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]}}
        theirs = admin.apply(theirs)
        assert "KUBECONFIG=/dev/null" in operator.run("destroy", "m_v1", code=2).text
        operator.environment["KUBECONFIG"] = os.devnull
        operator.run("destroy", "m_v1")
        assert admin.get(path_to(theirs)) == theirs
    assert operator.objects().folders() == ["_history"]
    for service in operator.cluster.services(operator.namespace) + operator.cluster.engines(operator.namespace):
        operator.cluster.remove(service)


@pytest.mark.parametrize("stack", ["m_v1", "platform"])
def test_plain_pulumi_never_writes_to_another_cluster_for_a_stack_that_is_half_made(cluster, tiny_hub, tmp_path, stack):
    """Its last resources are the plugin's, which would delete by name."""
    (tmp_path / "other").mkdir()
    with (
        Operator(tmp_path, cluster, cluster.settings(), tiny_hub, "admin") as admin,
        ControlPlane(tmp_path / "other").running() as other,
    ):
        admin.give_pod_keys()
        admin.run("platform", "up")
        last = "guard-last"
        if stack == "m_v1":
            admin.platform(image="serve:crash")
            up(admin, "--keep-failed", code=1)
        else:
            (urn,) = [
                word
                for word in admin.pulumi("stack", "-s", stack, "--show-urns").stdout.split()
                if "::" in word and last in word
            ]
            admin.pulumi("state", "delete", "-s", stack, "--yes", urn)
        rendered = (
            admin.json("platform", "render")["items"] + admin.json("render", admin.submission("acme/tiny"))["items"]
        )
        theirs = [other.client().apply(each | ({"data": {}} if each["kind"] == "Secret" else {})) for each in rendered]

        other.kubeconfig(admin.kubeconfig, "admin")
        admin.environment["PULUMI_K8S_DELETE_UNREACHABLE"] = "true"
        assert "the kubeconfig leads to" in admin.pulumi("destroy", "-s", stack, "--yes", code=PULUMI_FAILED).text
        for each in theirs:
            assert "deletionTimestamp" not in other.client().get(path_to(each))["metadata"]
        cluster.plane.kubeconfig(admin.kubeconfig, "admin")
        admin.run("destroy", "m_v1", "--if-exists")
        admin.run("platform", "destroy")
        assert cluster.admin.get(path_of("v1", "Namespace", name=admin.namespace)) is None
        assert (
            cluster.admin.get(path_of("rbac.authorization.k8s.io/v1", "ClusterRole", name=f"slipway-{admin.namespace}"))
            is None
        )


def test_a_namespace_that_becomes_an_existing_one_is_kept(cluster, tiny_hub, tmp_path):
    with Operator(tmp_path, cluster, cluster.settings(), tiny_hub, "admin") as admin:
        admin.give_pod_keys()
        admin.run("platform", "up")
        admin.platform(cluster={"existing_namespace": True})
        admin.run("platform", "up")
        admin.run("platform", "destroy")
        assert cluster.admin.get(path_of("v1", "Namespace", name=admin.namespace))["status"]["phase"] == "Active"
        assert [each["metadata"]["name"] for each in cluster.admin.items("v1", "ServiceAccount", admin.namespace)] == [
            "default"
        ]
        assert cluster.contents(admin.namespace, "app.kubernetes.io/part-of") == []


def test_monitoring_and_isolation_come_and_go_with_their_settings(cluster, tiny_hub, tmp_path):
    def live(manifests):
        return [found and pruned(found, each) for each in manifests for found in [cluster.admin.get(path_to(each))]]

    settings = {
        "monitoring": {"operator": True, "labels": {"release": "a"}},
        "network_policy": {"from_namespaces": ["a"]},
    }
    with Operator(tmp_path, cluster, cluster.settings(existing_namespace=True), tiny_hub, "admin") as admin:
        cluster.admin.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": admin.namespace}})
        admin.give_pod_keys()
        admin.run("platform", "up")
        without = admin.json("platform", "render")["items"]
        admin.platform(cluster=settings)
        added = [each for each in admin.json("platform", "render")["items"] if each not in without]
        assert [each["kind"] for each in added] == [*["NetworkPolicy"] * 4, "PodMonitor", "PrometheusRule", "ConfigMap"]
        assert [each["check"] for each in admin.json("doctor", code=1) if not each["ok"]] == ["isolation", "monitoring"]
        for leave in (("platform", "up"), ("platform", "destroy")):
            admin.platform(cluster=settings)
            admin.run("platform", "up")
            assert live(added) == added and admin.json("platform", "preview") == []
            admin.run("doctor")
            admin.platform()
            admin.run(*leave)
            assert live(added) == [None] * len(added)


def test_gc_removes_what_a_lost_state_left(operator):
    up(operator)
    operator.pulumi("stack", "rm", "m_v1", "--force", "--yes")
    assert "is already here" in up(operator, code=2)["error"]
    assert [orphan["removed"] for orphan in operator.json("gc", "--remove")] == [False]
    (orphan,) = operator.json("gc", "--remove", "m_v1")
    assert {"InferenceService", "Job", "Service"} <= {item.split()[0] for item in orphan["items"]}
    operator.assert_only_the_journal_is_left()


def test_the_platform_is_previewed_kept_in_place_and_destroyed_by_force(cluster, tiny_hub, tmp_path):
    settings = cluster.settings(buckets={"force_destroy": True})
    with Operator(tmp_path, cluster, settings, tiny_hub, "admin") as admin:
        assert "The pods need S3 keys" in admin.run("platform", "up", code=2).text
        admin.give_pod_keys()
        assert "create kubernetes:core/v1:Namespace" in admin.run("platform", "preview").stdout
        assert cluster.admin.get(path_of("v1", "Namespace", name=admin.namespace)) is None
        admin.run("platform", "up")
        assert admin.json("platform", "preview") == []
        admin.platform(namespace="elsewhere")
        assert "cannot move" in admin.run("platform", "up", code=2).text
        assert cluster.admin.get(path_of("v1", "Namespace", name="elsewhere")) is None
        admin.platform()

        up(admin)
        before = json.dumps(cluster.contents(admin.namespace, "app.kubernetes.io/part-of"))
        assert "still holds m_v1" in admin.pulumi("destroy", "--stack=platform", "--yes", code=PULUMI_FAILED).text
        assert json.dumps(cluster.contents(admin.namespace, "app.kubernetes.io/part-of")) == before
        destroy(admin)
        assert admin.json("platform", "destroy")["buckets_kept"] is False
        assert not admin.objects().bucket_exists()
