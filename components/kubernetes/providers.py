"""The cluster target's dynamic providers. Each first makes sure that the kubeconfig leads to the stack's cluster."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar

from pydantic import Json

from components import progress
from components.providers.base import Provider, Result
from components.providers.leases import EngineLeaseProvider, EngineStartProvider, SharedBuildProvider
from components.providers.shared import BuildProvider
from stack_state.journal import stack_journal
from submission.assignment import Assignment
from submission.errors import SlipwayError
from targets import spares
from targets.buckets import s3_access
from targets.kubernetes.client import conditions, ownership
from targets.kubernetes.client.api import Api
from targets.kubernetes.client.connection import connect, connect_unless_gone
from targets.kubernetes.naming import Owner
from targets.kubernetes.rollout import build_jobs, engine_start, engines, revisions, route_probes
from targets.kubernetes.rollout.workloads import CONTROLLER_TIMEOUT_SECONDS, Workload, wait_for_endpoint
from targets.leases.engines import bounds_of, held_by
from targets.reporter import PlainReporter, Reporter

# The engines that this process has created ahead of their builds.
_started_early: set[str] = set()


class _ClusterProvider(Provider):
    @property
    def owner(self) -> Owner:
        return Owner.from_site(self.site)

    def exists(self, result: Result) -> bool:
        connect(self.site)  # raises if the kubeconfig leads to another cluster
        return super().exists(result)

    def remove(self, result: Result) -> None:
        """Checks the cluster's identity. Pulumi deletes this resource before the objects that it waited for."""
        connect_unless_gone(self.site)

    @contextmanager
    def _keeping_log(self, name: str, workload: Workload) -> Iterator[None]:
        """Copies the pods' log into the journal, which outlives them."""
        try:
            yield
        finally:
            with suppress(SlipwayError):
                stack_journal(self.site).write_log(name, workload.log())

    def _start(self, service: Workload, name: str, needs_room: bool, serving: int) -> None:
        """Readies a revision's or an engine's InferenceService to take over from `serving` replicas."""
        # One that was stopped to make room needs room to resume, whatever the strategy.
        needs_room = revisions.resume(service) or needs_room
        if raised := revisions.raise_min_replicas(service, serving):
            self.report(f"starting {raised} replicas, as many as are serving")
        if needs_room and (stopped := revisions.make_room(service.api, self.site, name)):
            self.report(f"stopped {', '.join(stopped)} to make room")
        revisions.restart_failed_pods(service)

    def _bring_back_after(self, api: Api, failed: str) -> None:
        """Resumes what was stopped, under `strategy: recreate`, for a revision or an engine that has been removed."""
        reporter = PlainReporter(lambda text: print(f"bringing the previous version back: {text}", flush=True))
        for service in revisions.stopped_for(api, self.site, failed):
            revisions.resume(service)
            try:
                wait_for_endpoint(service, CONTROLLER_TIMEOUT_SECONDS, reporter)
            except SlipwayError as error:  # the delete has succeeded, and Pulumi must record that
                print(f"The previous version has not come back: {error}", flush=True)


def _is_serving(service: Workload) -> bool:
    found = service.get()
    if found is None or conditions.is_stopped(found):
        return False
    # One ready pod of several still serves, and Kubernetes is replacing the others.
    return any(map(conditions.is_ready, service.pods())) or service.diagnose().state == "done"


class NameReservationProvider(_ClusterProvider):
    """Reserves the stack's name in the namespace. The stack's claim releases it, after everything else."""

    kind = "kubernetes:Reservation"

    def apply(self) -> Result:
        ownership.reserve(connect(self.site), self.owner)
        return {}

    def exists(self, result: Result) -> bool:
        return ownership.is_reserved(connect(self.site), self.owner)


class ObjectOwnerProvider(_ClusterProvider):
    """Owns the objects of one build or one revision, also those that a killed `up` never recorded."""

    kind = "kubernetes:Part"

    # The build's digest, or the revision.
    part: str

    def remove(self, result: Result) -> None:
        if not (api := connect_unless_gone(self.site)):
            return
        ownership.remove_part(api, self.owner, self.part)
        self._bring_back_after(api, self.part)


class BuildJobProvider(_ClusterProvider, BuildProvider):
    """Waits for an artifact's build Job."""

    kind = "kubernetes:Build"

    job: Json[dict[str, Any]]

    def _build(self, reporter: Reporter) -> None:
        job = Workload(connect(self.site), "Job", self.job["metadata"]["name"])
        with self._keeping_log("build", job):
            build_jobs.finish_build(job, self.job, self._store(), reporter)


class SharedBuildJobProvider(_ClusterProvider, SharedBuildProvider):
    """Runs a Job if this stack is the one to build the artifact. The Job is the stack's own, and goes with it."""

    kind = "kubernetes:SharedBuild"

    job: Json[dict[str, Any]]

    def _build(self, reporter: Reporter) -> None:
        job = Workload(connect(self.site), "Job", self.job["metadata"]["name"])
        build_jobs.remove_rival_jobs(job.api, self.job, self.uri)
        build_jobs.remove_failed_job(job)
        build_jobs.remove_conflicting_job(job.api, self.job)
        try:
            with self._keeping_log("build", job):
                build_jobs.finish_build(job, self.job, self._store(), reporter)
        except SlipwayError:
            self._remove_early_engines(job.api)
            raise

    def _remove_early_engines(self, api: Api) -> None:
        """Frees the GPUs that wait for this build alone. A spare that was taken goes back with the lease."""
        with suppress(SlipwayError):
            for name, held in held_by(self.site).items():
                if name in _started_early and len(held.holders) == 1 and not _is_serving(engines.workload(api, name)):
                    engines.remove(api, name)


class ClusterEngineLeaseProvider(_ClusterProvider, EngineLeaseProvider):
    """Also starts the engine early, so that its pod is scheduled, pulled and imported while the builds still run."""

    kind = "kubernetes:EngineLease"
    transient_inputs: ClassVar = ("service", "assignment")

    # None if the engine must wait for the builds.
    service: Json[dict[str, Any]] | None = None
    assignment: Json[Assignment] | None = None

    def apply(self) -> Result:
        api, name = connect(self.site), self.engine.name
        self._take_lease()
        if self.service and self.assignment and not engines.workload(api, name).get():
            _started_early.add(name)
            with suppress(SlipwayError):  # the lease must be recorded, and the engine's own resource tries again
                engines.create_or_update(api, self.service, self.assignment, self.engine.pool)
        # After a failed change of replicas, only the lease is recorded with the new bounds, and so only it goes back.
        engines.resize(api, self.site, name)
        return {}

    def remove(self, result: Result) -> None:
        api = connect_unless_gone(self.site)
        EngineLeaseProvider.remove(self, result)
        if api:
            self._bring_back_after(api, self.engine.name)


class ClusterEngineProvider(_ClusterProvider, EngineStartProvider):
    """Creates the engine's objects unless another stack has, and waits until it is ready."""

    kind = "kubernetes:Engine"
    watched_inputs: ClassVar = ("service",)
    transient_inputs: ClassVar = ("assignment",)

    service: Json[dict[str, Any]]
    assignment: Json[Assignment] | None = None
    recreate: bool
    controller_seconds: float

    def apply(self) -> Result:
        assert self.assignment
        api, name, pool = connect(self.site), self.engine.name, self.engine.pool
        self._take_lease()  # again, in case the ledger was lost
        joins = name not in _started_early and _is_serving(engines.workload(api, name))
        self.report(f"{'joining' if joins else 'starting'} {name}")
        serving = revisions.most_ready_replicas(api, revisions.weight_holders(api, self.site, name))
        assignment = engines.create_or_update(api, self.service, self.assignment, pool, serving)
        engines.resize(api, self.site, name)
        self._give_way()
        workload = engines.workload(api, name)
        self._start(workload, name, self.recreate and not _is_serving(workload), serving)
        with self._keeping_log(f"engine {name}", workload):
            self._state = engine_start.wait_for_engine(workload, assignment, self.controller_seconds, self)
        if self._state and self._state.compiled and not joins:
            engine_start.keep_compiled(workload, assignment, self._state.compiled, s3_access(self.site), self)
        spares.top_up(self.site, pool, partial(engines.start_spare, api, self.service, assignment), self)
        return {}

    def exists(self, result: Result) -> bool:
        api, name = connect(self.site), self.engine.name
        if (held := held_by(self.site).get(name)) is None:
            return False
        return _is_serving(engines.workload(api, name)) and not engines.lacks_budget(api, name, bounds_of(held))


class ReadinessProvider(_ClusterProvider):
    """Waits until a revision's InferenceService is ready."""

    kind = "kubernetes:Readiness"
    stage: ClassVar = "endpoint"
    # A new uid means that the InferenceService was recreated under the same name.
    watched_inputs: ClassVar = ("uid",)

    service: str
    revision: str
    recreate: bool
    # The timeout for KServe's controller to give the InferenceService any status.
    controller_seconds: float

    def apply(self) -> Result:
        service = self._workload()
        self._start(
            service, self.revision, self.recreate, revisions.serving_replicas(service.api, self.owner, self.revision)
        )
        with self._keeping_log("predictor", service):
            wait_for_endpoint(service, self.controller_seconds, self)
        return {"instance": uuid.uuid4().hex[:12]}

    def exists(self, result: Result) -> bool:
        return _is_serving(self._workload())

    def _workload(self) -> Workload:
        return Workload(connect(self.site), "InferenceService", self.service)


class RouteSwitchProvider(_ClusterProvider):
    """Waits until the stable address leads to the new revision, so that the old one can be deleted."""

    kind = "kubernetes:Switch"
    stage: ClassVar = "route"
    watched_inputs: ClassVar = ("url", "revision", "uids")

    url: str
    revision: str
    # The timeout for `url` to lead to the revision.
    seconds: float
    http_route: str | None = None
    controller_seconds: float = CONTROLLER_TIMEOUT_SECONDS
    keeps_ingress: bool = False

    def apply(self) -> Result:
        if self.http_route:
            route_probes.wait_until_accepted(connect(self.site), self.http_route, self.controller_seconds, self)
        route_probes.wait_for_revision(self.site, self.url, self.revision, self.seconds, self)
        if self.keeps_ingress and route_probes.is_served_by_gateway(self.url):
            self.report("the gateway answers, so one more `up` removes the Ingress")
            progress.send(progress.Message(kind="again"))
        return {}


class ReplicasProvider(_ClusterProvider):
    """Restores the InferenceService's own minimum of replicas after the switch, and waits until they are ready."""

    kind = "kubernetes:Replicas"
    stage: ClassVar = "replicas"
    watched_inputs: ClassVar = ("minimum", "instance")

    service: str
    minimum: int
    # Set if the InferenceService is this engine's, whose minimum is the largest of its holders'.
    engine: str | None = None
    settle_seconds: float
    controller_seconds: float

    def apply(self) -> Result:
        api = connect(self.site)
        service = engines.workload(api, self.engine) if self.engine else Workload(api, "InferenceService", self.service)
        shared = held_by(self.site).get(self.engine) if self.engine else None
        revisions.restore_min_replicas(
            service, bounds_of(shared).min if shared else self.minimum, self.settle_seconds, self
        )
        wait_for_endpoint(service, self.controller_seconds, self)
        return {}
