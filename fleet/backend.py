"""Reading many stacks, without their secrets and without writing anything.

Pulumi's own listing does not say what a stack holds, and an export is a process for each. So the checkpoints in
a folder or an S3 bucket are read as the files that they are. Whatever is not plainly that, Pulumi is asked for.
"""

import json
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any

from components.prose import NoSuchStackError, read_whole
from fleet.engine import open_engine
from fleet.layout import pulumi_folder
from fleet.login import Login
from fleet.state import StackState
from storage.store import Store
from submission.errors import SlipwayError
from submission.unexpected_errors import as_error
from targets.backend import PROJECT

_CHECKPOINT = re.compile(r"(?:(?P<project>[^/]+)/)?(?P<stack>[^/]+)\.json(?P<compressed>\.gz|\.zst)?")
_READERS = 8


class Backend:
    """A stack of Slipway's own project goes by its bare name, and any other by `organization/project/name`."""

    def __init__(
        self, url: str, log_in: Callable[[], Login], may_be_absent: bool = False, organization: str | None = None
    ) -> None:
        """`may_be_absent` is for a folder that is made on first use, and `organization` for Pulumi Cloud."""
        self.organization = organization
        self.url, self._log_in, self._may_be_absent = url, log_in, may_be_absent
        # The stacks of which the last listing said that an update is running. Only Pulumi's service says so.
        self.busy: set[str] = set()

    def stacks(self, everywhere: bool = False) -> list[str]:
        """Those of Slipway's own project, unless `everywhere`."""
        if (listed := self._checkpoints("" if everywhere else f"{PROJECT}/")) is not None:
            return listed
        summaries = self.summaries(everywhere)
        self.busy = {name for name, summary in summaries.items() if summary.get("updateInProgress")}
        return list(summaries)

    def summaries(self, everywhere: bool = False) -> dict[str, dict[str, Any]]:
        """Pulumi's own summary of each stack, by name."""
        flags = ["--all"] if everywhere else []
        if self.organization:
            flags += ["--organization", self.organization, "--fully-qualify-stack-names"]
        own = self.full_name("").lower()
        found = {}
        for summary in json.loads(self._pulumi("stack", "ls", "--json", *flags)):
            name = summary["name"]
            found[name[len(own) :] if name.lower().startswith(own) else name] = summary
        return {name: summary for name, summary in found.items() if everywhere or is_own(name)}

    def full_name(self, stack: str) -> str:
        """The name to give Pulumi, which would look for a bare one in each user's own default organization."""
        return f"{self.organization}/{PROJECT}/{stack}" if self.organization and is_own(stack) else stack

    def state(self, stack: str, *, show_secrets: bool = False) -> StackState | None:
        """None where there is no such stack."""
        if self._files and not show_secrets:
            project, name = (PROJECT, stack) if is_own(stack) else stack.split("/")[1:]
            with suppress(SlipwayError, ValueError, KeyError, TypeError, AttributeError):
                if data := self._files.get(f"stacks/{project}/{name}.json"):
                    return StackState(_deployment_in(data))
                if (listed := self._checkpoints(f"{project}/")) is not None and stack not in listed:
                    return None
        flags = ["--show-secrets"] if show_secrets else []
        try:
            exported = self._pulumi("stack", "export", "--stack", self.full_name(stack), *flags)
        except NoSuchStackError:
            return None
        return StackState(json.loads(exported).get("deployment") or {})

    def states(self, stacks: Iterable[str]) -> dict[str, StackState | SlipwayError]:
        """One that cannot be read spoils no other. One that has gone meanwhile is left out."""

        def read(stack: str) -> tuple[str, StackState | SlipwayError | None]:
            try:
                state = self.state(stack)
                _ = state and state.holdings
            except Exception as error:
                return stack, SlipwayError(f"The stack {stack} cannot be read: {as_error(error)}")
            return stack, state

        with ThreadPoolExecutor(1 if self._files and self.url.startswith("file://") else _READERS) as pool:
            return {stack: state for stack, state in pool.map(read, stacks) if state}

    def _checkpoints(self, folder: str) -> list[str] | None:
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
        """Pulumi's own folder, where it is empty or has the layout that is known here."""
        with suppress(SlipwayError):
            if store := pulumi_folder(self.url, self._may_be_absent):
                layout = store.get("meta.yaml")
                if layout.split() == [b"version:", b"1"] if layout else next(store.entries(), None) is None:
                    return store
        return None

    def _pulumi(self, *arguments: str) -> str:
        with open_engine(self._log_in().environment) as engine:
            return read_whole(lambda: engine.run(*arguments))


def is_own(stack: str) -> bool:
    return "/" not in stack


def _deployment_in(file: bytes) -> dict[str, Any]:
    document = json.loads(file)
    # `pulumi stack import` writes these keys with capitals.
    checkpoint = {key.lower(): value for key, value in document["checkpoint"].items()}
    if document["version"] not in (3, 4) or not checkpoint.keys() <= {"stack", "config", "latest"}:
        raise ValueError("not a checkpoint of a known shape")
    return dict(checkpoint.get("latest") or {})
