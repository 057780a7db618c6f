"""Runs the Pulumi CLI in a generated workspace, through the Automation API's `PulumiCommand`.

Its `Stack` class would add three or four CLI calls to each operation, which is most of a no-change update.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from components.prose import EngineCrashedError, NoSuchStackError, StackBusyError, classify
from fleet.checkpoints import repair_stacks
from fleet.space import make_room_for_workspace, name_full_disk
from submission.disk import writing_to
from submission.errors import DiskFullError
from targets import scratch
from targets.backend import PROJECT
from targets.home import Home
from targets.tools import find_tool

if TYPE_CHECKING:
    from pulumi.automation import PulumiCommand

__all__ = ["Engine", "EngineCrashedError", "NoSuchStackError", "StackBusyError", "open_engine", "pulumi_command"]

_PROGRAM = "from components.program import run\n\nrun()\n"


@cache
def pulumi_command() -> "PulumiCommand":
    from pulumi.automation import PulumiCommand  # a listing does without, and it is slow to import

    folder = str(find_tool("pulumi").parent)
    if folder not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), folder])
    return PulumiCommand(skip_version_check=True)


@dataclass(frozen=True)
class Engine:
    folder: Path
    environment: Mapping[str, str]

    def run(self, *arguments: str, **environment: str) -> str:
        """Returns standard output. It first repairs what a full disk or a kill has left in a folder backend."""
        from pulumi.automation import CommandError

        url = self.environment.get("PULUMI_BACKEND_URL", "")
        if "--stack" in arguments:
            repair_stacks(url, arguments[arguments.index("--stack") + 1])
        elif arguments[:2] == ("stack", "ls"):
            repair_stacks(url, None)
        try:
            return pulumi_command().run(list(arguments), str(self.folder), {**self.environment, **environment}).stdout
        except CommandError as error:
            failure = classify(str(error), arguments[0])
            raise (name_full_disk(failure, url) if isinstance(failure, DiskFullError) else failure) from None


@contextmanager
def open_engine(environment: Mapping[str, str]) -> Iterator[Engine]:
    make_room_for_workspace(environment.get("PULUMI_BACKEND_URL", ""))
    with scratch.folder(Home.default()) as folder:
        with writing_to(folder.parent):
            (folder / "Pulumi.yaml").write_text(json.dumps({"name": PROJECT, "runtime": "python"}))
            (folder / "__main__.py").write_text(_PROGRAM)
        yield Engine(folder, environment)
