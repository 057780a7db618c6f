"""Teammates on Pulumi Cloud: the real CLI, with stand-ins for the service and the predictor."""

import pytest

from tests.support.pulumi_cloud import running_pulumi_cloud
from tests.support.slipway import PULUMI_FAILED, ask

pytestmark = pytest.mark.slow


@pytest.fixture
def stacks(slipway):
    slipway.stand_in_predictor()
    with running_pulumi_cloud() as (url, stacks):
        slipway.environment.update(PULUMI_BACKEND_URL=url, PULUMI_ACCESS_TOKEN="ann")
        yield stacks


def switch_to(slipway, user):
    slipway.environment.update(PULUMI_ACCESS_TOKEN=user, PULUMI_HOME=str(slipway.folder / f"pulumi-{user}"))


def test_a_teammate_in_another_organization_cannot_sweep_an_endpoint(slipway, stacks):
    file = slipway.submission("acme/tiny")
    url = slipway.json("up", file)["url"]
    assert list(stacks) == [("ann", "slipway", "m_v1")]

    switch_to(slipway, "bob")
    assert slipway.json("ls") == []
    assert "belongs to m_v1 of another Pulumi backend" in slipway.json("up", file, code=2)["error"]
    slipway.run("destroy", "m_v1", code=None)
    assert slipway.json("gc", "--remove", "m_v1") == []
    assert ask(url).ok

    switch_to(slipway, "ann")
    slipway.run("destroy", "m_v1")
    slipway.assert_nothing_left()


def test_teammates_share_the_stacks_of_the_platforms_organization(slipway, stacks):
    slipway.platform(organization="acme")
    file = slipway.submission("acme/tiny")
    url = slipway.json("up", file)["url"]
    assert list(stacks) == [("acme", "slipway", "m_v1")]

    switch_to(slipway, "bob")
    assert [(row["submission_id"], row["url"]) for row in slipway.json("ls")] == [("m_v1", url)]
    assert slipway.json("preview", file)[0]["outcome"] == "no changes"
    slipway.run("destroy", "m_v1")
    assert stacks == {} and slipway.json("status", "m_v1")["status"] == "torndown"

    slipway.pulumi("stack", "init", "m_v1")
    refused = slipway.pulumi("preview", "--config", f"submission={file}", code=PULUMI_FAILED)
    assert "pulumi stack init acme/m_v1" in refused.text
    slipway.assert_nothing_left()
