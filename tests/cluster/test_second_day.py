"""One stack behind a real Traefik, through more replicas, an eviction, a peak and a move to the Gateway API.

The tests run in order. The predictor is the stand-in.
"""

import pytest

from tests.cluster.rig import kserve
from tests.cluster.rig.client import Rejected, path_of, path_to
from tests.cluster.rig.cluster import GPUS, Operator
from tests.cluster.rig.traefik import HOSTS, PUBLIC
from tests.support.minio import wait_until
from tests.support.slipway import PULUMI_FAILED
from tests.support.traffic import traffic

pytestmark = pytest.mark.slow

ON_DEMAND = {"replicas": {"min": 1, "max": 4, "metric": "requests"}, "monitoring": {"prometheus": "http://p:9090"}}


@pytest.fixture(scope="module")
def operator(cluster, tiny_hub, tmp_path_factory):
    settings = cluster.settings() | {"route": HOSTS, "serving_classes": [{"name": "one", "gpus": 1}]}
    settings["cluster"]["deadlines"] |= {"drain": 3, "settle": 1, "start": 40, "per_gib": 0}
    cluster.prepare(settings | {"route": HOSTS | {"gateway": PUBLIC}})
    with Operator(tmp_path_factory.mktemp("second-day"), cluster, settings, tiny_hub) as made:
        made.url = up(made)["url"]
        yield made


def up(operator, code=0, **params):
    return operator.json("up", operator.submission("acme/tiny", generation_params=params), code=code)


def load(operator):
    return traffic(lambda: operator.cluster.ask(operator.url))


def pods(operator, component="predictor"):
    labels = f"{kserve.LABEL},app.kubernetes.io/component={component}"
    found = operator.cluster.admin.items("v1", "Pod", operator.namespace, labelSelector=labels)
    return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]


def kinds(operator):
    return {kind for kind, _ in operator.cluster.contents(operator.namespace)}


def replicas(operator):
    return operator.json("status", "m_v1")["replicas"]


def evict(operator, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}}
    operator.cluster.admin.call("POST", path_to(pod) + "/eviction", eviction)


def test_up_waits_for_a_raised_minimum_and_restarts_nothing(operator):
    (first,) = pods(operator)
    assert "PodDisruptionBudget" not in kinds(operator)
    operator.platform(cluster={"replicas": {"min": 2}})
    up(operator)
    assert "replicas:      2 of 2 ready" in operator.run("status", "m_v1").stdout
    assert first["metadata"]["uid"] in [pod["metadata"]["uid"] for pod in pods(operator)]


@pytest.mark.parametrize("component", ["predictor", "engine"])
def test_a_drain_takes_one_pod_at_a_time_and_no_request(operator, cluster, component):
    def allowed():
        budgets = cluster.admin.items("policy/v1", "PodDisruptionBudget", operator.namespace)
        return [budget["status"]["disruptionsAllowed"] for budget in budgets]

    wait_until(lambda: allowed() == [1, 1])
    first, second = pods(operator, component)
    with load(operator) as answers:
        evict(operator, first)
        with pytest.raises(Rejected, match="would violate the pod's disruption budget"):
            evict(operator, second)
        wait_until(lambda: not cluster.admin.get(path_to(first)) and allowed() == [1, 1])
    assert set(answers) == {pods(operator)[0]["metadata"]["labels"]["slipway/part"]}


def test_a_minimum_that_does_not_fit_fails_with_the_cause_and_what_serves_stays(operator, cluster):
    cluster.kubelet.register(cluster.network.kubelet_port, 3)
    operator.platform(cluster={"replicas": {"min": 6}})
    try:
        with load(operator) as answers:
            error = operator.json("up", operator.submission("acme/tiny"), "--keep-failed", code=1)["error"]
            assert operator.json("engines")[0]["ready_replicas"] == 3
            operator.platform(cluster={"replicas": {"min": 2}})
            up(operator)
            wait_until(lambda: len(pods(operator, "engine")) == 2)
    finally:
        cluster.kubelet.register(cluster.network.kubelet_port, GPUS)
    assert "3 of 6 pods are ready, and no node can take the pod yet" in error and "Insufficient nvidia" in error
    assert len(set(answers)) == 1


def test_an_update_at_the_peak_starts_as_large_and_hands_back_to_the_autoscaler(operator, cluster):
    operator.platform(cluster=ON_DEMAND)
    up(operator)
    assert "PodDisruptionBudget" not in kinds(operator)
    for old in cluster.services(operator.namespace) + cluster.engines(operator.namespace):
        deployment = path_of("apps/v1", "Deployment", operator.namespace, f"{old['metadata']['name']}-predictor")
        cluster.admin.merge(deployment + "/scale", {"spec": {"replicas": 3}})  # as KEDA would
    wait_until(lambda: replicas(operator)["ready"] == operator.json("engines")[0]["ready_replicas"] == 3)

    file = operator.submission("acme/tiny", generation_params={"temperature": 0.5})
    assert "no new GPU" in operator.run("preview", file).stdout
    operator.submission("acme/tiny", profile="w8a8")
    assert "needs 3 extra GPUs" in operator.run("preview", file).stdout
    kubeconfig, operator.environment["KUBECONFIG"] = operator.environment["KUBECONFIG"], "/dev/null"
    assert "needs 1 to 4 extra GPUs" in operator.run("preview", file).stdout
    operator.environment["KUBECONFIG"] = kubeconfig

    ready_at_the_switch = {}

    def ask():
        reply = cluster.ask(operator.url)
        revision = reply.headers.get("X-Slipway-Revision")
        ready = [
            pod
            for pod in cluster.kubelet.pods.copy().values()
            if pod.ready and pod.labels.get("slipway/part") == revision
        ]
        engine = ready and ready[0].labels["slipway/engine"]
        behind = [pod for pod in cluster.kubelet.pods.copy().values() if pod.labels.get("slipway/engine") == engine]
        ready_at_the_switch.setdefault(revision, (len(ready), sum(pod.ready for pod in behind) - len(ready)))
        return reply

    with traffic(ask) as answers:
        after = operator.json("up", file)
    assert ready_at_the_switch == dict.fromkeys(answers, (3, 3)) and answers[-1] == after["revision"]
    new = cluster.services(operator.namespace) + cluster.engines(operator.namespace)
    assert [each["spec"]["predictor"]["minReplicas"] for each in new] == [1, 1]
    operator.pulumi("stack", "select", "m_v1")
    files = f"--config=submission={file}", f"--config=platform={operator.platform_file}"
    operator.pulumi("preview", "--refresh", "--expect-no-changes", *files)
    up(operator, temperature=0.5)


def test_the_ingress_stays_while_the_host_does_not_lead_to_the_gateway(operator, cluster):
    with cluster.traefik.another_gateway(port=cluster.traefik.other_port) as gateway:
        cluster.prepare(operator.settings | {"route": HOSTS | {"gateway": gateway}})
        operator.platform(cluster=ON_DEMAND, route=HOSTS | {"gateway": gateway})
        with load(operator) as answers:
            result = operator.run("up", operator.submission("acme/tiny", generation_params={"temperature": 0.5}))
            assert "The Ingress m-v1 stays until its host leads to the gateway" in result.stderr
            assert {"Ingress", "HTTPRoute"} <= kinds(operator)
            cluster.network.entrance = cluster.traefik.other_port  # as a change of DNS would
            try:
                up(operator, temperature=0.5)
                assert "Ingress" not in kinds(operator)
            finally:
                answered = set(answers)
                cluster.network.entrance = cluster.traefik.port
    assert len(answered) == 1
    operator.platform(cluster=ON_DEMAND)
    up(operator, temperature=0.5)
    assert "HTTPRoute" not in kinds(operator)


def test_a_controller_that_serves_both_takes_the_host_over_in_one_up(operator, cluster):
    cluster.prepare(operator.settings | {"route": HOSTS | {"gateway": PUBLIC}})
    operator.platform(cluster=ON_DEMAND, route=HOSTS | {"gateway": PUBLIC})
    with load(operator) as answers:
        before = up(operator, temperature=0.5)
        assert "Ingress" not in kinds(operator)
        after = up(operator)
    assert before["url"] == after["url"] == operator.url
    assert set(answers) == {before["revision"], after["revision"]}


def test_with_kserves_controller_down_nothing_is_changed(operator, cluster):
    before = cluster.contents(operator.namespace)
    with cluster.kserve.down():
        for command in (
            ("up", operator.submission("acme/tiny", profile="fp8")),
            ("destroy", "m_v1"),
            ("deactivate", "m_v1"),
        ):
            text = operator.run(*command, code=1).text
            assert "KServe's controller is down" in text and "urn:" not in text
        assert (
            "KServe's controller is down" in operator.pulumi("destroy", "-s", "m_v1", "--yes", code=PULUMI_FAILED).text
        )
        assert cluster.contents(operator.namespace) == before
        assert operator.json("status", "m_v1")["status"] == "deployed" and cluster.ask(operator.url).ok


def test_destroy_removes_the_newer_kinds_too(operator):
    operator.platform(cluster={"replicas": {"min": 2}}, route=HOSTS | {"gateway": PUBLIC})
    up(operator)
    assert {"PodDisruptionBudget", "HTTPRoute"} <= kinds(operator)
    operator.run("destroy", "m_v1")
    operator.assert_only_the_journal_is_left()
