import subprocess
import sys

import pytest

from submission.moved import MOVED


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (
            "from cli.fleet import Fleet as old; from fleet.core import Fleet as new",
            "cli.fleet has moved to fleet.core",
        ),
        ("from targets.local import home as old; from targets import home as new", "targets.local.home has moved"),
        (
            "from targets.stack import locate as old; from fleet.retired import locate as new",
            "targets.stack.locate has",
        ),
        ("from cli.orphans import collect as old; from fleet.retired import collect as new", "cli.orphans.collect has"),
    ],
)
def test_an_old_path_gives_the_same_object_and_warns_at_the_callers_line(statement, message):
    done = subprocess.run([sys.executable, "-c", f"{statement}; assert old is new"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.startswith(f"<string>:1: DeprecationWarning: {message}"), done.stderr


def test_slipway_itself_uses_no_old_path():
    modules = {new.partition(":")[0] for new in MOVED.values()} | {"cli.main", "components.program", "fleet.prune"}
    script = "; ".join(f"import {module}" for module in sorted(modules))
    done = subprocess.run([sys.executable, "-W", "always", "-c", script], capture_output=True, text=True, check=True)
    assert "has moved" not in done.stderr
