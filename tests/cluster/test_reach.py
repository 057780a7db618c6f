"""Calling an endpoint from a laptop, through an ingress, from inside the cluster and through Knative; and its logs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from kubernetes.config import incluster_config

from submission.errors import SlipwayError
from targets.kubernetes.client import connection, ownership
from targets.kubernetes.client.port_forward import reachable_url
from targets.kubernetes.manifests import route
from targets.kubernetes.rollout import route_probes
from targets.kubernetes.rollout.pod_logs import logs
from targets.kubernetes.rollout.workloads import wait_for_endpoint
from tests.cluster.rig import kserve
from tests.cluster.rig.bench import Notes
from tests.cluster.rig.traefik import HOSTS
from tests.support.minio import wait_until
from tests.support.slipway import ask


def serving(made):
    service = made.start_endpoint()
    wait_for_endpoint(service, 120, Notes())
    return service, made.publish()


def revision_at(site, url):
    with reachable_url(site, url) as address:
        return ask(address).headers["X-Slipway-Revision"]


def test_a_laptop_needs_only_a_kubeconfig(bench, cluster, resolve):
    made = bench(cluster={"replicas": {"min": 2}})
    service, url = serving(made)
    assert revision_at(made.site, route.candidate_url(made.owner, made.plan)) == made.plan.revision
    with reachable_url(made.site, url) as address, ThreadPoolExecutor(8) as pool, requests.Session() as session:
        assert address.startswith("http://127.0.0.1:")
        assert [reply.status_code for reply in pool.map(ask, [address] * 16)] == [200] * 16
        assert {pod["metadata"]["name"] for pod in service.pods()} <= set(cluster.network.forwarded)
        tunnels, long = len(cluster.network.forwarded), {"chat_history": [{"sender": "a", "message": "b" * 300_000}]}
        for _ in range(3):
            assert len(session.post(address, json={"instances": [long]}).content) > 300_000
        assert len(cluster.network.forwarded) == tunnels + 1, "a kept connection keeps its tunnel"


def test_what_stops_a_port_forward_is_named(bench, cluster, tmp_path):
    made = bench()
    with pytest.raises(SlipwayError, match="has no Service for m-v1"):
        revision_at(made.site, route.route_url(made.owner, made.plan))
    with pytest.raises(SlipwayError, match=r"No pod behind m-v1\..* is ready"):
        revision_at(made.site, made.publish())
    _, url = serving(made)
    cluster.plane.kubeconfig(tmp_path / "kubeconfig", "viewer")
    with pytest.raises(SlipwayError, match=r"403 Forbidden.*pods/portforward"):
        revision_at(made.site, url)


def test_a_pod_of_the_cluster_calls_directly_with_its_own_account(bench, cluster, resolve, tmp_path, monkeypatch):
    made = bench()
    _, url = serving(made)
    resolve(".svc.cluster.local")
    (tmp_path / "kubeconfig").unlink()
    (tmp_path / "token").write_text(cluster.plane.tokens["deployer"])
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(cluster.plane.authority))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", cluster.plane.server.rpartition(":")[2])
    tunnels = len(cluster.network.forwarded)
    assert connection.read_cluster_uid(connection.platform_api(made.platform)) == made.site.cluster
    assert revision_at(made.site, url) == made.plan.revision
    assert len(cluster.network.forwarded) == tunnels


def test_the_url_is_probed_through_the_ingress(bench, cluster, resolve):
    made = bench(route=HOSTS)
    _, url = serving(made)
    route_probes.wait_for_revision(made.site, url, made.plan.revision, 120, Notes())
    assert f"m-v1.{made.namespace}.test" in cluster.network.hosts
    with pytest.raises(SlipwayError, match=f"is answered by revision {made.plan.revision}"):
        route_probes.wait_for_revision(made.site, url, "00000000", 0.1, Notes())
    resolve(".elsewhere")
    with pytest.raises(SlipwayError, match=r"it cannot be reached.*cluster\.reach: port-forward"):
        route_probes.wait_for_revision(made.site, url, made.plan.revision, 0.1, Notes())
    route_probes.wait_for_revision(
        made.site.model_copy(update={"reach": "port-forward"}), url, made.plan.revision, 120, Notes()
    )


def test_knatives_gateway_wakes_an_endpoint_that_has_no_pod(bench, cluster, resolve, tmp_path):
    made = bench(route=HOSTS, cluster={"mode": "knative", "replicas": {"min": 0}})
    service, url = serving(made)
    cluster.plane.kubeconfig(tmp_path / "kubeconfig", "admin")  # the gateway is in another namespace
    for site in (made.site, made.site.model_copy(update={"reach": "port-forward"})):
        made.api.annotate(service.kind, service.name, {kserve.ASLEEP: "true"})
        wait_until(lambda: not service.pods() and service.diagnose().state == "done")
        assert revision_at(site, url) == made.plan.revision
    assert cluster.network.forwarded[-1] == "gateway"


def test_following_logs_takes_in_later_pods_and_ends_with_the_stack(bench, cluster, tmp_path):
    made = bench(build_image="build:idle")
    ownership.reserve(made.api, made.owner)
    made.start_job()
    lines = logs(made.site, follow=True)
    assert next(lines) == "[build] progress: 1 of 4 shards"
    made.start_endpoint()
    assert next(lines).startswith(f"[download {made.plan.revision}")
    assert next(lines).endswith(f"] serving revision {made.plan.revision}")
    cluster.plane.kubeconfig(tmp_path / "kubeconfig", "viewer")
    assert len(list(logs(made.site, follow=False))) == 3
    cluster.plane.kubeconfig(tmp_path / "kubeconfig", "deployer")
    ownership.remove_stack_objects(made.site)
    assert list(lines) == []
