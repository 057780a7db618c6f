"""HTTPRoutes, judged and served by a real Traefik."""

import pytest

from submission.errors import SlipwayError
from targets.kubernetes.client import ownership
from targets.kubernetes.manifests.route import with_probe_rule
from targets.kubernetes.rollout import route_probes
from targets.kubernetes.rollout.workloads import wait_for_endpoint
from tests.cluster.rig.bench import Notes
from tests.cluster.rig.client import path_of
from tests.cluster.rig.traefik import HOSTS, PUBLIC
from tests.support.minio import wait_until


def refusal(made, seconds=120):
    made.publish()
    with pytest.raises(SlipwayError) as caught:
        route_probes.wait_until_accepted(made.api, made.owner.name, seconds, Notes())
    return str(caught.value)


def test_the_url_answers_through_the_gateway_and_gc_knows_the_route(bench, cluster, resolve):
    made = bench(route=HOSTS | {"gateway": PUBLIC, "timeout_seconds": 900})
    wait_for_endpoint(made.start_endpoint(), 120, Notes())
    url = made.publish()
    route_probes.wait_until_accepted(made.api, made.owner.name, 120, Notes())
    for reach in ("auto", "port-forward"):
        route_probes.wait_for_revision(
            made.site.model_copy(update={"reach": reach}), url, made.plan.revision, 120, Notes()
        )
    (route,) = made.api.find("HTTPRoute")
    assert cluster.ask(url).ok and "filters" not in str(route["spec"]) and not route_probes.is_served_by_gateway(url)
    made.api.patch("HTTPRoute", made.owner.name, {"spec": with_probe_rule(route)["spec"]})
    route_probes.wait_until_accepted(made.api, made.owner.name, 120, Notes())
    wait_until(lambda: route_probes.is_served_by_gateway(url))
    assert {rule["timeouts"]["request"] for rule in route["spec"]["rules"]} == {"900s"}
    assert "HTTPRoute" in {each["kind"] for each in ownership.owned_objects(made.platform)}
    assert made.api.find("Ingress") == []


@pytest.mark.parametrize(
    ("listener", "expected"),
    [
        (
            {"allowedRoutes": {"namespaces": {"from": "Same"}}},
            "NotAllowedByListeners. Let the listener's allowedRoutes",
        ),
        ({"hostname": "*.example.com"}, "NoMatchingListenerHostname. Make route.host fit"),
    ],
)
def test_a_refusal_is_read_from_the_routes_status(bench, cluster, monkeypatch, listener, expected):
    monkeypatch.setattr(route_probes, "_REJECTION_GRACE_SECONDS", 0.5)
    with cluster.traefik.another_gateway(**listener) as named:
        assert expected in refusal(bench(route=HOSTS | {"gateway": named}))


def test_a_route_that_no_gateway_picks_up(bench):
    assert "no gateway picked it up" in refusal(bench(route=HOSTS | {"gateway": {"name": "absent"}}), seconds=1)


def test_a_verdict_on_an_earlier_form_of_the_route_does_not_count(bench, cluster):
    made = bench(route=HOSTS | {"gateway": PUBLIC})
    made.publish()
    route_probes.wait_until_accepted(made.api, made.owner.name, 120, Notes())
    judged = made.api.get("HTTPRoute", made.owner.name)
    path = path_of(judged["apiVersion"], "HTTPRoute", made.namespace, made.owner.name)
    changed = cluster.admin.merge(path, {"spec": {"hostnames": ["another.test"]}})
    assert (route_probes._rejection(judged), route_probes._rejection(changed)) == ("", None)
