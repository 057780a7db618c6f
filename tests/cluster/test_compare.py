import pytest

from tests.cluster.rig.cluster import Operator


@pytest.mark.slow
def test_two_submissions_are_compared_from_a_laptop(cluster, tiny_hub, tmp_path):
    settings = cluster.settings() | {"image": "serve:real"}
    cluster.prepare(settings)
    with Operator(tmp_path, cluster, settings, tiny_hub) as operator:
        operator.run("up", operator.submission("acme/tiny", "none_v1", profile="none"))
        operator.environment.update(SLIPWAY_API_KEY="key-of-the-endpoint-41c7")
        operator.run("up", operator.submission("acme/tiny", "w4a16_v1", profile="w4a16"))
        del operator.environment["SLIPWAY_API_KEY"]
        before = cluster.contents(operator.namespace)
        found = operator.json("compare", "none_v1", "w4a16_v1", "--requests", "4")
        assert [each["failures"] for each in found["submissions"]] == [0, 0]
        assert found["submissions"][1]["kl_divergence"] > 0
        assert cluster.contents(operator.namespace) == before
        assert all(row["p90"] > 0 for row in operator.json("ls"))
        operator.run("destroy", "none_v1", "w4a16_v1")
