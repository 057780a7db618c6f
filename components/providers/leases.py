"""The dynamic providers of a stack's leases on shared artifacts and engines, and the bases of those that make them."""

from typing import ClassVar

from pydantic import Json, PrivateAttr

from components.providers.base import Provider, Result
from components.providers.shared import BuildProvider
from submission.assignment import EngineState
from submission.spec import Role
from targets import shared_resources, spares, stack_resources
from targets.leases import engines
from targets.leases.artifacts import SharedArtifact
from targets.leases.engines import EngineRequest
from targets.leases.ledger import EngineInfo, Holder


class ArtifactLeaseProvider(Provider):
    """Owns the stack's share of an artifact. It is recorded before the build, and the last release removes it."""

    kind = "lease:ArtifactLease"

    role: Role
    digest: str

    def apply(self) -> Result:
        stack_resources.lease_artifact(SharedArtifact(self.site, self.role, self.digest), self)
        return {}

    def remove(self, result: Result) -> None:
        stack_resources.release_artifact(SharedArtifact(self.site, self.role, self.digest), self)


class SharedBuildProvider(BuildProvider):
    """Builds a shared artifact, unless another stack has built it or is building it."""

    digest: str
    # The artifact's name in progress messages, such as "model" or "adapter".
    name: str

    @property
    def stage(self) -> str:
        return f"build {self.name}"

    @property
    def artifact(self) -> SharedArtifact:
        return SharedArtifact(self.site, self.role, self.digest)

    def apply(self) -> Result:
        stack_resources.lease_artifact(self.artifact, self)  # again, in case the ledger was lost
        if not self.artifact.ensure_built(self._build, self):
            self.report(f"already built: {self.uri}", 1)
        return {}

    def exists(self, result: Result) -> bool:
        return self.artifact.is_intact()


class EngineUser(Provider):
    """The base of the providers that take the stack's lease on an engine."""

    engine: Json[EngineInfo]
    holder: Json[Holder]
    gpu_cap: int | None = None

    def _take_lease(self) -> None:
        shared_resources.take_engine(self.site, EngineRequest(self.engine, self.holder), self.gpu_cap, self)

    def _give_way(self) -> None:
        """Removes the spares that the engine's GPUs have pushed over the cap."""
        spares.trim(self.site, None, self.gpu_cap)

    def _holds_lease(self) -> bool:
        return engines.lease_on(self.site, self.engine.name).held_resource() is not None


class EngineLeaseProvider(EngineUser):
    """Owns the stack's share of an engine. It is recorded before the start, and the last release ends the engine."""

    watched_inputs: ClassVar = ("holder", "pool")

    def apply(self) -> Result:
        self._take_lease()
        return {}

    def remove(self, result: Result) -> None:
        shared_resources.release_engine(self.site, self.engine.name, self)


class EngineStartProvider(EngineUser):
    """The base of the providers that wait until the engine is ready."""

    stage: ClassVar = "engine"

    _state: EngineState | None = PrivateAttr(None)

    def journal_data(self) -> Result:
        return self._state.model_dump(include={"engine", "start", "phases"}) if self._state else {}
