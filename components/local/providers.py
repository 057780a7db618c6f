"""The local target's dynamic providers."""

import uuid
from contextlib import suppress
from typing import Annotated, ClassVar

from components.providers.base import Provider, Result
from storage.manifest import MANIFEST
from storage.store import open_store
from submission.errors import DiskFullError, SlipwayError
from submission.settings.serving import PredictorConfig
from submission.spec import Role
from submission.stored import restore, skip_validation
from targets import stack_resources
from targets.buckets import s3_access
from targets.builds import artifact_fingerprint, quantization_error
from targets.local import build, predictor, route


class LocalBuildProvider(Provider):
    kind = "local:Build"
    transient_inputs: ClassVar = ("token",)

    role: Role
    digest: str
    uri: str
    arguments: list[str]
    token: str | None = None

    @property
    def stage(self) -> str:
        return f"build {self.role}"

    def apply(self) -> Result:
        self.report("starting", 0)
        stack_resources.claim_prefix(self.site, self.role)  # a repair can come long after the claim
        try:
            build.run(self.site, self.digest, self.arguments, self.token, self.report, self.pause)
        except DiskFullError:
            self._discard()
            raise
        return {"objects": self._fingerprint()}

    def journal_data(self) -> Result:
        return quantization_error(open_store(self.uri, s3_access(self.site)))

    def exists(self, result: Result) -> bool:
        return bool(result["objects"] == self._fingerprint())

    def _discard(self) -> None:
        """Frees an unfinished build's space at once. Until then Pulumi may have no room even to record the failure."""
        with suppress(SlipwayError):
            predictor.stop_early_predictors(self.site)
            if open_store(self.uri, s3_access(self.site)).entry(MANIFEST) is None:
                stack_resources.remove_artifact(self.site, self.role, self.digest)

    def _fingerprint(self) -> str:
        return artifact_fingerprint(open_store(self.uri, s3_access(self.site)))


class PredictorProcessProvider(Provider):
    """Owns one revision's folder and process. It starts the process while the builds still run."""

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
    transient_inputs: ClassVar = ("api_key",)

    config: Annotated[PredictorConfig, skip_validation(PredictorConfig)]
    artifacts: dict[Role, str]
    api_key: str | None = None

    @property
    def stage(self) -> str:
        return "endpoint"

    def apply(self) -> Result:
        self.report("loading the model")
        port = predictor.start(self.site, self.config, self.artifacts, self.api_key, self.pause)
        return {"port": port, "instance": uuid.uuid4().hex[:12]}

    def exists(self, result: Result) -> bool:
        revision, port = self.config.revision, int(result["port"])
        # A predictor that is loading after a restart is alive, but could not pass a stress check.
        is_back = not predictor.restarts(self.site, revision) or predictor.is_ready(port, self.config.name)
        return is_back and predictor.is_healthy(self.site, revision, port)

    def refreshed(self, result: Result) -> Result:
        """Changes `instance` after a restart, so that the next `up` runs the stress check again."""
        restarts = predictor.restarts(self.site, self.config.revision)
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
        return route.points_at(self.site, self.upstream)

    def remove(self, result: Result) -> None:
        route.stop(self.site)
