"""The local target's resources."""

from pulumi import Resource, ResourceOptions

from components.dynamic import declare
from components.local import providers
from components.target import (
    BuildResources,
    Deployment,
    EndpointResources,
    EngineResources,
    RouteResources,
    engine_inputs,
)
from submission.plan import ArtifactPlan
from targets.processes import LOOPBACK


class LocalResources:
    def __init__(self, deployment: Deployment, _parent: Resource, _claim: Resource) -> None:
        self.deployment = deployment
        self.plan, self.site = deployment.plan, deployment.site
        # The builds and the engine's start. Processes are started early, without waiting for these.
        self._slow: list[Resource] = []

    def build(self, name: str, artifact: ArtifactPlan, parent: Resource, after: list[Resource]) -> BuildResources:
        inputs = {
            "role": artifact.role,
            "digest": artifact.digest,
            "uri": artifact.uri,
            "arguments": artifact.build_arguments(),
            "token": self.deployment.hf_token,
        }
        options = ResourceOptions(parent=parent, depends_on=after)
        if artifact.is_shared:
            inputs["name"] = artifact.name
        provider = providers.LocalSharedBuildProvider if artifact.is_shared else providers.LocalBuildProvider
        build = declare(provider, f"{name}-build-{artifact.digest}", self.site, inputs, options)
        self._slow.append(build)
        return BuildResources([build], build.result["seconds"])

    def engine(self, name: str, parent: Resource, after: list[Resource]) -> EngineResources:
        engine = self.plan.engine
        assert engine
        artifacts = {artifact.role: artifact.uri for artifact in self.plan.engine_artifacts}
        inputs = engine_inputs(self.site, self.plan) | {
            "config": engine.config.model_dump_json(),
            "artifacts": artifacts,
            "gpu_need": engine.gpu_need and engine.gpu_need.model_dump_json(),
        }
        options = ResourceOptions(parent=parent, depends_on=self._without_slow(after))
        lease = declare(providers.LocalEngineLeaseProvider, f"{name}-lease-{engine.name}", self.site, inputs, options)
        options = ResourceOptions(parent=parent, depends_on=[*after, lease])
        started = declare(providers.LocalEngineProvider, f"{name}-{engine.name}", self.site, inputs, options)
        self._slow.append(started)
        return EngineResources([lease, started], started.result["seconds"])

    def endpoint(self, name: str, parent: Resource, after: list[Resource]) -> EndpointResources:
        revision = self.plan.revision
        inputs = {
            "config": self.plan.predictor.model_dump_json(),
            "artifacts": {each.name: each.uri for each in self.plan.artifacts if each.unmerged or not self.plan.engine},
            "engine": self.plan.engine.name if self.plan.engine else None,
            "api_key": self.deployment.api_key,
        }
        options = ResourceOptions(parent=parent, depends_on=self._without_slow(after))
        early = {"revision": revision, **inputs}
        process = declare(providers.PredictorProcessProvider, f"{name}-berth-{revision}", self.site, early, options)
        options = ResourceOptions(parent=parent, depends_on=[*after, process])
        predictor = declare(providers.PredictorProvider, f"{name}-predictor-{revision}", self.site, inputs, options)
        url = predictor.result["port"].apply(self._url)
        return EndpointResources([process, predictor], url, predictor.result["instance"], predictor.result["seconds"])

    def route(self, name: str, candidate: EndpointResources, parent: Resource, after: list[Resource]) -> RouteResources:
        options = ResourceOptions(parent=parent, depends_on=after)
        route = declare(providers.LocalRouteProvider, name, self.site, {"upstream": candidate.url}, options)
        return RouteResources([route], route.result["port"].apply(self._url))

    def _without_slow(self, resources: list[Resource]) -> list[Resource]:
        return [each for each in resources if each not in self._slow]

    def _url(self, port: float) -> str:
        return f"http://{LOOPBACK}:{int(port)}{self.plan.predict_path}"
