"""All the submissions of one platform: its backend says what exists, and its journal what happened."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from components.admission import expired_text, own_digest, stays_expired
from components.progress import INTERRUPTED, Message
from components.prose import StackBusyError
from components.record import Recorded, record_key
from fleet import interrupts
from fleet.backend import Backend
from fleet.engine import open_engine
from fleet.listing import Entry, Listing
from fleet.login import Login, backend_url, default_organization, log_in
from fleet.state import StackState
from fleet.workspace import Listener, Workspace, ignore
from storage.journal import Event, Journal
from submission.errors import ExpiredError, RefusedError, SlipwayError, UnknownSubmissionError
from submission.names import PLATFORM_STACK, canonical_id, check_id
from submission.parsing.validation_messages import near_miss
from submission.reading import SubmissionFile, read_platform
from targets.backend import fingerprint, has_organizations
from targets.home import Home
from targets.hosts import host_of
from targets.site import Site

if TYPE_CHECKING:
    from checks.client import Endpoint


@dataclass(frozen=True)
class Deployed:
    """A submission that has a checked version."""

    record: Recorded
    # The stack's public outputs.
    outputs: dict[str, Any]

    @contextmanager
    def endpoint(self) -> Iterator["Endpoint"]:
        """The stable address, in a form that this process can call."""
        from checks.client import Endpoint

        record, identifier = self.record, self.record.plan.submission_id
        if record.expired:
            raise ExpiredError(expired_text(identifier))
        if not record.active:
            raise RefusedError(f"{identifier} is inactive. `slipway redeploy {identifier}` starts it again.")
        with host_of(record.site).reach(record.site, self.outputs["url"]) as url:
            yield Endpoint(url, record.plan.revision, record.api_key)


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
    def fingerprint(self) -> str:
        return fingerprint(backend_url(self.platform, self.home), self.organization)

    @property
    def fingerprints(self) -> list[str]:
        """Every fingerprint that this backend's stacks may carry."""
        return self.listing.fingerprints

    @cached_property
    def journal(self) -> Journal:
        """With the events of every backend that shares it."""
        return Site.shared(self.platform).journal()

    @cached_property
    def own_journal(self) -> Journal:
        """With the events of this backend alone."""
        return Journal(self.journal.store, self.fingerprint)

    @cached_property
    def listing(self) -> Listing:
        return Listing(self.platform, self.backend, self.journal)

    def site(self, identifier: str) -> Site:
        """Where a stack of this platform lives, without asking a cluster who it is."""
        return Site.of(self.platform, identifier, self.fingerprint)

    def entries(self, listener: Listener = ignore) -> list[Entry]:
        """Every submission, the latest change first."""
        return self.listing.all(lambda error: listener(Message(kind="warning", text=str(error))))

    def entry(self, identifier: str) -> Entry | None:
        return self.listing.one(valid_id(identifier), self.backend.state(identifier))

    def find_id(self, text: str) -> str:
        """The id that a person means by `text`, which may have capitals, or `-` for `_`. An exact match comes first."""
        text = text.lower()
        with suppress(ValueError, SlipwayError):  # the command that follows meets the same fault, and explains it
            if not self.backend.state(check_id(text)):
                for known in (self.journal.ids, self.backend.stacks):
                    if matches := [each for each in known() if canonical_id(each) == canonical_id(text)]:
                        return self._best_match(text, matches)
        return text

    def _best_match(self, text: str, matches: list[str]) -> str:
        """Of two spellings that were both submitted, only one can have a stack."""
        if text in matches:
            return text
        return next((each for each in matches if self.backend.state(each)), matches[0])

    def known(self, identifier: str) -> Entry:
        """Refuses an id of which neither the backend nor the journal knows."""
        if entry := self.entry(identifier):
            return entry
        raise self.unknown(identifier)

    def events(self, entry: Entry) -> list[Event]:
        return Journal(self.journal.store, entry.mark).events(entry.status.submission_id)

    def stacks(self) -> dict[str, dict[str, Any]]:
        """Pulumi's own summary of each submission's stack."""
        summaries = self.backend.summaries()
        summaries.pop(PLATFORM_STACK, None)
        return summaries

    @contextmanager
    def workspace(self, identifier: str, listener: Listener = ignore, *, scratch: bool = False) -> Iterator[Workspace]:
        """For reading and previews. With `scratch` it has an empty backend of its own, which needs no credentials."""
        if identifier != PLATFORM_STACK:
            valid_id(identifier)
        with open_engine(self.login.environment) as engine:
            provider, stack = self.login.secrets_provider, self.backend.full_name(identifier)
            if scratch:
                own = {"PULUMI_BACKEND_URL": f"file://{engine.folder}", "PULUMI_CONFIG_PASSPHRASE": "scratch"}
                engine, provider, stack = replace(engine, environment={**engine.environment, **own}), None, identifier
            yield Workspace(engine, self.site(identifier), provider, listener, stack)

    @contextmanager
    def exclusive(self, identifier: str, listener: Listener = ignore) -> Iterator[Workspace]:
        """For changes. Commands on this machine take turns, so an update and its clean-up are never split."""
        with self.workspace(identifier, listener) as workspace:
            lock = FileLock(self.home.lock(f"{identifier}.command"))
            while not lock.is_locked:
                try:
                    lock.acquire(timeout=0.5)
                except Timeout:
                    listener(Message(kind="progress", stage="waiting", text="another slipway command is working on it"))
                    if interrupts.requested.is_set():
                        raise StackBusyError(INTERRUPTED) from None
            try:
                yield workspace
            finally:
                lock.release()

    def state(self, identifier: str) -> StackState | None:
        """With its secrets shown."""
        with self.workspace(identifier) as workspace:
            return workspace.state()

    def deployed(self, identifier: str) -> tuple[Recorded, dict[str, Any]]:
        """The submission's record and outputs. Refuses an id that has none."""
        state = self.state(identifier)
        if state and state.record:
            return state.record, state.outputs
        must_be_no_channel(identifier, state)
        held = self.known(identifier).held
        if held and held.holding.checked:
            state = self.backend.state(held.stack, show_secrets=True) or StackState({})
            if record := state.record_under(record_key(held.stack.rpartition("/")[2], identifier)):
                return record, {"submission_id": identifier, "url": held.holding.checked.url}
        raise self.not_deployed(identifier)

    @contextmanager
    def endpoint(self, identifier: str) -> Iterator[tuple["Endpoint", Recorded]]:
        deployed = Deployed(*self.deployed(identifier))
        with deployed.endpoint() as endpoint:
            yield endpoint, deployed.record

    def is_channel(self, name: str) -> bool:
        with suppress(SlipwayError):
            return bool((state := self.backend.state(name)) and state.is_channel)
        return False

    def has_expired(self, file: SubmissionFile) -> bool:
        """Whether it was destroyed as expired, and its file is as it was then. For one that has no record."""
        identifier = file.submission_id
        marks = self.own_journal.expired_as(identifier)
        return bool(marks) and own_digest(file.spec, identifier, self.platform) in marks

    def gets_no_endpoint(self, entry: Entry | None, file: SubmissionFile) -> bool:
        """Whether an `up` of the file leaves it without one."""
        checked = entry.held.holding.checked if entry and entry.held else None
        if checked is None:
            return self.platform.lifetimes.destroy_inactive is not None and self.has_expired(file)
        if checked.expired and (state := self.state(file.submission_id)) and state.record:
            return stays_expired(state.record, file.spec, self.platform)
        return not checked.url

    def not_deployed(self, identifier: str) -> RefusedError:
        entry = self.entry(identifier)
        if entry is None:
            return self.unknown(identifier)
        if entry.held and entry.held.holding.checked and not entry.held.is_managed:
            return of_another_program(identifier, entry.held.stack)
        if entry.status.expired:
            return ExpiredError(expired_text(identifier))
        return RefusedError(f"{identifier} is {entry.status.state}, not deployed. See `slipway status {identifier}`.")

    def unknown(self, identifier: str) -> RefusedError:
        if self.own_journal.expired_as(identifier):
            return ExpiredError(expired_text(identifier))
        guess = near_miss(identifier, [known for known in self.journal.ids() if known != identifier])
        hint = f"Did you mean {guess}?" if guess else "`slipway ls` lists them; is --platform right?"
        return UnknownSubmissionError(f"There is no submission {identifier}. {hint}")


def must_be_managed(identifier: str, state: StackState | None) -> None:
    if state and not state.is_one_submission:
        raise RefusedError(
            f"The stack {identifier} is a platform's, or another program's: it holds more than a submission, and "
            "slipway leaves it alone. Choose another submission_id, or use plain `pulumi` on it."
        )


def must_be_no_channel(identifier: str, state: StackState | None) -> None:
    if state and state.is_channel:
        raise RefusedError(f"{identifier} is a channel, and this needs a submission. Name a member, or another id.")


def of_another_program(identifier: str, stack: str) -> RefusedError:
    return RefusedError(f"{identifier} is part of the Pulumi stack {stack}. Change it through that program.")


def valid_id(identifier: str) -> str:
    try:
        return check_id(identifier)
    except ValueError as error:
        raise RefusedError(f"{identifier!r:.100} is not a submission id: it {error}.") from None
