"""What is refused before anything is built or changed."""

import pytest

from submission.errors import SlipwayError
from targets.kubernetes.client import ownership
from targets.kubernetes.client.api import KINDS
from targets.kubernetes.doctor import prerequisites
from targets.kubernetes.rollout.workloads import wait_for_endpoint
from tests.cluster.rig import kserve
from tests.cluster.rig.bench import Notes, make_plan
from tests.cluster.rig.client import path_of, path_to
from tests.cluster.rig.traefik import HOSTS, PUBLIC
from tests.support.minio import free_port, wait_until


def refusal(made, plan=None, previous=None, active=True, dry_run=False):
    try:
        prerequisites.validate_update(made.site, plan or made.plan, previous, active, dry_run)
    except SlipwayError as error:
        return str(error)
    return None


@pytest.mark.parametrize(("seen", "sign"), [(True, "has no running pod"), (False, "its webhook does not answer")])
def test_without_kserves_controller_only_what_needs_none_goes_ahead(bench, cluster, seen, sign):
    made = bench()
    wait_for_endpoint(made.start_endpoint(), 120, Notes())
    changed = make_plan(made.platform, generation_params={"temperature": 0.5})
    assert refusal(made, changed, made.plan) is None
    with cluster.kserve.down(seen):
        for text in (refusal(made, changed, made.plan), refusal(made, previous=made.plan, active=False)):
            assert text.startswith("KServe's controller is down: ") and sign in text
        with pytest.raises(SlipwayError, match=sign):
            prerequisites.validate_removal(made.site)
        assert refusal(made, previous=made.plan) is None
    prerequisites.validate_removal(made.site)


def test_a_finalizer_that_no_one_lifts_is_named_soon(bench, cluster, monkeypatch):
    made = bench()
    wait_for_endpoint(made.start_endpoint(), 120, Notes())
    cluster.kserve.ignored.add(made.namespace)
    monkeypatch.setattr(ownership, "_FINALIZER_TIMEOUT_SECONDS", 1)
    with pytest.raises(SlipwayError, match=r"waiting for inferenceservice\.finalizers.*KServe's controller"):
        ownership.remove_stack_objects(made.site)


def test_a_downloader_that_cannot_take_two_models(bench, cluster):
    made = bench()
    cluster.admin.merge(kserve.STORAGE, {"spec": {"supportsMultiModelDownload": None}})
    try:
        assert "ClusterStorageContainer default lacks supportsMultiModelDownload" in refusal(made)
        cluster.admin.merge(kserve.STORAGE, {"disabled": True})
        assert refusal(made) is None
    finally:
        cluster.admin.merge(kserve.STORAGE, {"spec": {"supportsMultiModelDownload": True}, "disabled": None})


def test_what_admission_would_refuse(bench, cluster):
    made = bench()
    hard = {"count/inferenceservices.serving.kserve.io": "0"}
    metadata = {"name": "none", "namespace": made.namespace}
    quota = cluster.admin.apply(
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": hard}}
    )
    cluster.admin.merge(path_to(quota) + "/status", {"status": {"hard": hard, "used": hard}})
    assert "would refuse the InferenceService" in wait_until(lambda: refusal(made))


def test_a_host_that_nothing_serves(bench, cluster, resolve, monkeypatch, tmp_path):
    made = bench(route=HOSTS)
    assert refusal(made) is None, "Traefik serves Ingresses without any IngressClass"
    resolve(".elsewhere")
    assert "has no IngressClass and the host does not resolve" in refusal(made)
    resolve(".test")
    monkeypatch.setenv("STAND_IN_PROXY", str(free_port()))
    assert f"Nothing answers at http://slipway-probe.{made.namespace}.test" in refusal(made)
    cluster.plane.kubeconfig(tmp_path / "kubeconfig", "viewer")
    assert refusal(made, dry_run=True) is None


def test_an_ingress_class_must_exist_and_its_hosts_need_not_yet(bench, cluster, resolve):
    made = bench(route=HOSTS | {"ingress_class": "nginx"})
    assert "route.ingress_class is nginx, but the cluster has no IngressClass" in refusal(made)
    kind = {"apiVersion": "networking.k8s.io/v1", "kind": "IngressClass", "metadata": {"name": "nginx"}}
    known = cluster.admin.apply(kind | {"spec": {"controller": "example.com/nginx"}})
    try:
        resolve(".elsewhere")
        assert refusal(made) is None
    finally:
        cluster.remove(known)


@pytest.mark.parametrize(
    ("listener", "chosen", "expected"),
    [
        ({}, {}, None),
        ({}, {"name": "absent"}, "names the Gateway default/absent, which the cluster does not have"),
        ({}, {"listener": "tls"}, "has no listener tls"),
        ({"hostname": "*.example.com"}, {}, "has no HTTP or HTTPS listener for hosts such as"),
        ({"allowedRoutes": {"namespaces": {"from": "Same"}}}, {}, "takes routes from its own namespace only"),
    ],
)
def test_a_gateway_that_would_not_take_the_route(bench, cluster, resolve, listener, chosen, expected):
    with cluster.traefik.another_gateway(**listener) as gateway:
        found = refusal(bench(route=HOSTS | {"gateway": gateway | chosen}))
    assert expected in found if expected else found is None


def test_isolation_that_is_asked_for_must_be_declared(bench, cluster):
    made = bench(cluster={"network_policy": {"from_namespaces": ["apps"]}}, route=HOSTS | {"gateway": PUBLIC})
    cluster.remove(cluster.admin.get(path_of("networking.k8s.io/v1", "NetworkPolicy", made.namespace, "slipway-build")))
    assert "asks for the NetworkPolicy slipway-build, which is not there" in refusal(made)


def test_scaling_on_requests_needs_keda(bench, monkeypatch):
    made = bench(cluster={"replicas": {"max": 2, "metric": "requests"}, "monitoring": {"prometheus": "http://p:9090"}})
    assert refusal(made) is None
    monkeypatch.setitem(KINDS, "ScaledObject", ("not-installed.example/v1", "scaledobjects"))
    assert "KEDA is not installed" in refusal(made)
