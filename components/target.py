"""The resources that differ between one machine and a cluster. `components.submission` declares the rest."""

from dataclasses import dataclass
from typing import Any, Protocol

from pulumi import Output, Resource

from stack_state.site import Site
from submission.plan import ArtifactPlan, Plan
from targets.leases.engines import EngineRequest


@dataclass(frozen=True)
class Deployment:
    plan: Plan
    site: Site
    # Both are Pulumi secrets.
    hf_token: Output[str] | None = None
    api_key: Output[str] | None = None


def engine_inputs(site: Site, plan: Plan) -> dict[str, Any]:
    """Returns the inputs of an `EngineUser`."""
    request = EngineRequest.from_plan(site, plan)
    documents = {"engine": request.engine.model_dump_json(), "holder": request.holder.model_dump_json()}
    if request.engine.pool:  # a change of the rule for spares must reach the ledger
        documents["pool"] = request.engine.pool.model_dump_json()
    return documents | {"gpu_cap": plan.platform.capacity.gpus}


@dataclass(frozen=True)
class BuildResources:
    """The resources that must exist before an artifact is used, and must be deleted after its users."""

    resources: list[Resource]
    # How long the build took.
    seconds: Output[float]


@dataclass(frozen=True)
class EngineResources:
    # The first is the stack's lease, which exists before the builds have finished.
    resources: list[Resource]
    seconds: Output[float]


@dataclass(frozen=True)
class EndpointResources:
    resources: list[Resource]
    # This revision's own `:predict` address, known only once it is ready.
    url: Output[str]
    # This changes after a restart, so that the endpoint is checked again.
    instance: Output[str]
    # How long it took to become ready.
    seconds: Output[float]


@dataclass(frozen=True)
class RouteResources:
    resources: list[Resource]
    # The stable `:predict` address, known only once it answers with this revision.
    url: Output[str]


class TargetResources(Protocol):
    """Declares a target's resources. Its constructor takes the deployment, the parent component and the stack's claim.

    In each method, `name` is the prefix of the new resources' names. Each new resource must depend on `after`
    itself, since a component's dependencies do not reach its children. The names of a build and of an endpoint
    must end in its digest or revision.
    """

    def build(self, name: str, artifact: ArtifactPlan, parent: Resource, after: list[Resource]) -> BuildResources:
        """Builds the artifact at `artifact.uri`. The resource that owns that prefix is in `after`."""

    def engine(self, name: str, parent: Resource, after: list[Resource]) -> EngineResources:
        """Leases the plan's engine as soon as the artifacts are leased, and joins or starts it once they are built."""

    def endpoint(self, name: str, parent: Resource, after: list[Resource]) -> EndpointResources:
        """Starts this revision beside any other."""

    def route(self, name: str, candidate: EndpointResources, parent: Resource, after: list[Resource]) -> RouteResources:
        """Points the stable address at `candidate`. The stress check is in `after`."""
