"""An arena on the real API server, with two replicas of the router and a real MinIO. The tests run in order."""

import pytest
import requests

from tests.cluster.rig.client import path_of, path_to
from tests.cluster.rig.cluster import Operator
from tests.cluster.rig.traefik import HOSTS
from tests.cluster.test_channels import routers
from tests.support.minio import wait_until
from tests.support.slipway import CONVERSATION
from tests.support.traffic import traffic

pytestmark = pytest.mark.slow
ARENA = {"entrants": ["*"], "max_battles": 5, "leaders": 1}
ROUTER_KEYS = [f"SLIPWAY_ROUTER_AWS_{name}" for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")]


@pytest.fixture(scope="module")
def operator(cluster, tiny_hub, tmp_path_factory):
    settings = cluster.settings() | {"route": HOSTS, "image": "serve:real"}
    settings["serving_classes"] = [{"name": "one", "gpus": 0, "cpus": 0.1}]
    settings["cluster"]["deadlines"] |= {"drain": 3, "settle": 1, "start": 60, "per_gib": 0}
    cluster.prepare(settings)
    with Operator(tmp_path_factory.mktemp("arena"), cluster, settings, tiny_hub) as made:
        made.files = {
            name: made.submission("acme/tiny", name, {"max_output_tokens": length, "min_tokens": length})
            for name, length in (("base_v1", 6), ("good_v1", 24), ("bad_v1", 1))
        }
        made.url = made.json("up", made.files["base_v1"], made.files["bad_v1"], made.channel(base_v1=100))[-1]["url"]
        yield made


def post(operator, pod, route, body):
    key = operator.cluster.authorization(operator.namespace)
    return requests.post(f"http://{pod.address}:8080/v1/{route}", json=body, headers=key, timeout=120)


def roles(operator):
    return {each["submission_id"]: each["role"] for each in operator.json("leaderboard", "prod")["entries"]}


def test_an_arena_needs_the_routers_account_and_is_turned_on_without_losing_a_request(operator, cluster):
    account = cluster.admin.get(path_of("v1", "ServiceAccount", operator.namespace, "slipway-router"))
    cluster.admin.delete(path_to(account))
    file = operator.channel(arena=ARENA, base_v1=100)
    assert " and ".join(ROUTER_KEYS) in operator.run("up", file, code=2).text
    cluster.admin.apply(account | {"metadata": {"name": "slipway-router", "namespace": operator.namespace}})
    with traffic(lambda: cluster.ask(operator.url), header="X-Slipway-Submission") as answers:
        operator.run("up", file)
    assert set(answers) == {"base_v1"} and roles(operator) == {"base_v1": "incumbent", "bad_v1": "entrant"}
    assert "kind: Secret" in operator.run("render", "prod").stdout


def test_a_new_submission_enters_and_either_replica_takes_the_others_votes(operator):
    before = {pod.process.pid for pod in routers(operator)}
    operator.run("up", operator.files["good_v1"])
    pods = routers(operator)
    assert {pod.process.pid for pod in pods} == before and len(pods) == 2
    for number in range(100):
        battle = post(operator, pods[number % 2], "battles", CONVERSATION | {"user": str(number)}).json()
        first, second = (len(each["text"]) for each in battle["replies"])
        assert post(operator, pods[1 - number % 2], "feedback", {"id": battle["id"], "winner": int(second > first)}).ok
    for pod in pods:
        pod.process.kill()
    board = operator.json("leaderboard", "prod")
    assert board["votes"] == 100 and [each["submission_id"] for each in board["entries"]] == [
        "good_v1",
        "base_v1",
        "bad_v1",
    ]


def test_a_price_changes_no_stack_and_shows_in_the_usage(operator):
    operator.platform(serving_classes=[{"name": "one", "gpus": 0, "cpus": 0.1, "price_per_hour": 3600}])
    assert operator.json("preview", operator.files["good_v1"])[0]["effects"] == []

    def entries():
        return operator.json("usage")["entries"]

    found = wait_until(lambda: (now := entries()) and sum(each["requests"] for each in now) > 200 and now)
    assert {each["submission_id"] for each in found} >= set(operator.files)
    assert all(each["cost"] > 0 == each["gpu_hours"] for each in found if each["submission_id"])


def test_the_leader_is_promoted_the_loser_leaves_and_destroy_leaves_nothing(operator):
    wait_until(lambda: len(routers(operator)) == 2)
    assert operator.json("promote", "prod", "--leader", "--steps", "100", "--min-requests", "0")["traffic"] == {
        "good_v1": 100
    }
    done = {each["submission_id"]: each["done"] for each in operator.json("expire", "--yes")}
    assert done == {"bad_v1": True, "base_v1": False}  # a rollback would restore the old incumbent
    assert roles(operator) == {"good_v1": "incumbent", "base_v1": "entrant", "bad_v1": "left"}
    operator.run("destroy", "prod", *operator.files)
    operator.assert_only_the_journal_is_left()
