"""The dynamic providers that both targets share."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from components.progress import stop_if_interrupted
from components.providers.base import Provider, Result
from stack_state import expiry
from stack_state.events import Event
from stack_state.journal import stack_journal
from storage.store import Store, open_store
from submission.errors import CheckFailedError, SlipwayError
from submission.platform import Platform
from submission.settings.gate import Gate
from submission.spec import GenerationParams, Role, Spec
from submission.stored import restore, skip_validation
from targets import capacity, entrants, stack_resources
from targets.buckets import s3_access
from targets.builds import artifact_fingerprint, worst_error_summary
from targets.hosts import host_for
from targets.reporter import Reporter

if TYPE_CHECKING:
    from checks.stress.results import Attempt


class ClaimProvider(Provider):
    """A stack's first resource, and so the last to be deleted. It removes whatever no other resource recorded."""

    kind = "shared:Claim"

    def apply(self) -> Result:
        stack_resources.require_unclaimed(self.site)
        stack_journal(self.site).record_claim()
        return {}

    def remove(self, result: Result) -> None:
        stack_resources.remove_stack(self.site)


class PrefixProvider(Provider):
    """Owns one artifact's objects and unfinished uploads and, on one machine, its build process and cached copy."""

    kind = "shared:Prefix"

    role: Role
    digest: str

    def apply(self) -> Result:
        stack_resources.claim_prefix(self.site, self.role)
        return {}

    def remove(self, result: Result) -> None:
        stack_resources.remove_artifact(self.site, self.role, self.digest)


class BuildProvider(Provider):
    """Builds an artifact under the stack's own prefix. The result's `objects` is the artifact's fingerprint."""

    role: Role
    uri: str

    @property
    def stage(self) -> str:
        return f"build {self.role}"

    def apply(self) -> Result:
        stack_resources.claim_prefix(self.site, self.role)  # again, since a rebuild can come long after the first claim
        self._build(self)
        return {"objects": artifact_fingerprint(self._store())}

    def journal_data(self) -> Result:
        return worst_error_summary(self._store())

    def exists(self, result: Result) -> bool:
        return bool(result["objects"] == artifact_fingerprint(self._store()))

    def _build(self, reporter: Reporter) -> None:
        raise NotImplementedError

    def _store(self) -> Store:
        return open_store(self.uri, s3_access(self.site))


class StressCheckProvider(Provider):
    kind = "shared:StressCheck"
    stage: ClassVar = "stress check"
    watched_inputs: ClassVar = ("gate", "instance")
    transient_inputs: ClassVar = ("api_key",)

    url: str
    revision: str
    gate: Annotated[Gate, skip_validation(Gate)]
    params: Annotated[GenerationParams, skip_validation(GenerationParams)]
    api_key: str | None = None
    # The measured quality, in bits per byte, of the version that this revision replaces.
    before: float | None = None

    @classmethod
    def comparable(cls, name: str, value: Any) -> Any:
        return restore(Gate, value) if name == "gate" else value

    def apply(self) -> Result:
        from checks.client import HttpEndpoint
        from checks.stress.runner import run_gate

        journal = stack_journal(self.site)

        def record_attempt(attempt: "Attempt") -> None:
            journal.write(Event(kind="attempt", ok=attempt.passed, data=attempt.model_dump(mode="json")))

        with host_for(self.site).endpoints.connect(self.site, self.url) as url:
            endpoint = HttpEndpoint(url, self.revision, self.api_key)
            verdict = run_gate(
                endpoint, self.gate, self.params, record_attempt, self.report, stop_if_interrupted, self.before
            )
        data = verdict.model_dump(mode="json")
        journal.write(Event(kind="verdict", ok=verdict.passed, text=verdict.text, data=data))
        if not verdict.passed:
            raise CheckFailedError(verdict.text)
        self.report(verdict.conclusion)
        for note in verdict.remarks:
            self.log(note.level, note.text)
        return {"summary": verdict.summary()}


class RecordProvider(Provider):
    """The last resource of an update, which therefore describes what is serving."""

    kind = "shared:Record"
    watched_inputs: ClassVar = ("spec", "commits", "settings", "revision", "active", "url")

    spec: Annotated[Spec, skip_validation(Spec)]
    url: str | None = None

    @classmethod
    def comparable(cls, name: str, value: Any) -> Any:
        if name in ("spec", "settings"):
            return restore(Spec if name == "spec" else Platform, value, without_none=True)
        return value

    def apply(self) -> Result:
        journal = stack_journal(self.site)
        (capacity.confirm if self.url else capacity.release)(self.site)
        expiry.clear_markers(journal)
        journal.record_success(self.url, self.spec)
        self._update_arenas(is_entering=bool(self.url))
        return {}

    def remove(self, result: Result) -> None:
        """Runs first in a `destroy`, and at no other time."""
        host_for(self.site).cleanup.validate_removal(self.site)
        stack_journal(self.site).record_teardown_start()
        self._update_arenas(is_entering=False)

    def _update_arenas(self, is_entering: bool) -> None:
        """Only warns of a failure, since no arena may hold a deployment or a teardown up."""
        name = self.site.submission_id
        try:
            if not is_entering:
                entrants.leave_arenas(self.site)
            elif full := entrants.enter_arenas(self.site):
                self.log("warning", f"{name} waits for a place in the arena of {' and '.join(full)}, which is full.")
        except SlipwayError as error:
            self.log("warning", f"The arenas were not told of {name}; `slipway up` on a channel mends that. {error}")
