"""Runs the Pulumi CLI in a generated workspace, through the Automation API's `PulumiCommand`.

Its `Stack` class would add three or four CLI calls to each operation, which is most of a no-change update.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pulumi.automation import CommandError, ConcurrentUpdateError, PulumiCommand, StackNotFoundError

from submission.errors import SlipwayError
from targets.local.tools import find_tool

_PROJECT = {"name": "slipway", "runtime": "python"}
_PROGRAM = "from components.program import run\n\nrun()\n"


class NoSuchStackError(SlipwayError):
    pass


class EngineCrashedError(SlipwayError):
    pass


class StackBusyError(SlipwayError):
    """Another update holds the stack, so this one has changed nothing."""


@cache
def pulumi_command() -> PulumiCommand:
    folder = str(find_tool("pulumi").parent)
    if folder not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), folder])
    return PulumiCommand(skip_version_check=True)


@dataclass(frozen=True)
class Engine:
    folder: Path
    environment: Mapping[str, str]

    def run(self, *arguments: str, **environment: str) -> str:
        """Returns standard output."""
        try:
            return pulumi_command().run(list(arguments), str(self.folder), {**self.environment, **environment}).stdout
        except CommandError as error:
            kind = {StackNotFoundError: NoSuchStackError, ConcurrentUpdateError: StackBusyError}.get(type(error))
            if kind is None and re.search(r"^goroutine \d+|^github\.com/spf13/cobra", str(error), re.MULTILINE):
                kind = EngineCrashedError
            raise (kind or SlipwayError)(_cause(str(error), arguments[0])) from None


@contextmanager
def open_engine(environment: Mapping[str, str]) -> Iterator[Engine]:
    with tempfile.TemporaryDirectory(prefix="slipway-", ignore_cleanup_errors=True) as name:
        Path(name, "Pulumi.yaml").write_text(json.dumps(_PROJECT))
        Path(name, "__main__.py").write_text(_PROGRAM)
        yield Engine(Path(name), environment)


def _cause(output: str, command: str) -> str:
    """Pulumi's errors, without the list of resources around them."""
    if "incorrect passphrase" in output:
        return "The stack was made with another passphrase. Set PULUMI_CONFIG_PASSPHRASE to that one."
    errors = re.findall(r"^ *(?:stderr: )?error: (.+(?:\n(?! *(?:error|stderr):).+)*)", output, re.MULTILINE)
    errors += [json.loads(text).removeprefix("error: ") for text in re.findall(r'"message": ("error: .*")', output)]
    useful = [text.strip() for text in dict.fromkeys(errors) if not re.fullmatch(r"\w+ failed\s*", text)]
    return (
        "\n".join(useful)[:4000]
        or f"`pulumi {command}` ended without finishing. Its last words:\n{output[-600:].strip()}"
    )
