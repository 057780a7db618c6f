"""The cluster target's resources."""

import json
from typing import Any

import pulumi
from pulumi import CustomResource, Resource, ResourceOptions

from components import progress
from components.dynamic import Dynamic, declare
from components.kubernetes import objects, providers
from components.provider import Provider
from components.target import Built, Deployment, Routed, Served
from storage.manifest import damage
from submission.plan import ArtifactPlan
from submission.serving import API_KEY_VARIABLE
from targets.kubernetes import build, endpoint, rollout, route
from targets.kubernetes.identity import connect
from targets.kubernetes.naming import Manifest, Owner


class KubernetesTarget:
    def __init__(self, deployment: Deployment, parent: Resource, claim: Resource) -> None:
        self.deployment = deployment
        self.plan, self.site = deployment.plan, deployment.site
        self.owner = Owner.of(self.site)
        name, options = self.site.submission_id, ResourceOptions(parent=parent, depends_on=[claim])
        self.provider = objects.provider(f"{name}-cluster", self.site, ResourceOptions(parent=parent))
        self.reservation = declare(providers.Reservation, f"{name}-reservation", self.site, {}, options)

    def build(self, name: str, artifact: ArtifactPlan, parent: Resource, after: list[Resource]) -> Built:
        chain, digest = _Chain(self, parent, after), artifact.digest
        # Once the artifact exists, neither another build image nor another's token is a reason to run the Job again.
        built = damage(self.site.store(artifact.bucket, artifact.prefix)) is None
        token = objects.secret_data({build.TOKEN_VARIABLE: self.deployment.hf_token})
        job = build.job(self.owner, self.plan.platform, artifact)
        chain.dynamic(providers.Part, f"{name}-part-{digest}", part=digest)
        secret = build.token_secret(self.owner, artifact, token)
        chain.object(f"{name}-token-{digest}", secret, ignored=["data"] if built else None)
        chain.object(f"{name}-job-{digest}", job, ignored=["spec"] if built else None)
        inputs = {"role": artifact.role, "uri": artifact.uri, "job": json.dumps(job)}
        done = chain.dynamic(providers.Build, f"{name}-build-{digest}", **inputs)
        return Built(chain.made, done.result["seconds"])

    def endpoint(self, name: str, parent: Resource, after: list[Resource]) -> Served:
        chain, plan, revision = _Chain(self, parent, after), self.plan, self.plan.revision
        self._tell_the_cost()
        chain.dynamic(providers.Part, f"{name}-part-{revision}", part=revision)
        if plan.key_fingerprint:
            key = objects.secret_data({API_KEY_VARIABLE: self.deployment.api_key})
            chain.object(f"{name}-key-{revision}", endpoint.key_secret(self.owner, plan, key))
        uid = chain.identified(f"{name}-service-{revision}", endpoint.inference_service(self.owner, plan))
        ready = chain.dynamic(
            providers.Readiness,
            f"{name}-readiness-{revision}",
            service=self.owner.endpoint_name(plan),
            uid=uid,
            revision=revision,
            recreate=plan.platform.cluster.strategy == "recreate",
            controller_seconds=plan.platform.cluster.deadlines.controller,
        )
        url = route.candidate_url(self.owner, plan)
        if published := route.candidate_objects(self.owner, plan):
            self._publish(chain, f"{name}-{revision}", published, url)
        return Served(chain.made, ready.id.apply(lambda _: url), ready.result["instance"], ready.result["seconds"])

    def route(self, name: str, served: Served, parent: Resource, after: list[Resource]) -> Routed:
        chain, url = _Chain(self, parent, after), route.route_url(self.owner, self.plan)
        switch = self._publish(chain, name, route.route_objects(self.owner, self.plan), url)
        return Routed(chain.made, switch.result.apply(lambda _: url))

    def _publish(self, chain: "_Chain", name: str, manifests: list[Manifest], url: str) -> Dynamic:
        uids = [chain.identified(f"{name}-{each['kind'].lower()}", each) for each in manifests]
        inputs = {"url": url, "revision": self.plan.revision, "seconds": self.plan.platform.route.probe_seconds}
        return chain.dynamic(providers.Switch, f"{name}-switch", uids=uids, **inputs)

    def _tell_the_cost(self) -> None:
        api = connect(self.site)
        if api.get("InferenceService", self.owner.endpoint_name(self.plan)):
            return
        if cost := endpoint.cost_of_update(self.plan, rollout.other_revisions(api, self.owner, self.plan.revision)):
            pulumi.log.info(cost)
            progress.send(progress.Message(kind="note", text=cost))


class _Chain:
    """Declares resources under one parent, each after all those before it.

    Every dependency is named, not only the last: refresh may forget a link, and the order must not go with it.
    """

    def __init__(self, target: KubernetesTarget, parent: Resource, after: list[Resource]) -> None:
        self.target, self.parent, self.after = target, parent, [*after, target.reservation]
        self.made: list[Resource] = []

    def dynamic(self, provider: type[Provider], name: str, **inputs: Any) -> Dynamic:
        resource = declare(provider, name, self.target.site, inputs, self._options())
        self.made.append(resource)
        return resource

    def object(self, name: str, manifest: Manifest, ignored: list[str] | None = None) -> CustomResource:
        options = self._options(provider=self.target.provider, ignore_changes=ignored)
        resource = objects.declare_object(name, manifest, options)
        self.made.append(resource)
        return resource

    def identified(self, name: str, manifest: Manifest) -> pulumi.Output[str]:
        """Declares an object, and gives its uid."""

        def look_up() -> str | None:
            live = connect(self.target.site).get(manifest["kind"], manifest["metadata"]["name"])
            return str(live["metadata"]["uid"]) if live else None

        return objects.uid_of(self.object(name, manifest), look_up)

    def _options(self, **more: Any) -> ResourceOptions:
        return ResourceOptions(parent=self.parent, depends_on=[*self.after, *self.made], **more)
