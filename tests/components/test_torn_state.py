"""A folder backend empties a stack's attributes for a moment whenever it writes, also while the program starts."""

from tests.support.slipway import Slipway

# The first reading of the stack's outputs meets the empty file, as it does by chance once in some hundred runs.
PROGRAM = """
import os, pathlib, pulumi
from components.program import _last_record

attributes = pathlib.Path(os.environ["SLIPWAY_HOME"], "state/.pulumi/stacks/slipway/other.json.attrs")
whole, invoke, calls = attributes.read_bytes(), pulumi.runtime.invoke, []

def torn_once(*arguments):
    attributes.write_bytes(whole if calls else b"")
    calls.append(arguments)
    return invoke(*arguments)

pulumi.runtime.invoke = torn_once
pulumi.export("outcome", f"{_last_record('other')} after {len(calls)} readings")
"""


def test_the_program_reads_its_record_again(tmp_path):
    with Slipway(tmp_path) as slipway:
        slipway.pulumi("stack", "init", "other")
        slipway.pulumi("stack", "init", "m_v1")
        (tmp_path / "project" / "__main__.py").write_text(PROGRAM)
        assert "None after 2 readings" in slipway.pulumi("up", "--yes", "--skip-preview").text
