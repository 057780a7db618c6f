"""The resource graph of one submission, the same on both targets.

Digests are part of the names, so a change makes new resources beside the old, and Pulumi deletes the old only after the
whole update has succeeded. Type tokens and names are a stored format: add an alias when one changes.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import pulumi
from pulumi import Output, Resource, ResourceOptions

from components.args import SubmissionArgs
from components.dynamic import declare, wait_for
from components.planning import api_keys
from components.planning.preparation import hub_token, prepare
from components.providers import shared
from components.providers.leases import ArtifactLeaseProvider
from components.runtime import without_traceback
from components.target import Deployment, TargetResources
from stack_state.records import record_inputs, record_key
from submission.errors import RefusedError
from submission.plan import ArtifactPlan

__all__ = ["Submission", "SubmissionArgs"]

# The ids that each stack of this process has declared.
_declared: WeakKeyDictionary[Resource, set[str]] = WeakKeyDictionary()


class ArtifactComponent(pulumi.ComponentResource):
    """One artifact: its lease or prefix, which is recorded first so that it owns what a build leaves, and its build."""

    def __init__(self, name: str, args: "ArtifactArgs", opts: ResourceOptions | None = None) -> None:
        super().__init__("slipway:index:Artifact", name, None, opts)
        artifact = args.artifact
        provider, word = (ArtifactLeaseProvider, "lease") if artifact.is_shared else (shared.PrefixProvider, "prefix")
        owner = declare(
            provider,
            f"{name}-{word}-{artifact.digest}",
            args.deployment.site,
            {"role": artifact.role, "digest": artifact.digest},
            ResourceOptions(parent=self, depends_on=[args.claim]),
        )
        self.build = args.target.build(name, artifact, self, [args.claim, owner])
        # The owner is listed too: refresh may forget the build, and the order of deletion must not go with it.
        self.resources: list[Resource] = [owner, *self.build.resources]
        self.register_outputs({"uri": artifact.uri})


@dataclass(frozen=True)
class ArtifactArgs:
    deployment: Deployment
    target: TargetResources
    artifact: ArtifactPlan
    claim: Resource


@dataclass(frozen=True)
class EndpointArgs:
    target: TargetResources
    after: list[Resource]


class EndpointComponent(pulumi.ComponentResource):
    """The predictor of the current revision. During an update, the previous one exists beside it."""

    def __init__(self, name: str, args: EndpointArgs, opts: ResourceOptions | None = None) -> None:
        super().__init__("slipway:index:Endpoint", name, None, opts)
        self.endpoint = args.target.endpoint(name, self, args.after)
        self.register_outputs({})


class Submission(pulumi.ComponentResource):
    """A model, quantized into S3, served and checked. No output changes until the whole update has succeeded."""

    submission_id: Output[str]
    # The stable `:predict` address. `url` and `stress` are None while the submission is inactive.
    url: Output[str | None]
    model_uri: Output[str]
    reward_uri: Output[str | None]
    model_commit: Output[str]
    # The model that a LoRA is applied to. Both are None for a whole model.
    base_repo: Output[str | None]
    base_commit: Output[str | None]
    revision: Output[str]
    # The name of the engine that runs the model. None while the submission is inactive, or has no shared engine.
    engine: Output[str | None]
    stress: Output[dict[str, Any] | None]
    timings: Output[dict[str, float]]
    # All of the outputs above by name, and the secret `record`.
    outputs: dict[str, Output[Any]]

    @without_traceback()
    def __init__(self, name: str, args: SubmissionArgs, opts: ResourceOptions | None = None) -> None:
        record = args.recorded or prepare(name, args)
        if args.recorded:
            api_keys.check_finished_plan(record)
        plan, site = record.plan, record.site
        _require_unique_id(plan.submission_id)
        super().__init__("slipway:index:Submission", name, None, opts)
        secrets = (args.hf_token if args.recorded else hub_token(args), record.api_key)
        token, key = (Output.secret(value) if value else None for value in secrets)
        self._prefix, self._deployment = name, Deployment(plan, site, token, key)
        # A component's dependencies do not reach its children, and everything else comes after the claim.
        first = ResourceOptions(parent=self, depends_on=opts.depends_on if opts else None)
        claim = declare(shared.ClaimProvider, f"{name}-claim", site, {}, first)
        target = _target_resources(self._deployment, self, claim)

        after: list[Resource] = [claim]
        timings: dict[str, Output[float]] = {}
        for planned in plan.builds:
            artifact_args = ArtifactArgs(self._deployment, target, planned, claim)
            artifact = ArtifactComponent(f"{name}-{planned.name}", artifact_args, ResourceOptions(parent=self))
            after = [*after, *artifact.resources]
            timings[f"build_{planned.name}"] = artifact.build.seconds

        live: dict[str, Any] = {"url": None, "stress": None}
        if record.active:
            live, after = self._serve(target, after, timings, record.previous_quality)

        engine = plan.engine.name if plan.engine and record.active else None
        inputs = {
            **record_inputs(record),
            "engine": engine,
            "url": live["url"],
            "inactive_since": record.inactive_since,
            "expired": record.expired or None,
        }
        record_resource = declare(shared.RecordProvider, f"{name}-record", site, inputs, self._child_options(after))
        values = {
            "submission_id": plan.submission_id,
            "model_uri": plan.model.uri,
            "reward_uri": plan.reward.uri if plan.reward else None,
            "model_commit": plan.model.facts.commit,
            "revision": plan.revision,
            "timings": timings,
            **live,
        }
        # These are left out where they are None, as in the stacks that earlier releases deployed.
        optional = {
            "base_repo": plan.model.facts.base_repo,
            "base_commit": plan.model.facts.base_commit,
            "engine": engine,
        }
        outputs = {key: wait_for(record_resource.id, value) for key, value in (values | optional).items()}
        vars(self).update(outputs)
        public = {key: output for key, output in outputs.items() if key in values or optional[key]}
        self.register_outputs(public)
        text = public["stress"].apply(lambda summary: record.with_measured_quality(summary).model_dump_json())
        secret: Output[Any] = Output.secret(text)
        self.outputs = public | {"record": secret}
        if not args.recorded:  # the next update starts from this output
            pulumi.export(record_key(pulumi.get_stack(), plan.submission_id), self.outputs["record"])

    def _serve(
        self,
        target: TargetResources,
        after: list[Resource],
        timings: dict[str, Output[float]],
        previous_quality: float | None,
    ) -> tuple[dict[str, Any], list[Resource]]:
        name, plan = self._prefix, self._deployment.plan
        if plan.engine:
            engine = target.engine(f"{name}-engine", self, after)
            after, timings["engine"] = [*after, *engine.resources], engine.seconds
        component = EndpointComponent(f"{name}-endpoint", EndpointArgs(target, after), ResourceOptions(parent=self))
        endpoint = component.endpoint
        after = [*after, *endpoint.resources]
        inputs = {
            "url": endpoint.url,
            "instance": endpoint.instance,
            "revision": plan.revision,
            "gate": plan.platform.gate.model_dump_json(),
            "params": plan.generation_params.model_dump_json(),
            "api_key": self._deployment.api_key,
            "before": previous_quality,
        }
        check_name = f"{name}-check-{plan.revision}"
        check = declare(
            shared.StressCheckProvider, check_name, self._deployment.site, inputs, self._child_options(after)
        )
        route = target.route(f"{name}-route", endpoint, self, [*after, check])
        timings.update(endpoint=endpoint.seconds, stress=check.result["seconds"])
        return {"url": route.url, "stress": check.result["summary"]}, [*after, check, *route.resources]

    def _child_options(self, after: list[Resource]) -> ResourceOptions:
        return ResourceOptions(parent=self, depends_on=after)


def _require_unique_id(identifier: str) -> None:
    root = pulumi.runtime.get_root_resource()
    declared = _declared.setdefault(root, set()) if root else set()
    if identifier in declared:
        raise RefusedError(
            f"Two submissions have the id {identifier}, so each would undo the other. Give each its own."
        )
    declared.add(identifier)


def _target_resources(deployment: Deployment, parent: Resource, claim: Resource) -> TargetResources:
    """Imports only the chosen target, since each one's imports are slow."""
    if deployment.site.target == "kubernetes":
        from components.kubernetes.target import KubernetesResources

        return KubernetesResources(deployment, parent, claim)
    from components.local.target import LocalResources

    return LocalResources(deployment, parent, claim)
