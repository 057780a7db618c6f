"""The cluster target's resources."""

import json
from typing import Any

import pulumi
from pulumi import CustomResource, Resource, ResourceOptions

from components.dynamic import DynamicResource, declare
from components.kubernetes import objects, providers
from components.providers.base import Provider
from components.runtime import log
from components.target import (
    BuildResources,
    Deployment,
    EndpointResources,
    EngineResources,
    RouteResources,
    engine_inputs,
)
from storage.manifest import find_damage
from submission.plan import ArtifactPlan
from submission.settings.serving import API_KEY_VARIABLE
from targets.buckets import open_bucket
from targets.kubernetes.client.connection import connect
from targets.kubernetes.manifests import accounts, build, endpoint, engine, route, scaling
from targets.kubernetes.naming import Manifest, Owner, engine_object_name
from targets.kubernetes.rollout import build_jobs, channel_replicas, revisions, route_probes


class KubernetesResources:
    def __init__(self, deployment: Deployment, parent: Resource, claim: Resource) -> None:
        """`claim` is the stack's first resource, whose deletion removes whatever else the stack has left."""
        self.deployment = deployment
        self.site, self.api = deployment.site, connect(deployment.site)
        self.owner, self.claim = Owner.from_site(self.site), claim
        self.plan = scaling.with_bounds(deployment.plan, channel_replicas.replica_bounds(self.api, self.owner))
        name, options = self.site.submission_id, ResourceOptions(parent=parent, depends_on=[claim])
        self.provider = objects.provider(f"{name}-cluster", self.site, ResourceOptions(parent=parent))
        self._builds: list[Resource] = []
        self._engine: Resource | None = None
        # `recreate` has no room for a second engine until it stops the first. Knative gives up on a pod that waits.
        self._starts_early = (
            self.plan.platform.cluster.strategy == "surge" and self.plan.platform.cluster.mode == "standard"
        )
        self.reservation = declare(providers.NameReservationProvider, f"{name}-reservation", self.site, {}, options)

    def build(self, name: str, artifact: ArtifactPlan, parent: Resource, after: list[Resource]) -> BuildResources:
        chain, digest = _ResourceChain(self, parent, after), artifact.digest
        # Once the artifact exists, a new build image or another user's token must not run the Job again.
        built = find_damage(open_bucket(self.site, artifact.bucket, artifact.prefix)) is None
        token = objects.secret_data({build.TOKEN_VARIABLE: self.deployment.hf_token})
        job = build.job(self.owner, self.plan.platform, artifact)
        chain.declare_remover(name, digest)
        secret = build.token_secret(self.owner, artifact, token)
        chain.object(f"{name}-token-{digest}", secret, ignored=["data"] if built else None)
        inputs = {"role": artifact.role, "uri": artifact.uri, "job": json.dumps(job)}
        if artifact.is_shared:  # only the stack that gets the artifact's lock runs its Job
            inputs |= {"digest": digest, "name": artifact.name}
        else:
            # A leftover Job would block the new one. A provider cannot remove it, not knowing whether Pulumi tracks it.
            if not pulumi.runtime.is_dry_run():
                build_jobs.remove_conflicting_job(self.api, job)
            chain.object(f"{name}-job-{digest}", job, ignored=["spec"] if built else None)
        provider = providers.SharedBuildJobProvider if artifact.is_shared else providers.BuildJobProvider
        done = declare(provider, f"{name}-build-{digest}", self.site, inputs, chain.options())
        self._builds += [*chain.resources, done]
        return BuildResources([*chain.resources, done], done.result["seconds"])

    def engine(self, name: str, parent: Resource, after: list[Resource]) -> EngineResources:
        plan, cluster = self.plan, self.plan.platform.cluster
        assert plan.engine
        inputs = engine_inputs(self.site, plan)
        start = {
            "service": json.dumps(engine.inference_service(plan)),
            "assignment": engine.assignment(plan).model_dump_json(),
        }
        early = _ResourceChain(self, parent, [each for each in after if each not in self._builds])
        lease_inputs = inputs | start if self._starts_early else inputs
        lease = early.dynamic(providers.ClusterEngineLeaseProvider, f"{name}-lease-{plan.engine.name}", **lease_inputs)
        self._engine = started = _ResourceChain(self, parent, [*after, lease]).dynamic(
            providers.ClusterEngineProvider,
            f"{name}-{plan.engine.name}",
            **inputs,
            **start,
            recreate=cluster.strategy == "recreate",
            controller_seconds=cluster.deadlines.controller,
        )
        return EngineResources([lease, started], started.result["seconds"])

    def endpoint(self, name: str, parent: Resource, after: list[Resource]) -> EndpointResources:
        # The predictor's pod starts while the engine loads.
        waited_for = [each for each in after if not (self._starts_early and each is self._engine)]
        chain, plan, revision = _ResourceChain(self, parent, waited_for), self.plan, self.plan.revision
        service = self._inference_service()
        chain.declare_remover(name, revision)
        if plan.key_fingerprint:
            key = objects.secret_data({API_KEY_VARIABLE: self.deployment.api_key})
            chain.object(f"{name}-key-{revision}", endpoint.key_secret(self.owner, plan, key))
        uid = chain.object_with_uid(f"{name}-service-{revision}", service)
        for budget in self._disruption_budgets():
            chain.object(f"{name}-budget-{revision}", budget)
        chain.after += [each for each in after if each not in waited_for]
        ready = chain.dynamic(
            providers.ReadinessProvider,
            f"{name}-readiness-{revision}",
            service=self.owner.endpoint_name(plan),
            uid=uid,
            revision=revision,
            recreate=plan.platform.cluster.strategy == "recreate" and not plan.engine,
            controller_seconds=plan.platform.cluster.deadlines.controller,
        )
        url = route.candidate_url(self.owner, plan)
        if manifests := route.candidate_objects(self.owner, plan):
            self._publish(chain, f"{name}-{revision}", manifests, url)
        return EndpointResources(
            chain.resources, ready.id.apply(lambda _: url), ready.result["instance"], ready.result["seconds"]
        )

    def route(self, name: str, candidate: EndpointResources, parent: Resource, after: list[Resource]) -> RouteResources:
        chain, url = _ResourceChain(self, parent, after), route.route_url(self.owner, self.plan)
        switch = self._publish(chain, name, route.route_objects(self.owner, self.plan), url)
        cluster = self.plan.platform.cluster
        if cluster.replicas.effective_max > 1:
            inputs: dict[str, Any] = {
                "instance": candidate.instance,
                "minimum": cluster.replicas.min,
                "settle_seconds": cluster.deadlines.settle,
                "controller_seconds": cluster.deadlines.controller,
            }
            # The engine's resource joins the chain last, so that it and the predictor's run in parallel.
            parallel: list[Resource] = []
            if shared := self.plan.engine:
                own = inputs | {"service": engine_object_name(shared.name), "engine": shared.name}
                parallel.append(
                    declare(providers.ReplicasProvider, f"{name}-engine-replicas", self.site, own, chain.options())
                )
            chain.dynamic(
                providers.ReplicasProvider, f"{name}-replicas", service=self.owner.endpoint_name(self.plan), **inputs
            )
            chain.resources += parallel
        return RouteResources(chain.resources, switch.result.apply(lambda _: url))

    def _publish(self, chain: "_ResourceChain", name: str, manifests: list[Manifest], url: str) -> DynamicResource:
        platform = self.plan.platform
        inputs: dict[str, Any] = {"url": url, "revision": self.plan.revision, "seconds": platform.route.probe_seconds}
        ingress = platform.route.gateway and route_probes.ingress_to_keep(self.api, self.owner, manifests[-1], url)
        if ingress:
            manifests = [*manifests[:-1], route.with_probe_rule(manifests[-1])]
        uids = [chain.object_with_uid(f"{name}-{each['kind'].lower()}", each) for each in manifests]
        if platform.route.gateway:
            http_route = manifests[-1]
            inputs.update(
                http_route=http_route["metadata"]["name"], controller_seconds=platform.cluster.deadlines.controller
            )
            if ingress:
                log("note", f"The Ingress {ingress['metadata']['name']} stays until its host leads to the gateway.")
                chain.object(f"{name}-ingress", ingress)
                inputs["keeps_ingress"] = True
        return chain.dynamic(providers.RouteSwitchProvider, f"{name}-switch", uids=uids, **inputs)

    def _inference_service(self) -> Manifest:
        """Returns the revision's manifest. Under Knative it starts with as many replicas as are serving."""
        plan, service = self.plan, endpoint.inference_service(self.owner, self.plan)
        if live := self.api.get("InferenceService", service["metadata"]["name"]):
            initial = int(live["metadata"].get("annotations", {}).get(scaling.INITIAL_SCALE, 0))
        else:
            serving = revisions.serving_replicas(self.api, self.owner, plan.revision)
            initial = (
                scaling.initial_replicas(plan, serving) if serving > plan.platform.cluster.replicas.initial_count else 0
            )
        if initial and scaling.is_knative(service):
            service["metadata"]["annotations"][scaling.INITIAL_SCALE] = str(initial)
        return service

    def _disruption_budgets(self) -> list[Manifest]:
        budgets = endpoint.disruption_budgets(self.owner, self.plan)
        if budgets and not accounts.covers(self.api, "PodDisruptionBudget"):
            text = "A drain may evict every replica at once, until `slipway platform up` has upgraded the roles."
            log("warning", text)
            return []
        return budgets


class _ResourceChain:
    """Declares resources under one parent, each depending on all those before it.

    Every dependency is listed, because a refresh may forget a resource in the middle, and the order must survive that.
    """

    def __init__(self, target: KubernetesResources, parent: Resource, after: list[Resource]) -> None:
        self.target, self.parent, self.after = target, parent, [*after, target.reservation]
        self.resources: list[Resource] = []
        # Objects are `deleted_with` this resource, which verifies the cluster and deletes them by label. The Kubernetes
        # plugin would delete by name in whichever cluster answers, and after an interrupted update it may run first.
        self._remover = target.claim

    def declare_remover(self, name: str, part: str) -> None:
        """Declares the resource that deletes the objects that follow. `part` is a build digest or a revision."""
        self._remover = self.dynamic(providers.ObjectOwnerProvider, f"{name}-part-{part}", part=part)

    def dynamic(self, provider: type[Provider], name: str, **inputs: Any) -> DynamicResource:
        resource = declare(provider, name, self.target.site, inputs, self.options())
        self.resources.append(resource)
        return resource

    def object(self, name: str, manifest: Manifest, ignored: list[str] | None = None) -> CustomResource:
        options = self.options(provider=self.target.provider, ignore_changes=ignored, deleted_with=self._remover)
        resource = objects.declare_object(name, manifest, options)
        self.resources.append(resource)
        return resource

    def object_with_uid(self, name: str, manifest: Manifest) -> pulumi.Output[str]:
        """Declares an object, and returns its uid. A read-only user's preview gets no uid, so it looks one up."""

        def live_uid() -> str:
            live = self.target.api.get(manifest["kind"], manifest["metadata"]["name"])
            return str(live["metadata"]["uid"]) if live else ""

        metadata: pulumi.Output[dict[str, str]] = self.object(name, manifest).metadata  # type: ignore[attr-defined]
        return metadata.apply(lambda known: known.get("uid") or live_uid())

    def options(self, **more: Any) -> ResourceOptions:
        return ResourceOptions(parent=self.parent, depends_on=[*self.after, *self.resources], **more)
