import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from components.kubernetes import providers
from submission.errors import RefusedError, SlipwayError
from targets.kubernetes.client import connection, ownership
from targets.kubernetes.client.api import Api
from targets.kubernetes.client.connection import GONE_VARIABLE
from targets.kubernetes.naming import Owner
from targets.kubernetes.platform import platform_namespace
from tests.cluster.rig.bench import make_plan
from tests.cluster.rig.client import path_to
from tests.support.minio import free_port, wait_until


def test_of_two_ids_with_one_kubernetes_name_the_first_keeps_it(bench):
    made = bench()
    first = replace(made.owner, submission_id="long-" * 11 + "v1")
    second = replace(made.owner, submission_id=first.name)
    assert first.name == second.name
    ownership.reserve(made.api, first)
    ownership.reserve(made.api, first)
    with pytest.raises(RefusedError, match=f"belongs to the submission {first.submission_id}"):
        ownership.reserve(made.api, second)
    ownership.remove_stack_objects(made.site.model_copy(update={"submission_id": second.submission_id}))
    assert ownership.is_reserved(made.api, first) and not ownership.is_reserved(made.api, second)


def test_of_ten_backends_at_once_one_gets_the_name(bench):
    made = bench()

    def attempt(number):
        try:
            return ownership.reserve(Api(made.namespace), replace(made.owner, owner_id=f"backend{number}"))
        except RefusedError as error:
            return "another Pulumi backend" in str(error)

    with ThreadPoolExecutor(10) as pool:
        assert sorted(pool.map(attempt, range(10)), key=bool) == [None] + [True] * 9


def test_someone_elses_service_is_not_taken_over(bench, cluster):
    made = bench()
    metadata = {"name": made.owner.name, "namespace": made.namespace}
    cluster.admin.apply({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 1}]}})
    with pytest.raises(RefusedError, match="a Service that Slipway did not make"):
        ownership.reserve(made.api, made.owner)


def test_sweeping_twice_at_once_removes_ours_and_only_ours(bench, cluster):
    made = bench(image="serve:idle", build_image="build:idle", route={"host": "{name}.models.test"})
    for neighbour in (Owner("m_v10", made.namespace, "ourbackend"), Owner("m_v1", made.namespace, "theirs")):
        cluster.admin.apply(
            {"apiVersion": "v1", "kind": "Secret", "metadata": neighbour.metadata(neighbour.owner_id, "x")}
        )
    others = cluster.contents(made.namespace)
    ownership.reserve(made.api, made.owner)
    job, service = made.start_job(), made.start_endpoint()
    made.publish()
    wait_until(lambda: "shards" in job.log() and "shards" in service.log())

    labels = [(each["kind"], each["metadata"]["labels"]) for each in ownership.owned_objects(made.platform)]
    listed = {(kind, own["slipway/submission"], own["slipway/backend"]) for kind, own in labels}
    assert listed == {("Secret", "m_v10", "ourbackend"), ("Secret", "m_v1", "theirs")} | {
        (kind, "m_v1", "ourbackend") for kind in ("ConfigMap", "Job", "InferenceService", "Service", "Ingress")
    }
    with pytest.raises(RefusedError, match="still holds m_v1, m_v10"):
        platform_namespace.require_no_submissions(made.api)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(ownership.remove_stack_objects, [made.site] * 2))
    assert job.pods() == service.pods() == []
    wait_until(lambda: cluster.contents(made.namespace) == others)


def test_removing_a_revision_leaves_the_other(bench, cluster):
    made = bench(image="serve:idle")
    other = make_plan(made.platform, generation_params={"temperature": 0.5})
    kept = made.start_endpoint()
    made.start_endpoint(other)
    ownership.remove_part(made.api, made.owner, other.revision)
    assert [each["metadata"]["name"] for each in cluster.services(made.namespace)] == [kept.name]


def test_a_sweep_does_not_report_success_while_something_remains(bench, cluster, monkeypatch):
    made = bench()
    metadata = made.owner.metadata("held", "build") | {"finalizers": ["example.com/hold"]}
    secret = cluster.admin.apply({"apiVersion": "v1", "kind": "Secret", "metadata": metadata})
    ownership.reserve(made.api, made.owner)
    with monkeypatch.context() as patch:
        patch.setattr(ownership, "_REMOVAL_TIMEOUT_SECONDS", 1)
        with pytest.raises(SlipwayError, match=r"still holds Secret held \(waiting for example.com/hold"):
            ownership.remove_stack_objects(made.site)
    assert ownership.is_reserved(made.api, made.owner)
    cluster.admin.merge(path_to(secret), {"metadata": {"finalizers": None}})
    ownership.remove_stack_objects(made.site)
    assert cluster.contents(made.namespace) == []


def test_a_cluster_has_one_identity_for_everyone(bench, cluster, tmp_path, monkeypatch):
    made = bench()
    monkeypatch.setenv("KUBECONFIG", str(cluster.plane.kubeconfig(tmp_path / "other", "viewer", context="staging")))
    assert connection.read_cluster_uid(connection.platform_api(made.platform)) == made.site.cluster


@pytest.mark.parametrize("kind", ["NameReservation", "ObjectOwner", "BuildJob", "Readiness", "RouteSwitch"])
def test_no_provider_acts_or_forgets_in_another_cluster(bench, monkeypatch, kind):
    made = bench()
    ownership.reserve(made.api, made.owner)
    site = made.site.model_copy(update={"cluster": "another"})
    provider = getattr(providers, f"{kind}Provider").model_construct(site=site, part="p", service="s")
    monkeypatch.setenv(GONE_VARIABLE, "true")
    for call in (provider.exists, provider.remove, lambda _: ownership.remove_stack_objects(site)):
        with pytest.raises(RefusedError, match="lives in the cluster another, but the kubeconfig leads to"):
            call({})
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    provider.remove({})
    ownership.remove_stack_objects(site)
    assert ownership.is_reserved(made.api, made.owner)


def test_an_unreachable_cluster_is_not_an_empty_one(bench, cluster, tmp_path, monkeypatch):
    made, kubeconfig = bench(), tmp_path / "kubeconfig"
    kubeconfig.write_text(kubeconfig.read_text().replace(cluster.plane.server, f"https://127.0.0.1:{free_port()}"))
    with pytest.raises(SlipwayError, match="Cannot reach the cluster at"):
        ownership.remove_stack_objects(made.site)
    monkeypatch.setenv(GONE_VARIABLE, "true")
    assert connection.connect_unless_gone(made.site) is None


def test_a_cluster_that_only_our_client_cannot_use_is_not_gone(bench, tmp_path, monkeypatch):
    made, kubeconfig = bench(), tmp_path / "kubeconfig"
    monkeypatch.setenv(GONE_VARIABLE, "true")
    kubeconfig.write_text(kubeconfig.read_text().replace("certificate-authority:", "unknown:"))
    with pytest.raises(SlipwayError, match="CERTIFICATE_VERIFY_FAILED"):
        connection.connect_unless_gone(made.site)
