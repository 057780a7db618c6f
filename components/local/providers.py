"""The local target's dynamic providers."""

import uuid
from contextlib import suppress
from typing import Annotated, ClassVar

from components.provider import Provider, Result
from storage.manifest import MANIFEST
from storage.store import open_store
from submission.errors import DiskFullError, SlipwayError
from submission.settings.serving import PredictorConfig
from submission.spec import Role
from submission.stored import lenient, restore
from targets import stack
from targets.builds import fingerprint, losses
from targets.local import build, predictor, route


class Build(Provider):
    kind = "local:Build"
    secrets: ClassVar = ("token",)

    role: Role
    digest: str
    uri: str
    arguments: list[str]
    token: str | None = None

    @property
    def stage(self) -> str:
        return f"build {self.role}"

    def apply(self) -> Result:
        self.say("starting", 0)
        stack.claim_prefix(self.site, self.role)  # a repair can come long after the claim
        try:
            build.run(self.site, self.digest, self.arguments, self.token, self.say, self.pause)
        except DiskFullError:
            self._discard()
            raise
        return {"objects": self._objects()}

    def for_the_journal(self) -> Result:
        return losses(open_store(self.uri, self.site.access()))

    def holds(self, result: Result) -> bool:
        return bool(result["objects"] == self._objects())

    def _discard(self) -> None:
        """Frees an unfinished build's space at once. Until then Pulumi may have no room even to record the failure."""
        with suppress(SlipwayError):
            predictor.abandon(self.site)
            if open_store(self.uri, self.site.access()).entry(MANIFEST) is None:
                stack.remove_artifact(self.site, self.role, self.digest)

    def _objects(self) -> str:
        return fingerprint(open_store(self.uri, self.site.access()))


class Berth(Provider):
    """Owns one revision's folder and process. It does not wait for the builds, so the process can load beside them."""

    kind = "local:Berth"
    secrets: ClassVar = ("config", "artifacts", "api_key")

    revision: str
    config: str | None = None
    artifacts: dict[Role, str] | None = None
    api_key: str | None = None

    def apply(self) -> Result:
        if self.config and self.artifacts:
            predictor.begin(self.site, restore(PredictorConfig, self.config), self.artifacts, self.api_key)
        return {}

    def remove(self, result: Result) -> None:
        predictor.remove(self.site, self.revision)


class Predictor(Provider):
    kind = "local:Predictor"
    secrets: ClassVar = ("api_key",)

    config: Annotated[PredictorConfig, lenient(PredictorConfig)]
    artifacts: dict[Role, str]
    api_key: str | None = None

    @property
    def stage(self) -> str:
        return "endpoint"

    def apply(self) -> Result:
        self.say("loading the model")
        port = predictor.start(self.site, self.config, self.artifacts, self.api_key, self.pause)
        return {"port": port, "instance": uuid.uuid4().hex[:12]}

    def holds(self, result: Result) -> bool:
        revision, port = self.config.revision, int(result["port"])
        # One that is loading again is alive, but could not be checked.
        is_back = not predictor.restarts(self.site, revision) or predictor.is_ready(port, self.config.name)
        return is_back and predictor.is_healthy(self.site, revision, port)

    def refreshed(self, result: Result) -> Result:
        """After a restart it is another instance, so the next `up` checks it again."""
        restarts = predictor.restarts(self.site, self.config.revision)
        return result | {"instance": f"{result['instance'].partition('+')[0]}+{restarts}"} if restarts else result

    def remove(self, result: Result) -> None:
        predictor.stop(self.site, self.config.revision, self.config.serving)


class Route(Provider):
    kind = "local:Route"
    watched: ClassVar = ("upstream",)

    upstream: str

    def apply(self) -> Result:
        return {"port": route.point(self.site, self.upstream)}

    def holds(self, result: Result) -> bool:
        return route.points_at(self.site, self.upstream)

    def remove(self, result: Result) -> None:
        route.stop(self.site)
