"""A folder backend empties a stack's attributes for a moment whenever it writes, also while the program starts."""

import pytest

from tests.support.slipway import Slipway

pytestmark = pytest.mark.heavy

# The first reading of the stack's outputs meets the empty file, as it does by chance once in some hundred runs.
PROGRAM = """
import os, pathlib, pulumi
from components.runtime import read_stack_outputs

attributes = pathlib.Path(os.environ["SLIPWAY_HOME"], "state/.pulumi/stacks/slipway/other.json.attrs")
whole, invoke, calls = attributes.read_bytes(), pulumi.runtime.invoke, []

def torn_once(*arguments):
    attributes.write_bytes(whole if calls else b"")
    calls.append(arguments)
    return invoke(*arguments)

pulumi.runtime.invoke = torn_once
pulumi.export("outcome", f"{read_stack_outputs('other')} after {len(calls)} readings")
"""


def test_the_program_reads_its_record_again(tmp_path):
    with Slipway(tmp_path) as slipway:
        slipway.pulumi("stack", "init", "other")
        slipway.pulumi("stack", "init", "m_v1")
        (tmp_path / "project" / "__main__.py").write_text(PROGRAM)
        assert "{} after 2 readings" in slipway.pulumi("up", "--yes", "--skip-preview").text


def test_a_stack_whose_engine_was_killed_at_that_moment_can_be_destroyed(tmp_path):
    with Slipway(tmp_path) as slipway:
        slipway.pulumi("stack", "init", "m_v1")
        stacks = slipway.home.state / ".pulumi" / "stacks" / "slipway"
        (stacks / "m_v1.json.attrs").write_bytes(b"")
        (stacks / "m_v1.json.18f4c01e2e4b0410.tmp").write_bytes(b"{")
        assert slipway.json("destroy", "m_v1")["status"] == "torndown"
        assert list(stacks.iterdir()) == []
