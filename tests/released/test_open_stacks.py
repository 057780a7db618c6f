"""A submission that a release published with no API key, under today's code. The tests run in order."""

import pytest

from tests.cluster.rig.cluster import Operator
from tests.cluster.rig.traefik import HOSTS
from tests.released import upgrade
from tests.support.slipway import PULUMI_FAILED

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def operator(release, cluster, tiny_hub, tmp_path_factory):
    """The platform has no key yet. The predictor is the stand-in."""
    settings = cluster.settings() | {"route": HOSTS}
    cluster.prepare(settings)
    with Operator(tmp_path_factory.mktemp("open"), cluster, settings, tiny_hub) as made:
        made.file = made.submission("acme/tiny")
        with upgrade.before_the_upgrade(release, made):
            made.outputs = made.json("up", made.file)
        yield made


def status(operator, key=None):
    return operator.cluster.ask(operator.outputs["url"], Authorization=key and f"Bearer {key}").status_code


def services(operator):
    return [each["metadata"]["uid"] for each in operator.cluster.services(operator.namespace)]


def test_it_keeps_serving_and_its_up_is_refused_with_both_ways_out(operator):
    before = services(operator)
    operator.pulumi("stack", "select", "m_v1")
    files = f"--plaintext=submission={operator.file}", f"--plaintext=platform={operator.platform_file}"
    operator.pulumi("config", "set-all", *files)
    texts = [operator.run(command, operator.file, code=2).text for command in ("preview", "up")]
    for text in (*texts, operator.pulumi("up", "--yes", "--skip-preview", code=PULUMI_FAILED).text):
        assert "slipway platform key" in text and "open_endpoints: [m_v1]" in text
    assert "Published with no API key: m_v1" in operator.run("doctor", code=1).stdout
    assert (status(operator), services(operator)) == (200, before)
    assert operator.json("status", "m_v1")["status"] == "deployed"


def test_it_can_be_deactivated_and_comes_back_open_only_once_that_is_written(operator):
    operator.run("deactivate", "m_v1")
    assert "would start with no API key" in operator.run("redeploy", "m_v1", code=2).text
    assert services(operator) == []
    operator.platform(cluster={"open_endpoints": ["m-v1"]})
    operator.run("redeploy", "m_v1")
    before = services(operator)
    assert operator.json("up", operator.file)["revision"] == operator.outputs["revision"]
    assert (status(operator), services(operator)) == (200, before)


def test_taken_off_the_list_it_gets_the_platforms_key_which_previews_do_not_need(operator, cluster):
    operator.platform()
    assert "api_key" in [change["field"] for change in operator.json("preview", operator.file)[0]["changes"]]
    operator.run("up", operator.file)
    operator.key = operator.json("platform", "key")["api_key"]
    assert [status(operator), status(operator, operator.key)] == [401, 200]

    cluster.plane.kubeconfig(operator.kubeconfig, "viewer")
    assert operator.key not in operator.run("platform", "key", code=1).text
    assert operator.key not in operator.pulumi("preview", "--diff", "--expect-no-changes").text
    operator.kubeconfig.unlink()
    assert operator.json("preview", operator.file)[0]["outcome"] == "no changes"
    cluster.plane.kubeconfig(operator.kubeconfig, "deployer")


def test_a_rotation_reaches_it_at_its_next_up(operator):
    new = operator.json("platform", "key", "--rotate")["api_key"]
    assert [status(operator, operator.key), status(operator, new)] == [200, 401]
    said = operator.run("up", operator.file).text + operator.run("stress", "m_v1").text
    assert [status(operator, operator.key), status(operator, new)] == [401, 200]
    assert new not in said and operator.key not in said
    operator.run("destroy", "m_v1")
    operator.assert_only_the_journal_is_left()
