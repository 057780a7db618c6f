"""What differs between one machine and a cluster. `components.submission` declares the rest."""

from dataclasses import dataclass
from typing import Protocol

import pulumi

from submission.plan import ArtifactPlan, Plan
from targets.site import Site


@dataclass(frozen=True)
class Deployment:
    plan: Plan
    site: Site
    # Both are Pulumi secrets.
    hf_token: pulumi.Output[str] | None = None
    api_key: pulumi.Output[str] | None = None


@dataclass(frozen=True)
class Built:
    """What must exist before the artifact is used, and outlive its users."""

    resources: list[pulumi.Resource]
    seconds: pulumi.Output[float]


@dataclass(frozen=True)
class Served:
    resources: list[pulumi.Resource]
    # This revision's own `:predict` address, known only once it is ready.
    url: pulumi.Output[str]
    # Differs after a restart, so that the endpoint is checked again.
    instance: pulumi.Output[str]
    seconds: pulumi.Output[float]


@dataclass(frozen=True)
class Routed:
    resources: list[pulumi.Resource]
    # The stable `:predict` address, known only once it answers with this revision.
    url: pulumi.Output[str]


class Target(Protocol):
    """Built as `Target(deployment, parent, claim)`: what the whole stack needs goes under `parent`, after `claim`.

    In each method `name` starts the names of the new resources, `parent` is theirs, and every one of them must depend
    on `after` itself, since a component's dependencies do not reach its children. The names of a build and of an
    endpoint must end in its digest or revision.
    """

    def build(self, name: str, artifact: ArtifactPlan, parent: pulumi.Resource, after: list[pulumi.Resource]) -> Built:
        """Fills `artifact.uri`, whose owner is in `after`."""

    def endpoint(self, name: str, parent: pulumi.Resource, after: list[pulumi.Resource]) -> Served:
        """Starts this revision beside any other."""

    def route(self, name: str, served: Served, parent: pulumi.Resource, after: list[pulumi.Resource]) -> Routed:
        """Points the stable address at `served`. The passed check is in `after`."""
