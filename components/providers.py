"""The dynamic providers that both targets share."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from components.progress import stop_if_interrupted
from components.provider import Provider, Result
from storage.journal import Event
from submission.errors import CheckFailedError, SlipwayError
from submission.platform import Platform
from submission.settings.gate import Gate
from submission.spec import GenerationParams, Role, Spec
from submission.stored import lenient, restore
from targets import capacity, stack
from targets.hosts import host_of

if TYPE_CHECKING:
    from checks.stress import Attempt


class Claim(Provider):
    """The first resource and the last: it owns whatever no other resource got to record."""

    kind = "shared:Claim"

    def apply(self) -> Result:
        stack.claim_stack(self.site)
        self.site.journal().claim(self.site.submission_id)
        return {}

    def remove(self, result: Result) -> None:
        stack.remove_stack(self.site)


class Prefix(Provider):
    """Owns one artifact's objects and unfinished uploads and, on one machine, its build process and cached copy."""

    kind = "shared:Prefix"

    role: Role
    digest: str

    def apply(self) -> Result:
        stack.claim_prefix(self.site, self.role)
        return {}

    def remove(self, result: Result) -> None:
        stack.remove_artifact(self.site, self.role, self.digest)


class StressCheck(Provider):
    kind = "shared:StressCheck"
    watched: ClassVar = ("gate", "instance")
    secrets: ClassVar = ("api_key",)

    url: str
    revision: str
    gate: Annotated[Gate, lenient(Gate)]
    params: Annotated[GenerationParams, lenient(GenerationParams)]
    api_key: str | None = None
    # The bits for each byte of the version that it replaces.
    before: float | None = None

    @property
    def stage(self) -> str:
        return "stress check"

    @classmethod
    def meaning(cls, name: str, value: Any) -> Any:
        return restore(Gate, value) if name == "gate" else value

    def apply(self) -> Result:
        from checks.client import Endpoint
        from checks.stress import run_gate

        journal, identifier = self.site.journal(), self.site.submission_id

        def keep(attempt: "Attempt") -> None:
            journal.write(identifier, Event(kind="attempt", ok=attempt.passed, data=attempt.model_dump(mode="json")))

        with host_of(self.site).reach(self.site, self.url) as url:
            endpoint = Endpoint(url, self.revision, self.api_key)
            verdict = run_gate(endpoint, self.gate, self.params, keep, self.say, stop_if_interrupted, self.before)
        data = verdict.model_dump(mode="json")
        journal.write(identifier, Event(kind="verdict", ok=verdict.passed, text=verdict.text, data=data))
        if not verdict.passed:
            raise CheckFailedError(verdict.text)
        self.say(verdict.text.removesuffix("".join(f"\n{note}" for note in verdict.notes)))
        for kind, _, text in (note.partition(": ") for note in verdict.notes):
            self.tell("warning" if kind == "Warning" else "note", text)
        return {"summary": verdict.summary()}


class Record(Provider):
    """The last resource of an update, so it describes what is serving."""

    kind = "shared:Record"
    watched: ClassVar = ("spec", "commits", "settings", "revision", "active", "url")

    spec: Annotated[Spec, lenient(Spec)]
    url: str | None = None

    @classmethod
    def meaning(cls, name: str, value: Any) -> Any:
        if name in ("spec", "settings"):
            return restore(Spec if name == "spec" else Platform, value, without_none=True)
        return value

    def apply(self) -> Result:
        journal = self.site.journal()
        (capacity.confirm if self.url else capacity.release)(self.site)
        journal.forget_expiry(self.site.submission_id)
        journal.succeed(self.site.submission_id, self.spec, self.url)
        return {}

    def remove(self, result: Result) -> None:
        """Only `destroy` comes here, and it comes here first."""
        host_of(self.site).must_allow_removal(self.site)
        with suppress(SlipwayError):  # a full store must not stop the deletions that would make room
            self.site.journal().begin_teardown(self.site.submission_id)
