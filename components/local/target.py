"""The local target's resources."""

from pulumi import Resource, ResourceOptions

from components.dynamic import declare
from components.local import providers
from components.target import BuildResources, Deployment, EndpointResources, RouteResources
from submission.plan import ArtifactPlan
from targets.processes import LOOPBACK


class LocalResources:
    def __init__(self, deployment: Deployment, _parent: Resource, _claim: Resource) -> None:
        self.deployment = deployment
        self.plan, self.site = deployment.plan, deployment.site
        self._builds: list[Resource] = []

    def build(self, name: str, artifact: ArtifactPlan, parent: Resource, after: list[Resource]) -> BuildResources:
        inputs = {
            "role": artifact.role,
            "digest": artifact.digest,
            "uri": artifact.uri,
            "arguments": artifact.build_arguments(),
            "token": self.deployment.hf_token,
        }
        options = ResourceOptions(parent=parent, depends_on=after)
        build = declare(providers.LocalBuildProvider, f"{name}-build-{artifact.digest}", self.site, inputs, options)
        self._builds.append(build)
        return BuildResources([build], build.result["seconds"])

    def endpoint(self, name: str, parent: Resource, after: list[Resource]) -> EndpointResources:
        revision = self.plan.revision
        inputs = {
            "config": self.plan.predictor.model_dump_json(),
            "artifacts": {artifact.role: artifact.uri for artifact in self.plan.artifacts},
            "api_key": self.deployment.api_key,
        }
        options = ResourceOptions(parent=parent, depends_on=[each for each in after if each not in self._builds])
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

    def _url(self, port: float) -> str:
        return f"http://{LOOPBACK}:{int(port)}{self.plan.predict_path}"
