"""The entry point to all stacks of one platform. Pulumi's backend says what exists, the journal what happened."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from components.progress import INTERRUPTED, Message
from components.pulumi_errors import StackBusyError
from fleet.automation import interrupts
from fleet.automation.backend import Backend
from fleet.automation.login import Login, backend_url, default_organization, log_in
from fleet.automation.pulumi_cli import open_pulumi_cli
from fleet.automation.workspace import Listener, Workspace, ignore_progress
from fleet.listing import Entry, Listing
from stack_state import expiry
from stack_state.backends import backend_fingerprint, has_organizations
from stack_state.events import Event
from stack_state.home import Home
from stack_state.journal import Journal, StackJournal
from stack_state.records import SubmissionRecord, record_key
from stack_state.site import Site
from stack_state.snapshot import StackSnapshot
from stack_state.stacks import SubmissionStack, UnfinishedStack
from submission.errors import RefusedError, SlipwayError, UnknownSubmissionError
from submission.names import PLATFORM_STACK, canonical_id, validate_id
from submission.parsing.validation_messages import closest_match
from submission.reading import read_platform
from targets.hosts import host_for

if TYPE_CHECKING:
    from checks.client import HttpEndpoint


@dataclass(frozen=True)
class Deployed:
    """A submission with a version that has passed its stress check."""

    record: SubmissionRecord
    # The stack's public outputs.
    outputs: dict[str, Any]

    @contextmanager
    def endpoint(self) -> Iterator["HttpEndpoint"]:
        """Yields a client for the submission's permanent URL, through a port-forward if necessary."""
        from checks.client import HttpEndpoint

        record, identifier = self.record, self.record.plan.submission_id
        if record.expired:
            raise expiry.expired_error(identifier)
        if not record.active:
            raise RefusedError(f"{identifier} is inactive. `slipway redeploy {identifier}` starts it again.")
        with host_for(record.site).endpoints.connect(record.site, self.outputs["url"]) as url:
            yield HttpEndpoint(url, record.plan.revision, record.api_key)


class Fleet:
    def __init__(self, platform_file: Path | None) -> None:
        self.platform_file = platform_file
        self.platform = read_platform(platform_file)
        self.home = Home.default()

    @cached_property
    def login(self) -> Login:
        return log_in(self.platform, self.home)

    @cached_property
    def backend(self) -> Backend:
        url = backend_url(self.platform, self.home)
        return Backend(url, lambda: self.login, url == self.home.backend, self.organization)

    @cached_property
    def organization(self) -> str | None:
        """The organization on Pulumi Cloud that holds the stacks. Other backends have none."""
        if not has_organizations(backend_url(self.platform, self.home)):
            return None
        return self.platform.organization or default_organization(self.login)

    @cached_property
    def backend_fingerprint(self) -> str:
        return backend_fingerprint(backend_url(self.platform, self.home), self.organization)

    @cached_property
    def journal(self) -> Journal:
        return Journal.at(Site.for_platform(self.platform))

    @cached_property
    def listing(self) -> Listing:
        return Listing(self.platform, self.backend, self.journal)

    def site(self, identifier: str) -> Site:
        """Returns where a stack is deployed. It omits the cluster's UID, to save a request to the cluster."""
        return Site.for_stack(self.platform, identifier, self.backend_fingerprint)

    def entries(self, listener: Listener = ignore_progress) -> list[Entry]:
        """Lists every submission and channel, the latest change first."""
        return self.listing.all(lambda error: listener(Message(kind="warning", text=str(error))))

    def entry(self, identifier: str) -> Entry | None:
        return self.listing.one(require_valid_id(identifier), self.backend.state(identifier))

    def find_id(self, text: str) -> str:
        """Returns the id that `text` means, which may have capitals or `-` for `_`. An exact match comes first."""
        text = text.lower()
        with suppress(ValueError, SlipwayError):  # the command that follows hits the same error, and reports it
            if not self.backend.state(validate_id(text)):
                for known in (self.journal.ids, self.backend.stacks):
                    if matches := [each for each in known() if canonical_id(each) == canonical_id(text)]:
                        # Only one spelling of an id can have a stack.
                        with_stack = (each for each in matches if self.backend.state(each))
                        return text if text in matches else next(with_stack, matches[0])
        return text

    def require_entry(self, identifier: str) -> Entry:
        if entry := self.entry(identifier):
            return entry
        raise self.unknown_id_error(identifier)

    def stack_journal(self, identifier: str) -> StackJournal:
        return self.journal.stack(identifier, self.backend_fingerprint)

    def events(self, entry: Entry) -> list[Event]:
        return self.journal.stack(entry.status.submission_id, entry.owner_id).events()

    @contextmanager
    def workspace(
        self, identifier: str, listener: Listener = ignore_progress, *, scratch: bool = False
    ) -> Iterator[Workspace]:
        """Opens a workspace for reads and previews. `scratch` gives it an empty backend that needs no credentials."""
        if identifier != PLATFORM_STACK:
            require_valid_id(identifier)
        with open_pulumi_cli(self.login.environment) as pulumi_cli:
            provider, stack = self.login.secrets_provider, self.backend.full_name(identifier)
            if scratch:
                own = {"PULUMI_BACKEND_URL": f"file://{pulumi_cli.folder}", "PULUMI_CONFIG_PASSPHRASE": "scratch"}
                pulumi_cli = replace(pulumi_cli, environment={**pulumi_cli.environment, **own})
                provider, stack = None, identifier
            yield Workspace(pulumi_cli, self.site(identifier), provider, listener, stack)

    @contextmanager
    def locked_workspace(self, identifier: str, listener: Listener = ignore_progress) -> Iterator[Workspace]:
        """Opens a workspace for changes, under a lock that keeps out this machine's other commands until it closes."""
        with self.workspace(identifier, listener) as workspace, self.lock(identifier, listener):
            yield workspace

    @contextmanager
    def lock(self, identifier: str, listener: Listener = ignore_progress) -> Iterator[None]:
        lock = FileLock(self.home.lock(f"{identifier}.command"))
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.5)
            except Timeout:
                listener(Message(kind="progress", stage="waiting", text="another slipway command is working on it"))
                if interrupts.requested.is_set():
                    raise StackBusyError(INTERRUPTED) from None
        try:
            yield
        finally:
            lock.release()

    def state(self, identifier: str) -> StackSnapshot | None:
        """Exports a stack's state, with its secrets shown."""
        with self.workspace(identifier) as workspace:
            return workspace.state()

    def deployed(self, identifier: str) -> Deployed:
        """Returns a submission's record and outputs, and refuses an id that has none."""
        state = self.state(identifier)
        if state and state.record:
            return Deployed(state.record, state.outputs)
        require_not_channel(identifier, state)
        entry = self.require_entry(identifier)
        if entry.foreign_stack and isinstance(entry.stack, SubmissionStack):
            state = self.backend.state(entry.foreign_stack, show_secrets=True) or StackSnapshot({})
            if record := state.record_under(record_key(entry.foreign_stack.rpartition("/")[2], identifier)):
                return Deployed(record, {"submission_id": identifier, "url": entry.stack.url})
        raise self.not_deployed_error(identifier)

    def can_refresh(self, identifier: str, state: StackSnapshot) -> bool:
        """Returns True if the stored connection settings, which a refresh would use, are still the platform's."""
        return state.site is not None and self.site(identifier).has_same_connection(state.site)

    def is_channel(self, name: str) -> bool:
        with suppress(SlipwayError):
            return bool((state := self.backend.state(name)) and state.is_channel)
        return False

    def not_deployed_error(self, identifier: str) -> RefusedError:
        entry = self.entry(identifier)
        if entry is None:
            return self.unknown_id_error(identifier)
        if entry.foreign_stack and not isinstance(entry.stack, UnfinishedStack):
            return foreign_stack_error(identifier, entry.foreign_stack)
        if entry.status.expired:
            return expiry.expired_error(identifier)
        return RefusedError(f"{identifier} is {entry.status.state}, not deployed. See `slipway status {identifier}`.")

    def unknown_id_error(self, identifier: str) -> RefusedError:
        if expiry.was_destroyed(self.stack_journal(identifier)):
            return expiry.expired_error(identifier)
        guess = closest_match(identifier, [known for known in self.journal.ids() if known != identifier])
        hint = f"Did you mean {guess}?" if guess else "`slipway ls` lists them; is --platform right?"
        return UnknownSubmissionError(f"There is no submission {identifier}. {hint}")


def require_managed(identifier: str, state: StackSnapshot | None) -> None:
    if state and not state.is_managed:
        raise RefusedError(
            f"The stack {identifier} is a platform's, or another program's: it holds more than a submission, and "
            "slipway leaves it alone. Choose another submission_id, or use plain `pulumi` on it."
        )


def require_not_channel(identifier: str, state: StackSnapshot | None) -> None:
    if state and state.is_channel:
        raise RefusedError(f"{identifier} is a channel, and this needs a submission. Name a member, or another id.")


def foreign_stack_error(identifier: str, stack: str) -> RefusedError:
    return RefusedError(f"{identifier} is part of the Pulumi stack {stack}. Change it through that program.")


def require_valid_id(identifier: str) -> str:
    try:
        return validate_id(identifier)
    except ValueError as error:
        raise RefusedError(f"{identifier!r:.100} is not a submission id: it {error}.") from None
