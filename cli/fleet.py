"""All the submissions of one platform: its backend says what exists, and its journal what happened."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from cli import interrupts
from cli.engine import StackBusyError, open_engine
from cli.login import Login, log_in
from cli.state import StackState
from cli.workspace import Listener, Workspace
from components.progress import INTERRUPTED, Message
from components.record import Recorded
from storage.journal import Journal
from submission.errors import RefusedError
from submission.names import PLATFORM_STACK, check_id
from submission.problems import near_miss
from submission.reading import read_platform
from targets import stack
from targets.backend import read_whole
from targets.local.home import Home
from targets.site import Site

if TYPE_CHECKING:
    from checks.client import Endpoint


def _ignore(_: Message) -> None:
    pass


class Fleet:
    def __init__(self, platform_file: Path | None) -> None:
        self.platform_file = platform_file
        self.platform = read_platform(platform_file)
        self.home = Home.default()

    @cached_property
    def login(self) -> Login:
        return log_in(self.platform, self.home)

    @cached_property
    def journal(self) -> Journal:
        return Site.of(self.platform, PLATFORM_STACK, backend="").journal()

    def site(self, identifier: str) -> Site:
        """Where a stack of this platform lives, without asking a cluster who it is."""
        return Site.of(self.platform, identifier, self.login.fingerprint)

    def stacks(self) -> dict[str, dict[str, Any]]:
        """The backend's summary of each submission's stack, with its `resourceCount`."""
        with open_engine(self.login.environment) as engine:
            listed = json.loads(read_whole(lambda: engine.run("stack", "ls", "--json")))
        summaries = {summary["name"].rpartition("/")[2]: summary for summary in listed}
        summaries.pop(PLATFORM_STACK, None)
        return summaries

    @contextmanager
    def workspace(self, identifier: str, listener: Listener = _ignore, *, scratch: bool = False) -> Iterator[Workspace]:
        """For reading and previews. With `scratch` it has an empty backend of its own, which needs no credentials."""
        if identifier != PLATFORM_STACK:
            valid_id(identifier)
        with open_engine(self.login.environment) as engine:
            provider = self.login.secrets_provider
            if scratch:
                own = {"PULUMI_BACKEND_URL": f"file://{engine.folder}", "PULUMI_CONFIG_PASSPHRASE": "scratch"}
                engine, provider = replace(engine, environment={**engine.environment, **own}), None
            yield Workspace(engine, self.site(identifier), provider, listener)

    @contextmanager
    def exclusive(self, identifier: str, listener: Listener = _ignore) -> Iterator[Workspace]:
        """For changes. Commands on this machine take turns, so an update and its clean-up are never split."""
        with self.workspace(identifier, listener) as workspace:
            lock = FileLock(self.home.lock(f"{identifier}.command"))
            while not _acquired(lock):
                listener(Message(kind="progress", stage="waiting", text="another slipway command is working on it"))
                if interrupts.requested.is_set():
                    raise StackBusyError(INTERRUPTED)
            try:
                yield workspace
            finally:
                lock.release()

    def state(self, identifier: str) -> StackState | None:
        with self.workspace(identifier) as workspace:
            return workspace.state()

    def deployed(self, identifier: str) -> tuple[Recorded, dict[str, Any]]:
        """The stack's record and outputs. Refuses an id that has none."""
        state = self.state(identifier)
        if state and state.record:
            return state.record, state.outputs
        raise self.not_deployed(identifier)

    @contextmanager
    def endpoint(self, identifier: str) -> Iterator[tuple["Endpoint", Recorded]]:
        """The stack's stable address, in a form that this process can call."""
        from checks.client import Endpoint

        record, outputs = self.deployed(identifier)
        if not record.active:
            raise RefusedError(f"{identifier} is inactive. `slipway redeploy {identifier}` starts it again.")
        with stack.reach(record.site, outputs["url"]) as url:
            yield Endpoint(url, record.plan.revision, record.api_key), record

    def not_deployed(self, identifier: str) -> RefusedError:
        if status := self.journal.status(identifier):
            return RefusedError(f"{identifier} is {status.state}, not deployed. See `slipway status {identifier}`.")
        return self.unknown(identifier)

    def unknown(self, identifier: str) -> RefusedError:
        known = self.journal.ids()
        guess = near_miss(identifier, known)
        hint = f"Did you mean {guess}?" if guess else "`slipway ls` lists them; is --platform right?"
        return RefusedError(f"There is no submission {identifier}. {hint}")


def valid_id(identifier: str) -> str:
    try:
        return check_id(identifier)
    except ValueError as error:
        raise RefusedError(f"{identifier!r:.100} is not a submission id: it {error}.") from None


def _acquired(lock: FileLock) -> bool:
    try:
        lock.acquire(timeout=0.5)
    except Timeout:
        return False
    return True
