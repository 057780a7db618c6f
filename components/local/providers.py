"""The local target's dynamic providers."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, ClassVar

from pydantic import Field

from components.providers.base import Provider, Result
from components.providers.leases import EngineLeaseProvider, EngineStartProvider, EngineUser, SharedBuildProvider
from components.providers.shared import BuildProvider
from storage.manifest import MANIFEST, remove_artifact
from submission.errors import CapacityError, DiskFullError, SlipwayError
from submission.gpus import GpuNeed
from submission.settings.engines import EngineConfig
from submission.settings.serving import PredictorConfig
from submission.spec import Role
from submission.stored import restore, skip_validation
from targets import spares, stack_resources
from targets.local import build, predictor, route
from targets.local.engine import EngineLaunch, LocalEngine, start_spare, stop_early_engines
from targets.reporter import Reporter
from targets.usage import read_engine_state


class LocalBuildProvider(BuildProvider):
    kind = "local:Build"
    transient_inputs: ClassVar = ("token",)

    digest: str
    arguments: list[str]
    token: str | None = None

    def _build(self, reporter: Reporter) -> None:
        self._run(self.digest, reporter, lambda: stack_resources.remove_artifact(self.site, self.role, self.digest))

    def _run(self, name: str, reporter: Reporter, discard: Callable[[], None]) -> None:
        reporter.report("starting", 0)
        try:
            build.run(self.site, name, self.arguments, self.token, reporter)
        except DiskFullError:
            # The space is freed at once. Until then Pulumi may have no room even to record the failure.
            with suppress(SlipwayError):
                predictor.stop_early_predictors(self.site)
                stop_early_engines(self.site)
                if self._store().entry(MANIFEST) is None:
                    discard()
            raise


class LocalSharedBuildProvider(SharedBuildProvider, LocalBuildProvider):
    kind = "local:SharedBuild"

    def _build(self, reporter: Reporter) -> None:
        def discard() -> None:
            remove_artifact(self._store())
            stack_resources.reclaim_space(self.site)

        build.stop_shared_builds(self.site, self.digest)
        self._run(build.shared_build_name(self.digest), reporter, discard)


class _LocalEngineUser(EngineUser):
    config: Annotated[EngineConfig, skip_validation(EngineConfig)]
    artifacts: dict[Role, str]
    gpu_need: Annotated[GpuNeed, skip_validation(GpuNeed)] | None = None

    @property
    def launch(self) -> EngineLaunch:
        return EngineLaunch(self.config, self.artifacts, self.gpu_need, self.engine.pool)


class LocalEngineLeaseProvider(EngineLeaseProvider, _LocalEngineUser):
    """Also starts the engine early, while the builds still run."""

    kind = "local:EngineLease"

    def apply(self) -> Result:
        self._take_lease()
        with suppress(CapacityError):  # the lease must be recorded, and the engine's own resource reports this
            LocalEngine(self.site, self.engine.name).start_early(self.launch)
        return {}


class LocalEngineProvider(EngineStartProvider, _LocalEngineUser):
    """Waits until the engine is ready, and starts it if nothing is running."""

    kind = "local:Engine"

    def apply(self) -> Result:
        self._take_lease()  # again, in case the ledger was lost
        engine = LocalEngine(self.site, self.engine.name)
        self.report(f"joining {engine.name}" if engine.is_ready() else "loading the model")
        self._give_way()
        engine.start(self.launch, self)
        self._state = read_engine_state(str(engine.server.origin))
        spares.top_up(self.site, self.engine.pool, partial(start_spare, self.site, self.launch), self)
        return {}

    def exists(self, result: Result) -> bool:
        return self._holds_lease() and LocalEngine(self.site, self.engine.name).is_ready()


class PredictorProcessProvider(Provider):
    """Owns one revision's folder and process. It starts the process early, while the builds still run."""

    kind = "local:Berth"
    transient_inputs: ClassVar = ("config", "artifacts", "api_key")

    revision: str
    config: str | None = None
    artifacts: dict[str, str] = Field({})
    engine: str | None = None
    api_key: str | None = None

    def apply(self) -> Result:
        if self.config:
            config = restore(PredictorConfig, self.config)
            predictor.start_early(self.site, predictor.Launch(config, self.artifacts, self.engine, self.api_key))
        return {}

    def remove(self, result: Result) -> None:
        predictor.remove(self.site, self.revision)


class PredictorProvider(Provider):
    """Waits until the revision's predictor is ready, and starts it if its early process has ended."""

    kind = "local:Predictor"
    stage: ClassVar = "endpoint"
    transient_inputs: ClassVar = ("api_key",)

    config: Annotated[PredictorConfig, skip_validation(PredictorConfig)]
    artifacts: dict[str, str] = Field({})
    engine: str | None = None
    api_key: str | None = None

    def apply(self) -> Result:
        self.report("starting the predictor" if self.engine else "loading the model")
        port = predictor.start(
            self.site, predictor.Launch(self.config, self.artifacts, self.engine, self.api_key), self
        )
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
