"""A channel on the real API server, behind a real Traefik. The tests run in order, on real predictors."""

import json
import signal
import time
from collections import Counter

import pytest
import requests
import yaml

from tests.cluster.rig.client import path_to
from tests.cluster.rig.cluster import Operator
from tests.cluster.rig.traefik import HOSTS, PUBLIC
from tests.support.minio import wait_until
from tests.support.slipway import PULUMI_FAILED
from tests.support.traffic import traffic

pytestmark = pytest.mark.slow
WHO, USER = "X-Slipway-Submission", "X-Slipway-User"


@pytest.fixture(scope="module")
def operator(cluster, tiny_hub, tmp_path_factory):
    settings = cluster.settings() | {"route": HOSTS | {"gateway": PUBLIC}, "image": "serve:real"}
    settings["serving_classes"] = [{"name": "one", "gpus": 0, "cpus": 0.1}]
    settings["cluster"]["deadlines"] |= {"drain": 3, "settle": 1, "start": 60, "per_gib": 0}
    cluster.prepare(settings)
    with Operator(tmp_path_factory.mktemp("channels"), cluster, settings, tiny_hub) as made:
        files = [made.submission("acme/tiny", name) for name in ("a_v1", "a_v2")]
        made.url = made.json("up", *files, made.channel(a_v1=100))[-1]["url"]
        yield made


def call(operator, path, body=None, **headers):
    address = f"http://127.0.0.1:{operator.cluster.network.proxy_port}{path}"
    headers = {"Host": operator.url.split("/")[2], **operator.cluster.authorization(operator.namespace), **headers}
    return requests.request("POST" if body else "GET", address, json=body, headers=headers, timeout=120)


def who(operator, wanted):
    return operator.cluster.ask(operator.url, **{WHO: wanted}).headers[WHO]


def load(operator):
    return traffic(lambda: operator.cluster.ask(operator.url), header=WHO)


def route(operator):
    routes = operator.cluster.admin.items("gateway.networking.k8s.io/v1", "HTTPRoute", operator.namespace)
    return next(each for each in routes if each["metadata"]["name"] == "prod")


def routers(operator):
    pods = operator.cluster.kubelet.pods.values()
    own = (pod for pod in pods if pod.place[0] == operator.namespace and pod.ready and not pod.ending.is_set())
    return [pod for pod in own if pod.labels.get("app.kubernetes.io/component") == "router"]


def minimums(operator):
    services = operator.cluster.services(operator.namespace)
    return {s["metadata"]["labels"]["slipway/submission"]: s["spec"]["predictor"]["minReplicas"] for s in services}


def engine_minimum(operator):
    (engine,) = operator.cluster.engines(operator.namespace)
    return engine["spec"]["predictor"]["minReplicas"]


def test_a_canary_reaches_both_replicas_without_a_restart_and_loses_no_request(operator):
    assert operator.url == f"http://prod.{operator.namespace}.test/v1/models/prod:predict"
    before = [pod.process.pid for pod in routers(operator)]
    with load(operator) as answers:
        assert operator.json("up", operator.channel(a_v1=75, a_v2=25))["url"] == operator.url
    assert set(answers) <= {"a_v1", "a_v2"}
    counts = Counter(call(operator, "/v1/models/prod", **{WHO: "gone_v1"}).headers[WHO] for _ in range(200))
    assert 25 < counts["a_v2"] < 75 and {who(operator, "a_v2") for _ in range(8)} == {"a_v2"}
    assert len(before) == 2 and [pod.process.pid for pod in routers(operator)] == before
    for number in range(10):
        asked = (
            requests.get(f"http://{pod.address}:8080/v1/models/prod", headers={USER: str(number)})
            for pod in routers(operator)
        )
        assert len({reply.headers[WHO] for reply in asked}) == 1
    assert "filters" not in str(route(operator)["spec"])
    rendered = [each["kind"] for each in yaml.safe_load_all(operator.run("render", "prod").stdout)]
    assert rendered == ["ConfigMap", "Service", "Deployment", "PodDisruptionBudget", "HTTPRoute"]
    status = operator.json("status", "prod")
    assert status["answers"] and sum(each["requests"] for each in status["members"].values()) == len(answers) + 8
    assert operator.run("logs", "prod").stdout.count("is in force: a_v1 75%, a_v2 25%") == 2


def test_no_request_is_lost_while_a_replica_is_replaced_or_a_member_is_frozen(operator, cluster):
    (frozen,) = (
        pod
        for pod in cluster.kubelet.pods.values()
        if pod.ready and pod.labels.get("slipway/submission") == "a_v2" and pod.place[0] == operator.namespace
    )
    with load(operator) as answers:
        cluster.admin.delete(path_to((old := routers(operator)[0]).manifest))
        wait_until(lambda: not old.is_alive() and len(routers(operator)) == 2)
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: operator.json("status", "prod")["members"]["a_v2"]["problem"] == "does not answer")
            assert operator.json("status", "prod")["answers"]
        finally:
            frozen.process.send_signal(signal.SIGCONT)
    assert set(answers) == {"a_v1", "a_v2"}


def test_it_requires_the_platforms_key_and_refuses_another(operator, cluster):
    assert cluster.ask(operator.url, Authorization=None).status_code == 401
    assert cluster.ask(operator.url, Authorization=f"Bearer {operator.json('platform', 'key')['api_key']}").ok
    operator.pulumi("stack", "select", "prod")
    files = f"--plaintext=channel={operator.folder}/prod.yaml", f"--plaintext=platform={operator.platform_file}"
    operator.pulumi("config", "set-all", *files, "--secret=apiKey=key-70d1")
    assert "they require another key" in operator.pulumi("up", "--yes", code=PULUMI_FAILED).text


def test_a_member_is_asked_for_in_any_spelling(operator):
    assert {who(operator, spelling) for spelling in ("a-v2", "A_V2", "A-v2") for _ in range(4)} == {"a_v2"}
    assert "a_v1" in {call(operator, "/v1/models/prod", **{WHO: "a_v22"}).headers[WHO] for _ in range(20)}


def test_openais_routes_go_by_the_channels_name_and_stream(operator):
    assert [each["id"] for each in call(operator, "/v1/models").json()["data"]] == ["prod"]
    body = {"model": "prod", "messages": [{"role": "user", "content": "Hi"}], "stream": True, "temperature": 0}
    reply = call(operator, "/v1/chat/completions", body)
    *events, last = (line.removeprefix("data: ") for line in reply.text.splitlines() if line)
    assert (last, {json.loads(event)["model"] for event in events}) == ("[DONE]", {"prod"}) and reply.headers[WHO]


def test_a_member_cannot_be_taken_away(operator, cluster):
    before = cluster.contents(operator.namespace)
    for command in (("destroy", "a_v2"), ("deactivate", "a_v2")):
        assert "a member of the channel prod" in operator.run(*command, code=2).text
    assert "the channel prod" in operator.pulumi("destroy", "-s", "a_v2", "--yes", code=PULUMI_FAILED).text
    assert cluster.contents(operator.namespace) == before


def test_drift_is_repaired_and_a_route_that_the_gateway_refuses_is_taken_back(operator, cluster):
    declared = route(operator)
    cluster.admin.merge(path_to(declared), {"spec": {"hostnames": ["other.test"]}})
    (budget,) = cluster.admin.items("policy/v1", "PodDisruptionBudget", operator.namespace)
    cluster.admin.delete(path_to(budget), propagationPolicy="Background")
    operator.run("up", "prod")
    assert route(operator)["spec"] == declared["spec"] and cluster.admin.get(path_to(budget))["spec"] == budget["spec"]
    assert "traffic:" not in operator.run("up", "prod").stderr
    operator.platform(route=HOSTS | {"gateway": PUBLIC | {"listener": "absent"}, "probe_seconds": 10})
    text = operator.run("up", operator.channel(a_v2=100), code=1).text
    assert "Its shares are still a_v1 75%, a_v2 25%" in text and route(operator)["spec"] == declared["spec"]
    operator.platform(route=HOSTS | {"gateway": PUBLIC, "host": "{name}.other.test"})
    assert "never changes" in operator.run("up", "prod", code=2).text
    operator.platform(predictor_image="old:crash")
    with load(operator) as answers:
        assert "The router cannot start" in operator.run("up", "prod", code=1).text
    assert set(answers) <= {"a_v1", "a_v2"} and len(routers(operator)) == 2
    operator.channel(a_v1=75, a_v2=25)


def test_it_moves_to_an_ingress_and_back_with_no_request_lost(operator, cluster):
    def published():
        kinds = (("networking.k8s.io/v1", "Ingress"), ("gateway.networking.k8s.io/v1", "HTTPRoute"))
        found = (each for version, kind in kinds for each in cluster.admin.items(version, kind, operator.namespace))
        return [each["kind"] for each in found if each["metadata"]["name"] == "prod"]

    with load(operator) as answers:
        operator.platform(route=HOSTS)
        assert operator.json("up", "prod")["url"] == operator.url and published() == ["Ingress"]
        operator.platform()
        operator.run("up", "prod")
    assert set(answers) <= {"a_v1", "a_v2"} and published() == ["HTTPRoute"]


def test_its_replicas_reach_its_members_outlast_their_updates_and_end_with_membership(operator, cluster):
    operator.run("up", operator.channel(replicas={"min": 2}, a_v1=100))
    assert minimums(operator) == {"a_v1": 2, "a_v2": 1}
    assert operator.json("status", "a_v1")["replicas"] == {"ready": 2, "wanted": 2}
    with load(operator) as answers:
        operator.run("up", operator.submission("acme/tiny", "a_v1", {"top_k": 3}))
        assert minimums(operator) == {"a_v1": 2, "a_v2": 1}
        operator.run("promote", "prod", "a_v2", "--steps", "50,100", "--min-requests", "3")
    assert set(answers) == {"a_v1", "a_v2"} and minimums(operator) == {"a_v1": 1, "a_v2": 2}
    budgets = cluster.admin.items("policy/v1", "PodDisruptionBudget", operator.namespace)
    assert {budget["metadata"]["labels"].get("slipway/submission") for budget in budgets} == {"a_v2", "prod", None}
    assert engine_minimum(operator) == 2


def test_where_only_pods_can_be_reached_members_are_probed_there(operator):
    operator.platform(cluster={"reach": "port-forward"})
    assert operator.json("up", operator.channel(a_v2=100))["replicas"] is None
    assert operator.json("status", "prod")["answers"] and minimums(operator) == {"a_v1": 1, "a_v2": 1}
    assert engine_minimum(operator) == 1
    operator.platform()


def test_expiry_asks_the_pods_and_a_cap_counts_the_services(operator):
    operator.platform(lifetimes={"deactivate_idle": "1s"})
    wait_until(lambda: "a rollback of prod would restore it" in str(operator.json("expire")))
    operator.run("up", operator.channel(a_v1=0, a_v2=100))
    operator.channel(a_v2=100).write_text("{channel: prod, traffic: {a_v2: 100}, rollback_window: 0s}")
    operator.run("up", "prod")
    operator.platform(capacity={"endpoints": 2}, lifetimes={"deactivate_idle": "1s"})
    operator.stack("b_v1", operator.submission("acme/tiny", "b_v1"))
    assert "held by a_v1, a_v2." in operator.pulumi("preview", code=PULUMI_FAILED).text
    wait_until(lambda: not any("cannot be read" in (each["spared"] or "") for each in operator.json("expire")))
    outcomes = {each["submission_id"]: each["spared"] or each["done"] for each in operator.json("expire", "--yes")}
    assert outcomes == {"a_v1": True, "a_v2": "it is a member of the channel prod"}
    assert "a_v1 is inactive" in operator.run("up", operator.channel(a_v1=100), code=2).text


def test_destroy_leaves_nothing(operator):
    operator.run("destroy", "a_v1", "a_v2", "prod")
    operator.assert_only_the_journal_is_left()


@pytest.mark.parametrize("route", [HOSTS, {}], ids=["with a host", "without"])
def test_it_works_under_knative_and_lets_a_member_sleep(cluster, tiny_hub, tmp_path, route):
    settings = cluster.settings() | {"route": route}
    settings["cluster"] |= {"mode": "knative", "replicas": {"min": 0}}
    cluster.prepare(settings)
    with Operator(tmp_path, cluster, settings, tiny_hub, "admin") as operator:
        url = operator.json("up", operator.submission("acme/tiny", "a_v1"), operator.channel(a_v1=100))[-1]["url"]
        assert url.startswith(f"http://prod.{operator.namespace}.{'test' if route else 'svc'}")
        assert cluster.ask(url).headers[WHO] == "a_v1" and operator.json("status", "prod")["answers"]
        time.sleep(2)
        calls = sum(host.startswith("a-v1-kn.") for host in cluster.network.hosts)
        time.sleep(5)
        assert 0 < calls == sum(host.startswith("a-v1-kn.") for host in cluster.network.hosts)
        operator.run("destroy", "prod", "a_v1")
        operator.assert_only_the_journal_is_left()
