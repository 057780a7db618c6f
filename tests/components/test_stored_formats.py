"""A stack of format 1 must open, keep its resources and be destroyed. Never regenerate its file: add another."""

import json
from pathlib import Path

import yaml

from tests.support.hub import running_hub
from tests.support.slipway import Slipway

STORED = Path(__file__).with_name("format_1_resources.json")


def test_a_stored_stack_is_not_rebuilt_or_restarted_and_can_be_destroyed(tmp_path):
    with running_hub() as hub, Slipway(tmp_path, HF_ENDPOINT=hub.url) as slipway:
        hub.down = True
        slipway.pulumi("stack", "init", "m_v1")
        salt = yaml.safe_load((tmp_path / "project" / "Pulumi.m_v1.yaml").read_text())["encryptionsalt"]
        deployment = {
            "secrets_providers": {"type": "passphrase", "state": {"salt": salt}},
            "resources": json.loads(STORED.read_text().replace("@HOME@", str(slipway.home.root))),
        }
        (tmp_path / "state.json").write_text(json.dumps({"version": 3, "deployment": deployment}))
        slipway.pulumi("stack", "import", "--file", tmp_path / "state.json")

        file = tmp_path / "submission.yaml"
        file.write_text("model_repo: acme/tiny\nreward_repo: acme/judge\nsubmission_id: m_v1\nprofile: w8a8\n")
        slipway.pulumi("config", "set", "submission", file)
        steps = json.loads(slipway.pulumi("preview", "--json").stdout)["steps"]
        changed = {
            (step["op"], step["urn"].split("::")[2].rpartition(":")[2]) for step in steps if step["op"] != "same"
        }
        assert changed == {("update", "StressCheck"), ("update", "Record")}, "only the gate differs from the stored one"

        assert slipway.json("status", "m_v1")["status"] == "deployed"
        slipway.run("destroy", "m_v1")
        slipway.assert_nothing_left()
