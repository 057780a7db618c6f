"""What the NetworkPolicies allow. No network plugin has enforced them: `allows` is our reading of their API."""

from ipaddress import ip_address, ip_network

import pytest

from submission.errors import RefusedError
from submission.platform import Platform
from submission.settings.engines import EngineConfig
from targets.kubernetes.manifests import build, endpoint, engine, network_policies
from targets.kubernetes.naming import Owner
from tests.cluster.rig.bench import BASICS, make_plan

OIDC = "arn:aws:iam::123456789012:oidc-provider/o"
OWN_NAMESPACE = {"matchLabels": {"kubernetes.io/metadata.name": "models"}}
CONFIG = EngineConfig(context=4096)


def platform(policy=(), serving=(), **cluster):
    cluster["network_policy"] = {"from_namespaces": ["apps", "models"], **dict(policy)}
    return Platform.model_validate(BASICS | {"cluster": cluster, "serving": dict(serving)})


def pod(settings, component):
    owner, plan = Owner("m_v1", "models", "ours"), make_plan(settings)
    if component == "engine":
        return "models", engine.inference_service(plan.with_engine(CONFIG))["metadata"]["labels"]
    made = (
        build.job(owner, settings, plan.model)["spec"]["template"]
        if component == "build"
        else endpoint.inference_service(owner, plan)
    )
    return "models", made["metadata"]["labels"]


def selects(selector, labels):
    tests = [
        (labels.get(each["key"]) in each["values"]) == (each["operator"] == "In")
        for each in selector.get("matchExpressions", [])
    ]
    return all(tests) and selector.get("matchLabels", {}).items() <= labels.items()


def is_peer(peer, other):
    if isinstance(other, str):
        block = peer.get("ipBlock")
        inside = block and [ip_address(other) in ip_network(each) for each in (block["cidr"], *block.get("except", []))]
        return bool(inside) and inside[0] and not any(inside[1:])
    named = {"kubernetes.io/metadata.name": other[0]}
    return (
        "ipBlock" not in peer
        and selects(peer.get("namespaceSelector", OWN_NAMESPACE), named)
        and selects(peer.get("podSelector", {}), other[1])
    )


def allows(settings, component, way, other, port):
    """`other` is an address, or a pod's namespace and labels."""
    (spec,) = [
        each["spec"]
        for each in network_policies.policies(settings)
        if selects(each["spec"]["podSelector"], pod(settings, component)[1])
    ]
    return any(
        any(is_peer(peer, other) for peer in rule["from" if way == "ingress" else "to"])
        and port in [each["port"] for each in rule.get("ports", [{"port": port}])]
        for rule in spec.get(way, [])
    )


def test_on_eks():
    eks = platform({"s3_cidrs": ["52.218.0.0/17"], "sts_cidrs": ["10.0.8.0/24"]}, oidc_provider_arn=OIDC)
    callers = {"app": ("apps", {}), "stranger": ("other", {}), "build": pod(eks, "build"), "outside": "10.0.0.9"}
    assert [name for name, who in callers.items() if allows(eks, "predictor", "ingress", who, 8080)] == ["app"]
    assert not any(allows(eks, "build", "ingress", who, 8080) for who in callers.values())
    places = {
        "dns": (("kube-system", {}), 53),
        "s3": ("52.218.1.1", 443),
        "sts": ("10.0.8.5", 443),
        "hub": ("18.244.1.1", 443),
        "predictor": (pod(eks, "predictor"), 8080),
        "engine": (pod(eks, "engine"), 8080),
        "pod by address": ("10.0.3.3", 8080),
        "metadata": ("169.254.169.254", 80),
        "kube-system": (("kube-system", {}), 443),
    }
    reached = {
        source: [name for name, to in places.items() if allows(eks, source, "egress", *to)]
        for source in ("predictor", "engine", "build")
    }
    shared = ["dns", "s3", "sts"]
    assert reached == {"predictor": [*shared, "engine"], "engine": shared, "build": [*shared, "hub"]}


def test_an_engine_admits_predictors_and_no_build():
    closed = platform({"from_namespaces": []}, s3_endpoint="http://10.1.2.3")
    callers = {name: pod(closed, name) for name in ("predictor", "build")}
    callers["look-alike"] = ("other", callers["predictor"][1])
    assert [name for name, who in callers.items() if allows(closed, "engine", "ingress", who, 8080)] == ["predictor"]


@pytest.mark.parametrize(
    ("store", "peer"),
    [
        ("http://minio.store.svc.cluster.local:9000", ("store", {})),
        ("http://minio:9000", ("models", {})),
        ("http://10.1.2.3:9000", "10.1.2.3"),
        ("http://[fd00::3]:9000", "fd00::3"),
    ],
)
def test_a_store_in_the_cluster_or_at_an_address_needs_no_setting(store, peer):
    assert allows(platform(s3_endpoint=store), "predictor", "egress", peer, 9000)


def test_no_namespace_means_no_caller():
    closed = platform({"from_namespaces": []}, s3_endpoint="http://10.1.2.3")
    assert not allows(closed, "predictor", "ingress", ("apps", {}), 8080)


@pytest.mark.parametrize(
    ("settings", "setting"),
    [
        (platform(), "s3_cidrs"),
        (platform({"s3_cidrs": ["10.0.0.1"]}, oidc_provider_arn=OIDC), "sts_cidrs"),
        (platform({"s3_cidrs": ["10.0.0.1"]}, {"vllm": {"url": "https://llm.example.com"}}), "extra_cidrs"),
    ],
)
def test_a_policy_that_would_cut_pods_off_is_refused(settings, setting):
    with pytest.raises(RefusedError, match=setting):
        network_policies.policies(settings)
