"""A submission that the second release deployed on a cluster, under today's code. The predictor is the stand-in."""

import pytest

from tests.cluster.rig.cluster import Operator
from tests.released import upgrade

pytestmark = pytest.mark.slow


def test_it_is_listed_unchanged_by_up_and_destroyed(second_release, cluster, tiny_hub, tmp_path):
    settings = cluster.settings()
    cluster.prepare(settings)
    with Operator(tmp_path, cluster, settings, tiny_hub) as operator:
        file = operator.submission("acme/tiny")
        with upgrade.before_the_upgrade(second_release, operator):
            outputs = operator.json("up", file)
            (listed,) = operator.json("ls")
        services = [(each["metadata"]["uid"], each["spec"]) for each in cluster.services(operator.namespace)]

        upgrade.assert_listed_alike(operator.json("ls")[0], listed)
        assert operator.json("preview", file)[0]["outcome"] == "no changes"
        assert upgrade.within(operator.json("up", file), outputs) == outputs
        assert [(each["metadata"]["uid"], each["spec"]) for each in cluster.services(operator.namespace)] == services
        operator.run("destroy", "m_v1")
        operator.assert_only_the_journal_is_left()
