import pytest

from submission.platform import Platform
from targets.buckets import open_bucket
from targets.hosts import host_for
from targets.kubernetes.doctor.cluster_checks import diagnose
from tests.cluster.rig import kserve
from tests.cluster.rig.client import path_of, path_to
from tests.cluster.rig.traefik import HOSTS, PUBLIC
from tests.support.minio import free_port

DRIVER, MEMORY = "nvidia.com/cuda.driver-version.major", "nvidia.com/gpu.memory"


def failures(platform):
    return {name: detail for name, ok, detail in diagnose(platform) if not ok}


def test_kserve_must_be_there_running_and_recent(bench, cluster):
    platform = bench().platform
    found = {name: detail for name, ok, detail in diagnose(platform) if ok}
    assert list(found) == [
        "cluster",
        "namespace",
        "accounts",
        "permissions",
        "API key",
        "KServe",
        "downloader",
        "nodes",
    ]
    assert (found["KServe"], found["downloader"]) == (
        "KServe 0.20",
        "the ClusterStorageContainer default, with 1Gi of memory",
    )
    with cluster.kserve.down():
        assert "has no running pod" in failures(platform)["KServe"]
        manager = cluster.admin.get(kserve.CONTROLLER)["spec"]["template"]["spec"]["containers"][0]
        for image, expected in (
            ("registry:5000/kserve:v0.17.1", "KServe 0.17 is too old. Install KServe 0.18 or later."),
            (manager["image"], "KServe's controller is down"),
        ):
            cluster.admin.merge(
                kserve.CONTROLLER, {"spec": {"template": {"spec": {"containers": [manager | {"image": image}]}}}}
            )
            assert failures(platform)["KServe"].startswith(expected)


@pytest.mark.parametrize(
    ("labels", "disk", "expected"),
    [
        ({DRIVER: "580", MEMORY: "23034"}, "95Gi", None),
        ({}, "18242267924", "offer 17 GiB of disk, and a model that fills it needs 23 GiB"),
        ({DRIVER: "570"}, "95Gi", "NVIDIA driver 570, and the serving image needs 580"),
        ({"nvidia.com/cuda.driver.major": "550"}, "95Gi", "NVIDIA driver 550"),
        ({MEMORY: "15360"}, "95Gi", "counts on 22 GiB a GPU and may run on l4, whose GPUs have 15.0"),
    ],
)
def test_nodes_that_cannot_run_their_class(bench, cluster, labels, disk, expected):
    platform = bench(serving_classes=[{"name": "l4", "gpu_memory_gib": 22, "node_selector": {"pool": "l4"}}]).platform
    assert diagnose(platform)[-1] == ("nodes", True, "1 in all; none at present for the class l4")
    metadata = {"name": "l4", "labels": {"pool": "l4", **labels}}
    node = cluster.admin.apply(
        {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"unschedulable": True}}
    )
    try:
        room = {"nvidia.com/gpu": "1", "ephemeral-storage": disk}
        cluster.admin.merge(path_to(node) + "/status", {"status": {"allocatable": room, "capacity": room}})
        found = failures(platform)
    finally:
        cluster.admin.delete(path_to(node), propagationPolicy="Background")
    assert expected in found["nodes"] if expected else found == {}


def deep(made):
    return {
        name: (ok, detail)
        for name, ok, detail in host_for(made.site).doctor.diagnose_deep(made.platform, "ours", print)
    }


@pytest.mark.parametrize("gateway", [None, PUBLIC], ids=["Ingress", "HTTPRoute"])
def test_a_deep_check_proves_the_path_and_leaves_nothing(bench, cluster, tiny_hub, resolve, gateway):
    made = bench(route=HOSTS | {"gateway": gateway}, cluster={"build": {"env": {"HF_ENDPOINT": tiny_hub.url}}})
    found = deep(made)
    assert [(name, ok) for name, (ok, _) in found.items()] == [
        (name, True) for name in ("build pod", "engine pod", "predictor pod", "url", "clean-up")
    ]
    assert found["url"][1] == f"http://{cluster.network.hosts[-1]} answered"
    assert cluster.contents(made.namespace) == []
    assert [entry for bucket in made.site.buckets for entry in open_bucket(made.site, bucket).entries()] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "step", "expected"),
    [
        ("hub", "build pod", "cannot reach the Hub at http://127.0.0.1:"),
        ("builder", "build pod", "In a build's pod: Cannot write proof to s3://"),
        ("predictor", "engine pod", "its pod could not download the artifacts"),
        ("image", "engine pod", "serve:missing cannot be pulled"),
    ],
)
def test_a_deep_check_names_what_only_a_pod_can_find(bench, cluster, tiny_hub, fault, step, expected):
    hub = f"http://127.0.0.1:{free_port()}" if fault == "hub" else tiny_hub.url
    made = bench(
        cluster={"build": {"env": {"HF_ENDPOINT": hub}}}, image="serve:missing" if fault == "image" else "serve:real"
    )
    if keys := cluster.admin.get(path_of("v1", "Secret", made.namespace, f"slipway-{fault}-s3")):
        cluster.admin.merge(path_to(keys), {"stringData": {"AWS_SECRET_ACCESS_KEY": "wrong"}})
        assert (
            f"does not accept the S3 keys of slipway-{fault} (SignatureDoesNotMatch)"
            in failures(made.platform)["accounts"]
        )
    ((name, detail),) = [(name, detail) for name, (ok, detail) in deep(made).items() if not ok]
    assert name == step and expected in detail
    assert cluster.contents(made.namespace) == []


def test_what_the_platform_lacks_is_named(bench, cluster, tmp_path):
    made = bench()
    cluster.remove(cluster.admin.get(path_of("v1", "Secret", made.namespace, "slipway-predictor-s3")))
    assert "slipway-predictor-s3 lacks the S3 keys" in failures(made.platform)["accounts"]
    cluster.plane.kubeconfig(tmp_path / "kubeconfig", "viewer")
    assert "you may not create ingresses" in failures(made.platform)["permissions"]
    cluster.plane.kubeconfig(tmp_path / "kubeconfig", "stranger")
    assert "answered 403" in failures(made.platform)["cluster"]
    cluster.plane.kubeconfig(tmp_path / "kubeconfig", "admin")
    assert "Run `slipway platform up`" in failures(Platform.model_validate(cluster.settings()))["namespace"]


@pytest.mark.parametrize("content", ["", "users: [{token: s3cret", "- a list", "current-context: gone\ncontexts: []"])
def test_an_unusable_kubeconfig_is_explained_and_not_quoted(cluster, tmp_path, monkeypatch, content):
    (tmp_path / "config").write_text(content)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    (detail,) = failures(Platform.model_validate(cluster.settings())).values()
    assert detail.startswith(f"Cannot use the kubeconfig {tmp_path}") and "s3cret" not in detail
