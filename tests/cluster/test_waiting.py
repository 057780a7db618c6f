"""Each way in which a build or an endpoint fails, played by the stand-in kubelet or by the real control plane.

The deadlines are a quarter of an hour, so each error here came from the diagnosis and not from waiting.
"""

import pytest

from components.kubernetes.providers import ReadinessProvider
from submission.errors import RefusedError, SlipwayError
from submission.settings.cluster import ReplicaSettings
from targets.buckets import open_bucket
from targets.kubernetes.rollout import diagnosis, revisions
from targets.kubernetes.rollout.workloads import wait_for_endpoint, wait_for_job
from tests.cluster.rig.bench import Notes, make_plan
from tests.cluster.rig.client import path_of, path_to
from tests.cluster.rig.cluster import GPUS
from tests.cluster.rig.watching import Controller
from tests.support.minio import wait_until


def failure(wait, *arguments, notes=None):
    with pytest.raises(SlipwayError) as caught:
        wait(*arguments, notes or Notes())
    return caught.value


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ("missing", ["the image serve:missing cannot be pulled", "not found", "image_pull_secrets"]),
        ("crash", ["keeps crashing, last with code 1", "Its log ends:\n  loading\n  RuntimeError: no kernel image"]),
        ("oom", ["ran out of memory and was killed at 32Gi", "memory_gib of the serving class", "allocating"]),
    ],
)
def test_an_endpoint_that_cannot_start(bench, image, expected):
    error = failure(wait_for_endpoint, bench(image=f"serve:{image}").start_endpoint(), 120)
    assert [text for text in expected if text not in str(error)] == []
    assert error.exit_code == 1


@pytest.mark.slow
def test_a_failed_download_is_tried_afresh_once_it_is_mended(bench):
    made = bench()
    service = made.start_endpoint(with_artifact=False)
    message = str(failure(wait_for_endpoint, service, 120))
    assert "could not download the artifacts. Its log ends:" in message and made.plan.model.prefix in message
    made.put_artifact()
    revisions.restart_failed_pods(service)
    wait_for_endpoint(service, 120, Notes())
    assert f"serving revision {made.plan.revision}" in service.log()


def test_refresh_forgets_a_predictor_that_has_died(bench, cluster):
    made = bench()
    service = made.start_endpoint()
    readiness = ReadinessProvider.model_construct(site=made.site, service=service.name)
    wait_for_endpoint(service, 120, Notes())
    assert readiness.exists({})
    open_bucket(made.site, made.platform.models_bucket).clear()
    made.api.delete(service.pods()[0])
    wait_until(lambda: service.diagnose().state == "failed")
    assert not readiness.exists({})


def test_a_service_without_status_is_waited_for_and_then_explained(bench, cluster):
    made, notes = bench(), Notes()
    cluster.kserve.ignored.add(made.namespace)
    service = made.start_endpoint()
    assert "no controller picked it up" in str(failure(wait_for_endpoint, service, 1, notes=notes))
    assert "status" not in service.get()
    assert notes.lines == ["waiting: KServe has not picked the service up yet"]


def test_a_reconciliation_that_keeps_failing_ends_the_wait_with_its_message(bench, cluster, monkeypatch):
    made, notes = bench(), Notes()
    cluster.kserve.ignored.add(made.namespace)
    service = made.start_endpoint()
    stuck = {"type": "PredictorReady", "status": "False", "reason": "ReconcileFailed", "message": "no multi-model"}
    cluster.admin.merge(service.api.path(service.kind, service.name) + "/status", {"status": {"conditions": [stuck]}})
    assert (service.diagnose().state, service.diagnose().grace_seconds) == ("waiting", 30)
    monkeypatch.setattr(diagnosis, "_RECONCILE_GRACE_SECONDS", 1)
    message = str(failure(wait_for_endpoint, service, 120, notes=notes))
    assert message.endswith("cannot start: KServe cannot make its objects: no multi-model.")


def test_a_predictor_that_never_gets_ready_meets_its_deadline(bench):
    service = bench(image="serve:fake.never_ready", cluster={"deadlines": {"start": 1, "per_gib": 0}}).start_endpoint()
    wait_until(lambda: "serving revision" in service.log())
    message = str(failure(wait_for_endpoint, service, 120))
    assert "was not ready within 2 s (cluster.deadlines.start): the pod is running. Its log ends:\n  serving" in message


def test_an_unschedulable_pod_is_reported_and_waited_for(bench, cluster):
    made = bench(serving_classes=[{"name": "huge", "gpus": GPUS + 1}])

    def add_gpus(text):
        if "no node can take the pod yet" in text and "Insufficient nvidia.com/gpu" in text:
            cluster.kubelet.register(cluster.network.kubelet_port, GPUS + 1)

    try:
        wait_for_endpoint(made.start_endpoint(), 120, Notes(add_gpus))
    finally:
        cluster.kubelet.register(cluster.network.kubelet_port, GPUS)


def test_a_stand_in_whose_watch_begins_after_the_last_change_still_sees_it(bench, cluster):
    """As when the API server has dropped its watch. A pod that waits for a node is bound by one lone write."""
    seen = []

    class Late(Controller):
        watched = (("v1", "Pod"),)

        def changed(self, found, deleted):
            seen.append(found["metadata"]["name"])

    bench()  # writes of other kinds only
    with Late(cluster.admin):
        wait_until(lambda: "gateway" in seen, 30)


def test_a_full_quota_is_reported_and_waited_for(bench, cluster):
    made = bench()
    metadata = {"name": "none", "namespace": made.namespace}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": {"pods": "0"}}}
    cluster.admin.apply(quota)
    wait_until(lambda: cluster.admin.get(path_to(quota))["status"])
    notes = Notes(lambda text: "exceeded quota" in text and cluster.admin.delete(path_to(quota)))
    wait_for_endpoint(made.start_endpoint(), 120, notes)
    assert any("its pod cannot be made yet" in line for line in notes.lines)


def test_a_service_deleted_meanwhile(bench, cluster):
    service = bench(image="serve:idle").start_endpoint()
    notes = Notes(lambda _: cluster.admin.delete(service.api.path(service.kind, service.name)))
    assert "the InferenceService was deleted" in str(failure(wait_for_endpoint, service, 120, notes=notes))


def test_refused_input_is_not_retried_and_the_pods_message_is_the_error(bench):
    job = bench(build_image="build:refuse").start_job()
    error = failure(wait_for_job, job)
    assert (type(error), str(error)) == (RefusedError, "tensor lm_head is missing")
    reasons = wait_until(lambda: {each["reason"] for each in job.get()["status"].get("conditions", [])})
    assert (reasons, len(job.pods())) == ({"PodFailurePolicy"}, 1)


def test_another_failure_of_a_build_is_retried(bench):
    job, notes = bench(build_image="build:crash", cluster={"build": {"retries": 1}}).start_job(), Notes()
    message = str(failure(wait_for_job, job, notes=notes))
    assert "quantize exited with code 1. Its log ends:\n  loading\n  RuntimeError" in message
    assert len(job.pods()) == 2


@pytest.mark.parametrize(
    ("image", "expected"), [("missing", "build:missing cannot be pulled"), ("oom", "Raise cluster.build.memory_gib")]
)
def test_a_build_that_cannot_succeed_fails_at_once(bench, image, expected):
    assert expected in str(failure(wait_for_job, bench(build_image=f"build:{image}").start_job()))


@pytest.mark.parametrize(
    ("kind", "name", "expected"),
    [
        ("Secret", "slipway-builder-s3", 'secret "slipway-builder-s3" not found'),
        ("ServiceAccount", "slipway-builder", "the cluster refuses its pod"),
    ],
)
def test_a_build_on_an_incomplete_platform(bench, cluster, kind, name, expected):
    made = bench()
    cluster.remove(cluster.admin.get(path_of("v1", kind, made.namespace, name)))
    message = str(failure(wait_for_job, made.start_job()))
    assert expected in message and "slipway doctor" in message


def test_a_build_shows_progress_and_has_a_deadline(bench, cluster):
    job = bench(build_image="build:idle").start_job()

    def run_out_of_time(text):
        if text == "1 of 4 shards":
            cluster.admin.merge(job.api.path("Job", job.name), {"spec": {"activeDeadlineSeconds": 1}})

    notes = Notes(run_out_of_time)
    assert "did not finish within 1 s (cluster.deadlines.build)" in str(failure(wait_for_job, job, notes=notes))
    assert ("1 of 4 shards", 0.25) in notes.lines


def test_revisions_take_turns_on_a_full_cluster(bench):
    made = bench(serving_classes=[{"name": "all", "gpus": GPUS}])
    old = made.start_endpoint()
    wait_for_endpoint(old, 120, Notes())
    plan = make_plan(made.platform, generation_params={"temperature": 0.5})
    new = made.start_endpoint(plan)
    wait_until(lambda: "Insufficient nvidia.com/gpu" in new.diagnose().text)
    assert revisions.make_room(made.api, made.site, plan.revision) == [old.name]
    wait_for_endpoint(new, 120, Notes())
    assert old.pods() == []
    assert revisions.stopped_for(made.api, made.site, plan.revision) == [old]


@pytest.mark.slow
def test_a_new_revision_starts_as_large_as_the_old_and_then_has_its_own_minimum_again(bench, cluster):
    made = bench(cluster={"replicas": {"min": 2, "max": 4}})
    wait_for_endpoint(made.start_endpoint(), 120, Notes())
    smaller = made.platform.cluster.model_copy(update={"replicas": ReplicaSettings(max=4)})
    plan = make_plan(made.platform.model_copy(update={"cluster": smaller}), generation_params={"temperature": 0.5})
    new = made.start_endpoint(plan)
    assert revisions.raise_min_replicas(new, revisions.serving_replicas(made.api, made.owner, plan.revision)) == 2
    wait_for_endpoint(new, 120, Notes())
    revisions.restore_min_replicas(new, 1, 0, Notes())
    assert new.get()["spec"]["predictor"]["minReplicas"] == 1
    assert revisions.replica_counts(made.api, made.owner, plan.revision) == (2, 2)
    assert revisions.raise_min_replicas(new, 9) == 4
