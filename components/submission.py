"""The resource graph of one submission, the same on both targets.

Digests are part of the names, so a change makes new resources beside the old, and Pulumi deletes the old only after the
whole update has succeeded. Type tokens and names are a stored format: add an alias when one changes.
"""

from dataclasses import dataclass
from typing import Any

import pulumi
from pulumi import Output, Resource, ResourceOptions

from components import providers
from components.provider import declare
from components.record import Recorded, shown_fields
from components.target import Deployment, Target
from submission.plan import ArtifactPlan


@dataclass(frozen=True)
class SubmissionArgs:
    # What to deploy, and so what the stack will have recorded once it has.
    recorded: Recorded
    hf_token: str | None = None


class Artifact(pulumi.ComponentResource):
    """A prefix, recorded first so that it owns whatever the build leaves, and the build that fills it."""

    def __init__(self, name: str, args: "ArtifactArgs", opts: ResourceOptions | None = None) -> None:
        super().__init__("slipway:index:Artifact", name, None, opts)
        artifact = args.artifact
        prefix = declare(
            providers.Prefix,
            f"{name}-prefix-{artifact.digest}",
            args.deployment.site,
            {"role": artifact.role, "digest": artifact.digest},
            ResourceOptions(parent=self, depends_on=[args.claim]),
        )
        self.built = args.target.build(name, artifact, self, [args.claim, prefix])
        # The prefix is listed too: refresh may forget the build, and the order of deletion must not go with it.
        self.resources: list[Resource] = [prefix, *self.built.resources]
        self.register_outputs({"uri": artifact.uri})


@dataclass(frozen=True)
class ArtifactArgs:
    deployment: Deployment
    target: Target
    artifact: ArtifactPlan
    claim: Resource


@dataclass(frozen=True)
class EndpointArgs:
    target: Target
    after: list[Resource]


class Endpoint(pulumi.ComponentResource):
    """The predictor of each revision: one, or two during an update."""

    def __init__(self, name: str, args: EndpointArgs, opts: ResourceOptions | None = None) -> None:
        super().__init__("slipway:index:Endpoint", name, None, opts)
        self.served = args.target.endpoint(name, self, args.after)
        self.register_outputs({})


class Submission(pulumi.ComponentResource):
    outputs: dict[str, Output[Any]]

    def __init__(self, name: str, args: SubmissionArgs, opts: ResourceOptions | None = None) -> None:
        super().__init__("slipway:index:Submission", name, None, opts)
        plan, site = args.recorded.plan, args.recorded.site
        token, key = (Output.secret(value) if value else None for value in (args.hf_token, args.recorded.api_key))
        self._prefix, self._deployment = name, Deployment(plan, site, token, key)
        claim = declare(providers.Claim, f"{name}-claim", site, {}, ResourceOptions(parent=self))
        target = _target(self._deployment, self, claim)

        after: list[Resource] = [claim]
        timings: dict[str, Output[float]] = {}
        for planned in plan.artifacts:
            artifact_args = ArtifactArgs(self._deployment, target, planned, claim)
            artifact = Artifact(f"{name}-{planned.role}", artifact_args, ResourceOptions(parent=self))
            after = [*after, *artifact.resources]
            timings[f"build_{planned.role}"] = artifact.built.seconds

        live: dict[str, Any] = {"url": None, "stress": None}
        if args.recorded.active:
            live, after = self._serve(target, after, timings)

        inputs = {**shown_fields(args.recorded), "url": live["url"]}
        record = declare(providers.Record, f"{name}-record", site, inputs, self._child(after))
        outputs = {
            "submission_id": plan.submission_id,
            "model_uri": plan.model.uri,
            "reward_uri": plan.reward.uri if plan.reward else None,
            "model_commit": plan.model.facts.commit,
            "revision": plan.revision,
            "timings": timings,
            "record": Output.secret(args.recorded.model_dump_json()),
            **live,
        }
        # Each output waits for the record, so that a failed update leaves all of them as they were.
        self.outputs = {key: _once(record.id, value) for key, value in outputs.items()}
        self.register_outputs({})

    def _serve(
        self, target: Target, after: list[Resource], timings: dict[str, Output[float]]
    ) -> tuple[dict[str, Any], list[Resource]]:
        name, plan = self._prefix, self._deployment.plan
        served = Endpoint(f"{name}-endpoint", EndpointArgs(target, after), ResourceOptions(parent=self)).served
        after = [*after, *served.resources]
        inputs = {
            "url": served.url,
            "instance": served.instance,
            "revision": plan.revision,
            "gate": plan.platform.gate.model_dump_json(),
            "params": plan.spec.generation_params.model_dump_json(),
            "api_key": self._deployment.api_key,
        }
        check_name = f"{name}-check-{plan.revision}"
        check = declare(providers.StressCheck, check_name, self._deployment.site, inputs, self._child(after))
        routed = target.route(f"{name}-route", served, self, [*after, check])
        timings.update(endpoint=served.seconds, stress=check.result["seconds"])
        return {"url": routed.url, "stress": check.result["summary"]}, [*after, check, *routed.resources]

    def _child(self, after: list[Resource]) -> ResourceOptions:
        return ResourceOptions(parent=self, depends_on=after)


def _once(ready: Output[Any], value: Any) -> Output[Any]:
    return Output.all(ready, value).apply(lambda both: both[1])


def _target(deployment: Deployment, parent: Resource, claim: Resource) -> Target:
    """The one place where the program chooses. Each target's imports are slow, so only the chosen one is loaded."""
    if deployment.site.target == "kubernetes":
        from components.kubernetes.target import KubernetesTarget

        return KubernetesTarget(deployment, parent, claim)
    from components.local.target import LocalTarget

    return LocalTarget(deployment, parent, claim)
