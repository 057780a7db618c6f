"""A weighted HTTPRoute that the second release made moves to the router. The members are stand-ins."""

import pytest

from tests.cluster.rig.cluster import Operator
from tests.cluster.rig.traefik import HOSTS, PUBLIC
from tests.released import upgrade
from tests.released.upgrade import API_KEY, AUTHORIZED
from tests.support.traffic import traffic

pytestmark = pytest.mark.slow


def test_it_moves_with_the_same_url_and_no_request_lost_and_stays_if_it_cannot(
    second_release, cluster, tiny_hub, tmp_path
):
    settings = cluster.settings() | {"route": HOSTS | {"gateway": PUBLIC}}
    cluster.prepare(settings)

    def backends():
        routes = cluster.admin.items("gateway.networking.k8s.io/v1", "HTTPRoute", operator.namespace)
        (route,) = (each for each in routes if each["metadata"]["name"] == "prod")
        return [backend["name"] for backend in route["spec"]["rules"][0]["backendRefs"]]

    with Operator(tmp_path, cluster, settings, tiny_hub) as operator:
        operator.environment["SLIPWAY_API_KEY"] = API_KEY
        with upgrade.before_the_upgrade(second_release, operator):
            files = [operator.submission("acme/tiny", name) for name in ("a_v1", "a_v2")]
            operator.run("up", *files, operator.channel(a_v1=100))
            url = operator.json("up", file := operator.channel(a_v1=60, a_v2=40))["url"]
        assert operator.json("status", "prod")["traffic"] == {"a_v1": 60, "a_v2": 40}
        assert "a member of the channel prod" in operator.run("destroy", "a_v2", code=2).text
        with traffic(lambda: cluster.ask(url, **AUTHORIZED), clients=2, header="X-Slipway-Submission") as answers:
            before = cluster.contents(operator.namespace)
            operator.platform(predictor_image="old:crash")
            assert "The router cannot start" in operator.run("up", file, code=1).text
            assert backends() == ["a-v1", "a-v2"] and cluster.contents(operator.namespace) == before
            operator.platform()
            assert operator.json("up", file)["url"] == url and backends() == ["prod"]
            assert operator.json("rollback", file)["traffic"] == {"a_v1": 100}
            operator.run("up", *files)  # their own routes lose a filter
        assert set(answers) == {"a_v1", "a_v2"}
        operator.run("destroy", "prod", "a_v1", "a_v2")
        operator.assert_only_the_journal_is_left()
