"""The local target's dynamic providers."""

import uuid
from contextlib import suppress
from typing import Annotated, ClassVar

from components.providers.base import Provider, Result
from components.providers.shared import BuildProvider
from storage.manifest import MANIFEST
from submission.errors import DiskFullError, SlipwayError
from submission.settings.serving import PredictorConfig
from submission.spec import Role
from submission.stored import restore, skip_validation
from targets import stack_resources
from targets.builds import artifact_fingerprint
from targets.local import build, predictor, route


class LocalBuildProvider(BuildProvider):
    kind = "local:Build"
    transient_inputs: ClassVar = ("token",)

    digest: str
    arguments: list[str]
    token: str | None = None

    def apply(self) -> Result:
        self.report("starting", 0)
        stack_resources.claim_prefix(self.site, self.role)  # again, since a rebuild can come long after the first claim
        try:
            build.run(self.site, self.digest, self.arguments, self.token, self)
        except DiskFullError:
            self._discard()
            raise
        return {"objects": artifact_fingerprint(self._store())}

    def _discard(self) -> None:
        """Frees an unfinished build's space at once. Until then Pulumi may have no room even to record the failure."""
        with suppress(SlipwayError):
            predictor.stop_early_predictors(self.site)
            if self._store().entry(MANIFEST) is None:
                stack_resources.remove_artifact(self.site, self.role, self.digest)


class PredictorProcessProvider(Provider):
    """Owns one revision's folder and process. It starts the process early, while the builds still run."""

    kind = "local:Berth"
    transient_inputs: ClassVar = ("config", "artifacts", "api_key")

    revision: str
    config: str | None = None
    artifacts: dict[Role, str] | None = None
    api_key: str | None = None

    def apply(self) -> Result:
        if self.config and self.artifacts:
            predictor.start_early(self.site, restore(PredictorConfig, self.config), self.artifacts, self.api_key)
        return {}

    def remove(self, result: Result) -> None:
        predictor.remove(self.site, self.revision)


class PredictorProvider(Provider):
    """Waits until the revision's predictor is ready, and starts it if its early process has ended."""

    kind = "local:Predictor"
    stage: ClassVar = "endpoint"
    transient_inputs: ClassVar = ("api_key",)

    config: Annotated[PredictorConfig, skip_validation(PredictorConfig)]
    artifacts: dict[Role, str]
    api_key: str | None = None

    def apply(self) -> Result:
        self.report("loading the model")
        port = predictor.start(self.site, self.config, self.artifacts, self.api_key, self)
        return {"port": port, "instance": uuid.uuid4().hex[:12]}

    def exists(self, result: Result) -> bool:
        revision, port = self.config.revision, int(result["port"])
        # A predictor that is loading after a restart is alive, but could not pass a stress check.
        is_back = not predictor.restart_count(self.site, revision) or predictor.is_ready(port, self.config.name)
        return is_back and predictor.is_healthy(self.site, revision, port)

    def refreshed(self, result: Result) -> Result:
        """Changes `instance` after a restart, so that the next `up` runs the stress check again."""
        restarts = predictor.restart_count(self.site, self.config.revision)
        return result | {"instance": f"{result['instance'].partition('+')[0]}+{restarts}"} if restarts else result

    def remove(self, result: Result) -> None:
        predictor.stop(self.site, self.config.revision, self.config.serving)


class LocalRouteProvider(Provider):
    kind = "local:Route"
    watched_inputs: ClassVar = ("upstream",)

    upstream: str

    def apply(self) -> Result:
        return {"port": route.set_upstream(self.site, self.upstream)}

    def exists(self, result: Result) -> bool:
        return route.points_at(self.site, route.origin(self.upstream))

    def remove(self, result: Result) -> None:
        route.stop(self.site)
