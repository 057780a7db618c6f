"""The real API server judges every object: strict field validation, and the `restricted` Pod Security level."""

import pytest
import yaml

from submission.reading import read_platform
from targets.kubernetes import render
from targets.kubernetes.manifests import accounts
from targets.kubernetes.naming import Owner
from tests.cluster.rig import kinds, kserve
from tests.cluster.rig.bench import make_plan
from tests.cluster.rig.client import Rejected
from tests.cluster.rig.cluster import Operator
from tests.cluster.rig.plugin import pruned
from tests.support.hub import TOKEN
from tests.support.slipway import ROOT

PLACED = {"node_selector": {"pool": "a"}, "tolerations": [{"key": "gpu", "operator": "Exists"}], "env": {"A": "$b"}}
SETTINGS = {
    "defaults": {"serving_classes": [{"name": "small"}], "cluster": {}},
    "everything": {
        "serving_classes": [{"name": "odd", "gpus": 4, "cpus": 1.5, "memory_gib": 0.3, **PLACED}],
        "route": {"host": "{name}.example.com", "ingress_class": "a", "tls_secret": "b", "annotations": {"c": "d"}},
        "cluster": {
            "reach": "ingress",
            "replicas": {"max": 4, "target": 60},
            "build": PLACED,
            "image_pull_secrets": ["e"],
        },
    },
    "second-day": {
        "route": {"host": "{name}.example.com", "gateway": {"name": "a", "namespace": "b", "listener": "c"}},
        "cluster": {
            "reach": "ingress",
            "replicas": {"min": 2, "max": 8, "metric": "requests"},
            "monitoring": {"prometheus": "http://prometheus.monitoring.svc:9090", "operator": True},
            "s3_endpoint": "https://s3.example.com",
            "network_policy": {"from_namespaces": ["a"], "s3_cidrs": ["10.1.0.0/16", "fd00::1"]},
        },
    },
    "knative": {
        "route": {"host": "{name}.example.com", "tls_secret": "b"},
        "cluster": {"mode": "knative", "reach": "ingress", "replicas": {"min": 0, "max": 2, "target": 4}},
    },
    **{
        path.stem: read_platform(path).model_dump(mode="json", include={"serving_classes", "route", "cluster"})
        for path in (ROOT / "examples" / "platforms").glob("*.yaml")
    },
}


def as_pod(manifest):
    spec = manifest["spec"]
    pod = spec["template"]["spec"] if manifest["kind"] == "Job" else spec["predictor"]
    fields = {key: value for key, value in pod.items() if key not in kserve.NOT_OF_THE_POD}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": manifest["metadata"], "spec": fields}


@pytest.mark.parametrize("identifier", ["m_v1", "01-" + "long_" * 11 + "v1"])
@pytest.mark.parametrize("name", SETTINGS)
def test_every_object_is_admitted_and_stored_as_declared(cluster, name, identifier):
    platform = cluster.prepare(cluster.settings() | SETTINGS[name])
    plan = make_plan(platform, identifier, size=70 * 10**9, key="0123", reward_repo="acme/reward")
    for manifest in render.objects(Owner(identifier, platform.namespace, "ourbackend"), plan, has_token=False):
        if manifest["kind"] == "Secret":
            manifest["data"] = {}
        assert pruned(cluster.admin.apply(manifest, dryRun="All"), manifest) == manifest
        if manifest["kind"] in ("Job", "InferenceService"):
            cluster.admin.apply(as_pod(manifest), dryRun="All")
    for manifest in render.platform_objects(platform):
        if manifest["kind"] != "Secret":
            assert pruned(cluster.admin.apply(manifest, dryRun="All"), manifest) == manifest
    cluster.admin.apply(
        accounts.iam_role_account(platform, "with-a-role", "arn:aws:iam::123456789012:role/r"), dryRun="All"
    )


def test_those_checks_do_refuse(bench, cluster):
    made = bench()
    _, job, service, _ = render.objects(made.owner, made.plan, has_token=False)
    pod = as_pod(job)
    del pod["spec"]["containers"][0]["securityContext"]
    with pytest.raises(Rejected, match="violates PodSecurity"):
        cluster.admin.apply(pod, dryRun="All")
    misspelt = service if "InferenceService" in kinds.in_full() else job
    misspelt["spec"]["predicter"] = {}
    with pytest.raises(Rejected, match="predicter"):
        cluster.admin.apply(misspelt, dryRun="All")


def test_render_needs_no_cluster_and_masks_secrets(cluster, tiny_hub, tmp_path):
    with Operator(tmp_path, cluster, cluster.settings(), tiny_hub) as operator:
        operator.kubeconfig.unlink()
        operator.environment.update(HF_TOKEN=TOKEN, SLIPWAY_API_KEY="the-key")
        printed = operator.run("render", operator.submission("acme/gated")).stdout
        del operator.environment["SLIPWAY_PLATFORM"]
        assert "target: kubernetes" in operator.run("render", operator.submission("acme/gated"), code=2).stderr
    manifests = list(yaml.safe_load_all(printed))
    assert [each["kind"] for each in manifests] == [
        "Secret",
        "Job",
        "Secret",
        *["Secret", "InferenceService"] * 2,
        "Service",
    ]
    secrets = [each["data"] for each in manifests if each["kind"] == "Secret"]
    assert secrets == [
        {name: "[secret]"} for name in ("HF_TOKEN", "SLIPWAY_ENGINE_TOKEN", "assignment.json", "SLIPWAY_API_KEY")
    ]
