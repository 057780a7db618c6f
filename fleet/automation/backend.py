"""Reads many stacks, without their secrets and without writing anything.

`pulumi stack ls` does not say what a stack holds, and an export costs a process for each stack. So the checkpoints in
a folder or an S3 bucket are read directly. For any other backend or an unknown layout, the Pulumi CLI is used.
"""

import json
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any

from components.pulumi_errors import NoSuchStackError, retry_torn_read
from fleet.automation.backend_files import open_pulumi_folder
from fleet.automation.login import Login
from fleet.automation.pulumi_cli import open_pulumi_cli
from stack_state.backends import PROJECT
from stack_state.snapshot import StackSnapshot
from storage.store import Store
from submission.errors import SlipwayError
from submission.unexpected_errors import to_slipway_error

_CHECKPOINT = re.compile(r"(?:(?P<project>[^/]+)/)?(?P<stack>[^/]+)\.json(?P<compressed>\.gz|\.zst)?")
_READERS = 8


class Backend:
    """A Pulumi backend. Slipway's own stacks have bare names here, and others `organization/project/name`."""

    def __init__(
        self, url: str, log_in: Callable[[], Login], may_be_absent: bool = False, organization: str | None = None
    ) -> None:
        """`may_be_absent` is True for a folder that is created on first use. `organization` applies to Pulumi Cloud."""
        self.organization = organization
        self.url, self._log_in, self._may_be_absent = url, log_in, may_be_absent
        # The stacks that were being updated at the last listing. Only Pulumi Cloud reports this.
        self.busy: set[str] = set()

    def stacks(self, all_projects: bool = False) -> list[str]:
        if (listed := self._list_checkpoints("" if all_projects else f"{PROJECT}/")) is not None:
            return listed
        summaries = self.summaries(all_projects)
        self.busy = {name for name, summary in summaries.items() if summary.get("updateInProgress")}
        return list(summaries)

    def summaries(self, all_projects: bool = False) -> dict[str, dict[str, Any]]:
        """Returns the output of `pulumi stack ls` by name."""
        flags = ["--all"] if all_projects else []
        if self.organization:
            flags += ["--organization", self.organization, "--fully-qualify-stack-names"]
        prefix = self.full_name("").lower()
        found = {}
        for summary in json.loads(self._pulumi("stack", "ls", "--json", *flags)):
            name = summary["name"]
            found[name[len(prefix) :] if name.lower().startswith(prefix) else name] = summary
        return {name: summary for name, summary in found.items() if all_projects or is_slipway_project(name)}

    def full_name(self, stack: str) -> str:
        """Qualifies a name, since Pulumi Cloud would look for a bare one in each user's default organization."""
        return f"{self.organization}/{PROJECT}/{stack}" if self.organization and is_slipway_project(stack) else stack

    def state(self, stack: str, *, show_secrets: bool = False) -> StackSnapshot | None:
        """Returns a stack's snapshot, or None if there is no such stack."""
        if self._files and not show_secrets:
            project, name = (PROJECT, stack) if is_slipway_project(stack) else stack.split("/")[1:]
            with suppress(SlipwayError, ValueError, KeyError, TypeError, AttributeError):
                if data := self._files.get(f"stacks/{project}/{name}.json"):
                    return StackSnapshot(_parse_checkpoint(data))
                if (listed := self._list_checkpoints(f"{project}/")) is not None and stack not in listed:
                    return None
        flags = ["--show-secrets"] if show_secrets else []
        try:
            exported = self._pulumi("stack", "export", "--stack", self.full_name(stack), *flags)
        except NoSuchStackError:
            return None
        return StackSnapshot(json.loads(exported).get("deployment") or {})

    def states(self, stacks: Iterable[str]) -> dict[str, StackSnapshot | SlipwayError]:
        """Reads several stacks. An unreadable one has its error as the value, and one that is gone is left out."""

        def read(stack: str) -> tuple[str, StackSnapshot | SlipwayError | None]:
            try:
                state = self.state(stack)
                _ = state and state.stacks  # parses the state now, so that a damaged one raises here
            except Exception as error:
                return stack, SlipwayError(f"The stack {stack} cannot be read: {to_slipway_error(error)}")
            return stack, state

        with ThreadPoolExecutor(1 if self._files and self.url.startswith("file://") else _READERS) as pool:
            return {stack: state for stack, state in pool.map(read, stacks) if state}

    def _list_checkpoints(self, folder: str) -> list[str] | None:
        """Returns the stacks' names from their files, or None if the Pulumi CLI must be asked."""
        if self._files is None:
            return None
        try:
            keys = [entry.key.removeprefix("stacks/") for entry in self._files.entries(f"stacks/{folder}")]
        except SlipwayError:
            return None
        found = list(filter(None, map(_CHECKPOINT.fullmatch, keys)))
        if any(match["compressed"] or not match["project"] for match in found):
            return None
        return [m["stack"] if m["project"] == PROJECT else f"organization/{m['project']}/{m['stack']}" for m in found]

    @cached_property
    def _files(self) -> Store | None:
        """The backend's `.pulumi` folder, if it is empty or has the layout that this class can read."""
        with suppress(SlipwayError):
            if store := open_pulumi_folder(self.url, self._may_be_absent):
                layout = store.get("meta.yaml")
                if layout.split() == [b"version:", b"1"] if layout else next(store.entries(), None) is None:
                    return store
        return None

    def _pulumi(self, *arguments: str) -> str:
        with open_pulumi_cli(self._log_in().environment) as pulumi_cli:
            return retry_torn_read(lambda: pulumi_cli.run(*arguments))


def is_slipway_project(stack: str) -> bool:
    return "/" not in stack


def _parse_checkpoint(file: bytes) -> dict[str, Any]:
    document = json.loads(file)
    # `pulumi stack import` writes these keys with capitals.
    checkpoint = {key.lower(): value for key, value in document["checkpoint"].items()}
    if document["version"] not in (3, 4) or not checkpoint.keys() <= {"stack", "config", "latest"}:
        raise ValueError("not a checkpoint of a known shape")
    return dict(checkpoint.get("latest") or {})
