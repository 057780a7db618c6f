"""Runs the Pulumi CLI in a generated workspace, through the Automation API's `PulumiCommand`.

The API's `Stack` class would add three or four CLI calls to each operation, which is most of a no-change update.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from components.pulumi_errors import classify_error
from fleet.automation.checkpoint_repair import repair_stacks
from fleet.automation.disk_space import make_room_for_workspace, with_disk_location
from stack_state.backends import PROJECT
from stack_state.home import Home
from submission.disk import raising_disk_full_error
from submission.errors import DiskFullError
from targets import scratch
from targets.tools import find_tool

if TYPE_CHECKING:
    from pulumi.automation import PulumiCommand

_PROGRAM = "from components.program import run\n\nrun()\n"


@cache
def pulumi_command() -> "PulumiCommand":
    from pulumi.automation import PulumiCommand  # slow to import, and `slipway ls` seldom needs it

    folder = str(find_tool("pulumi").parent)
    if folder not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), folder])
    return PulumiCommand(skip_version_check=True)


@dataclass(frozen=True)
class PulumiCli:
    folder: Path
    environment: Mapping[str, str]

    def run(self, *arguments: str, **environment: str) -> str:
        """Runs `pulumi` and returns its standard output. First it repairs a folder backend's damaged files."""
        from pulumi.automation import CommandError

        url = self.environment.get("PULUMI_BACKEND_URL", "")
        if "--stack" in arguments:
            repair_stacks(url, arguments[arguments.index("--stack") + 1])
        elif arguments[:2] == ("stack", "ls"):
            repair_stacks(url, None)
        try:
            return pulumi_command().run(list(arguments), str(self.folder), {**self.environment, **environment}).stdout
        except CommandError as error:
            failure = classify_error(str(error), arguments[0])
            raise (with_disk_location(failure, url) if isinstance(failure, DiskFullError) else failure) from None


@contextmanager
def open_pulumi_cli(environment: Mapping[str, str]) -> Iterator[PulumiCli]:
    make_room_for_workspace(environment.get("PULUMI_BACKEND_URL", ""))
    with scratch.folder(Home.default()) as folder:
        with raising_disk_full_error(folder.parent):
            (folder / "Pulumi.yaml").write_text(json.dumps({"name": PROJECT, "runtime": "python"}))
            (folder / "__main__.py").write_text(_PROGRAM)
        yield PulumiCli(folder, environment)
