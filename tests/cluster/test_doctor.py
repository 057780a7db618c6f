import pytest

from submission.platform import Platform
from targets.kubernetes.doctor import diagnose
from tests.cluster.rig.client import path_of, path_to
from tests.support.minio import wait_until


def failures(platform):
    return {name: detail for name, ok, detail in diagnose(platform) if not ok}


def install_controller(cluster, image, running=True):
    """Only its Deployment."""
    labels = {"app": "kserve"}
    containers = [{"name": "manager", "image": image, "command": ["python"]}]
    template = {"metadata": {"labels": labels}, "spec": {"containers": containers}}
    spec = {"replicas": int(running), "selector": {"matchLabels": labels}, "template": template}
    metadata = {"name": "kserve-controller-manager", "namespace": "default"}
    deployment = cluster.admin.apply(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}
    )
    wait_until(lambda: bool(cluster.admin.get(path_to(deployment))["status"].get("availableReplicas")) == running)


def test_kserve_must_be_there_running_and_recent(bench, cluster):
    platform = bench().platform
    assert "no Deployment kserve-controller-manager" in failures(platform)["KServe"]
    install_controller(cluster, "registry:5000/kserve-controller:v0.15.2-idle", running=False)
    assert failures(platform) == {"KServe": "KServe 0.15 is too old. Install KServe 0.17 or later."}
    install_controller(cluster, "registry:5000/kserve-controller:v0.20.0-idle", running=False)
    assert "has no running pod" in failures(platform)["KServe"]
    install_controller(cluster, "registry:5000/kserve-controller:v0.20.0-idle")
    results = diagnose(platform)
    assert [(name, ok) for name, ok, _ in results] == [
        (name, True) for name in ("cluster", "namespace", "accounts", "permissions", "KServe")
    ]
    assert results[-1][2] == "KServe 0.20"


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
