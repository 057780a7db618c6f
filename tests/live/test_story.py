"""A cluster's story on a real cluster, through the command alone. The tests run in order."""

import time

import pytest
import requests

from stack_state.site import Site
from submission.reading import read_platform
from targets.buckets import open_bucket
from targets.kubernetes.client.conditions import is_active, is_ready
from targets.kubernetes.naming import COMPONENT, SERVICE_LABEL
from tests.support.minio import wait_until
from tests.support.slipway import CONVERSATION, finish
from tests.support.traffic import traffic

pytestmark = [pytest.mark.live, pytest.mark.timeout(7200)]


def load(user):
    return traffic(lambda: user.ask(user.outputs["url"]))


def pods(user, component):
    return list(filter(is_active, user.api.find("Pod", f"{SERVICE_LABEL},{COMPONENT}={component}")))


def services(user, component):
    return user.api.find("InferenceService", f"{COMPONENT}={component}")


def uids(user):
    return [each["metadata"]["uid"] for kind in ("Job", "InferenceService") for each in user.api.find(kind)]


def evict(user, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}}
    return user.call("POST", user.api.path("Pod", pod["metadata"]["name"]) + "/eviction", eviction)


def assert_answered_by(answers, *revisions):
    print(f"{len(answers)} requests, of which {sum(each not in revisions for each in answers)} were lost")
    assert set(answers) == set(revisions)


def test_the_platform_comes_up_and_the_doctor_proves_it(user):
    assert user.json("platform", "up")["namespace"] == user.namespace
    user.key = user.json("platform", "key")["api_key"]
    user.run("platform", "up")
    assert user.run("platform", "key").stdout == f"{user.key}\n"
    found = user.json("doctor", "--deep", code=None)
    assert [each for each in found if not each["ok"]] == []
    assert [each["check"] for each in found[-2:]] == ["url", "clean-up"]


def test_a_model_is_deployed_with_its_reward_model(user):
    user.outputs = user.up()
    (prediction,) = user.ask(user.outputs["url"]).json()["predictions"]
    assert prediction["model_output"] and prediction["reward_input"]
    before = uids(user)
    assert user.up()["revision"] == user.outputs["revision"] and uids(user) == before


def test_a_request_without_the_key_is_refused(user):
    if not user.is_published:
        pytest.skip("the platform file has no route.host, so the endpoint is declared open")
    assert requests.post(user.outputs["url"], json={"instances": ["Hi"]}, timeout=60).status_code == 401


def test_an_update_under_load_loses_no_request(user):
    before, (engine,) = user.outputs, pods(user, "engine")
    with load(user) as answers:
        user.outputs = user.up(top_k=17)
    assert user.outputs["url"] == before["url"]
    assert_answered_by(answers, before["revision"], user.outputs["revision"])
    assert len(services(user, "predictor")) == 1
    assert [pod["metadata"]["uid"] for pod in pods(user, "engine")] == [engine["metadata"]["uid"]]


def test_a_variant_and_a_lora_join_the_engine_and_leave_it_serving(user):
    jobs = len(user.api.find("Job"))
    with load(user) as answers:
        joined = [user.up(suffix="-variant", top_k=3)]
        assert len(user.api.find("Job")) == jobs and joined[0]["model_uri"] == user.outputs["model_uri"]
        if user.lora:
            joined.append(user.up(suffix="-lora", fields={"model_repo": user.lora}))
        for each in joined:
            assert each["engine"] == user.outputs["engine"] and user.ask(each["url"]).ok
        (engine,) = user.json("engines")
        assert (len(engine["submissions"]), engine["adapters"]) == (1 + len(joined), len(joined) - 1)
        assert len(pods(user, "engine")) == 1
        user.run("destroy", *(each["submission_id"] for each in joined))
    assert_answered_by(answers, user.outputs["revision"])


def test_a_released_engine_is_taken_over_and_at_last_ends_by_itself(user):
    def deploy(suffix, lifetime):
        user.platform(spares=[{"max": 1, "lifetime": lifetime}])
        name = user.up(suffix=suffix, fields={"profile": "none"})["submission_id"]
        start, running = (
            user.json("status", name)["engine_start"],
            {pod["metadata"]["uid"] for pod in pods(user, "engine")},
        )
        print(start)
        user.run("destroy", name)
        return start, running

    try:
        (_, first), (start, second) = deploy("-first", "30m"), deploy("-second", "30s")
    finally:
        user.platform()
    assert first == second and start["kind"] in ("swapped", "spare") and len(user.json("spares")) == 1
    wait_until(lambda: len(user.api.find("Pod", f"{COMPONENT}=engine")) == len(services(user, "engine")) == 1, 600)


def test_a_failed_update_leaves_the_old_version_answering(user):
    user.platform(gate={"latency": {"p50": 0.001}, "attempts": 1})
    before = uids(user)
    try:
        with load(user) as answers:
            error = user.up(code=1, top_k=18)["error"]
    finally:
        user.platform()
    assert "p50" in error and "The last good version is still serving" in error
    assert_answered_by(answers, user.outputs["revision"])
    assert uids(user) == before


def test_up_mends_a_deleted_inference_service_and_an_edited_service(user):
    for service in user.api.find("InferenceService"):
        user.api.delete(service)
    wait_until(lambda: not user.api.find("InferenceService"), 600)
    for route in user.api.find("Service", "app.kubernetes.io/component=route"):
        if route["spec"].get("selector"):
            user.api.patch("Service", route["metadata"]["name"], {"spec": {"selector": {SERVICE_LABEL: "another"}}})
    assert user.json("status", user.name)["answers"] is False
    user.up(top_k=17)
    assert user.ask(user.outputs["url"]).headers["X-Slipway-Revision"] == user.outputs["revision"]


@pytest.mark.parametrize("component", ["predictor", "engine"])
def test_evicting_one_pod_under_load_loses_no_request(user, component):
    user.platform(cluster={"replicas": {"min": 2, "max": 2}})
    user.up(top_k=17)
    assert user.json("status", user.name)["replicas"] == {"ready": 2, "wanted": 2}
    wait_until(
        lambda: [each["status"]["disruptionsAllowed"] for each in user.api.find("PodDisruptionBudget")] == [1, 1]
    )
    first, second = pods(user, component)
    with load(user) as answers:
        assert evict(user, first).ok
        assert "disruption budget" in evict(user, second).text
        wait_until(lambda: [is_ready(pod) for pod in user.api.find("Pod", SERVICE_LABEL)] == [True] * 4, 1800)
    assert_answered_by(answers, user.outputs["revision"])


def test_a_channel_loses_no_request_through_a_promotion_a_rollback_an_eviction_and_a_members_loss(user):
    def routers():
        return list(filter(is_ready, user.api.find("Pod", f"{COMPONENT}=router")))

    user.platform()
    old, new = user.up(top_k=17)["submission_id"], user.up(suffix="-variant", top_k=3)["submission_id"]
    file = user.channel(f"{user.name}-channel", **{old: 100})
    url = user.json("up", file)["url"]
    with traffic(lambda: user.ask(url), header="X-Slipway-Submission") as answers:
        assert user.json("promote", file, new, "--steps", "50,100", "--min-requests", "2")["traffic"] == {new: 100}
        running, started = user.start("rollback", file), time.monotonic()
        next(line for line in running.stderr if "in force" in line)
        print(f"The rollback was in force on every replica after {time.monotonic() - started:.1f} s")
        finish(running)
        user.run("up", user.channel(file.stem, **{old: 50, new: 50}))
        first, second = routers()
        assert evict(user, first).ok and "disruption budget" in evict(user, second).text
        wait_until(lambda: len(routers()) == 2 == len(user.api.find("Pod", f"{COMPONENT}=router")), 600)
        for service in user.api.find("InferenceService", f"slipway/submission={new}"):
            user.api.delete(service)
        wait_until(lambda: not user.json("status", file)["members"][new]["healthy"], 600)
    assert_answered_by(answers, old, new)
    user.run("destroy", file, new)


def test_an_arena_keeps_its_votes_through_the_loss_of_its_routers(user):
    old = user.up(top_k=17)["submission_id"]
    file = user.channel(f"{user.name}-channel", arena={"entrants": [f"{user.name}-*"]}, **{old: 100})
    origin = user.json("up", file)["url"].partition("/v1/")[0]
    new = user.up(suffix="-entrant", top_k=3)["submission_id"]  # an id that has had no request yet
    for _ in range(4):
        battle = wait_until(lambda: user.post(f"{origin}/v1/battles", CONVERSATION) or None).json()
        assert user.post(f"{origin}/v1/feedback", {"id": battle["id"], "winner": 0}).ok
    for pod in user.api.find("Pod", f"{COMPONENT}=router"):
        user.api.delete(pod)
    user.run("destroy", new)
    board = user.json("leaderboard", file)
    assert {each["submission_id"]: (each["battles"], each["role"]) for each in board["entries"]} == {
        old: (4, "incumbent"),
        new: (4, "left"),
    }
    wait_until(
        lambda: {each["submission_id"]: each["requests"] for each in user.json("usage")["entries"]}.get(new) == 4
    )
    user.run("destroy", file)


def test_destroy_leaves_nothing(user):
    user.run("destroy", user.name)
    for kind in ("Pod", "Job", "InferenceService", "Service", "Ingress", "HTTPRoute", "PodDisruptionBudget", "Secret"):
        assert user.api.find(kind, "slipway/submission") == user.api.find(kind, "slipway/engine") == []
    site = Site.for_platform(read_platform(user.platform_file))
    assert [name for bucket in site.buckets for name in open_bucket(site, bucket).folders() if user.name in name] == []
    for uri in (user.outputs["model_uri"], user.outputs["reward_uri"]):
        bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        assert user.shares_buckets or list(open_bucket(site, bucket, prefix).entries()) == []
    user.run("platform", "destroy")
    assert user.api.get("Namespace", user.namespace) is None
