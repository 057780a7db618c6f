"""A shared engine on this machine. Whichever stack needs it first starts a server for it, or takes a spare over."""

import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stack_state.journal import stack_journal
from stack_state.site import USAGE_FOLDER, Site
from storage.folder_store import FolderStore
from submission.assignment import Assignment
from submission.errors import CapacityError, SlipwayError
from submission.gpus import GpuNeed
from submission.settings.engines import ENGINE_READY_PATH, EngineConfig
from submission.settings.spares import SparePool
from submission.spec import Role
from submission.usage import USAGE_VARIABLE, UsageSettings
from targets import processes
from targets.buckets import s3_environment
from targets.local import gpu_placement, spares, supervised
from targets.local.engine_server import ADDRESS_FILE, EngineServer, servers_lock
from targets.local.server import READY_TIMEOUT_SECONDS, Server, start_error
from targets.reporter import Reporter

# The engines that this process has started and not yet seen ready, by name.
_started: dict[str, Server] = {}


@dataclass(frozen=True)
class EngineLaunch:
    """What an engine's server is started with."""

    config: EngineConfig
    artifacts: dict[Role, str]
    gpu_need: GpuNeed | None = None
    pool: SparePool | None = None

    def assignment(self) -> Assignment:
        name, artifacts = self.config.name, self.artifacts
        token = secrets.token_urlsafe()
        return Assignment(id=name, model=artifacts["model"], reward=artifacts.get("reward"), engine=name, token=token)


@dataclass(frozen=True)
class LocalEngine:
    site: Site
    name: str

    @property
    def path(self) -> Path:
        """Its server's folder, or a link to that if the server is one of a pool."""
        return self.site.local_home.engines / self.name

    @property
    def address_file(self) -> Path:
        return self.path / ADDRESS_FILE

    @property
    def server(self) -> EngineServer:
        return EngineServer(self.path.resolve())

    def is_ready(self) -> bool:
        return self.server.status(f"{ENGINE_READY_PATH}?engine={self.name}") == 200

    def start_early(self, launch: EngineLaunch) -> None:
        """Starts the engine while its builds run, unless it is running. A new server dies with this process."""
        with servers_lock(self.site.local_home):
            self._take_spare(launch)
            if not self.server.origin:
                self._launch(launch)

    def start(self, launch: EngineLaunch, reporter: Reporter) -> None:
        """Returns once the engine has generated text. It starts the engine unless one is running or loading."""
        with servers_lock(self.site.local_home):
            self._take_spare(launch)
        deadline, restarts = time.monotonic() + READY_TIMEOUT_SECONDS, supervised.restart_count(self.server.tag)
        own = _started.pop(self.name, None)
        # An early engine that has exited may have read an artifact that the build has since repaired.
        own = own if own and own.supervisor.poll() is None else None
        while not self.is_ready():
            code = own.supervisor.poll() if own else None
            if code is not None or time.monotonic() > deadline:
                raise start_error(f"The engine {self.name}", self.server.tag, code)
            if not own:
                with servers_lock(self.site.local_home):
                    # One that keeps crashing under its supervisor is started here, so that the cause is reported.
                    if (
                        self.server.status("/healthz") != 200
                        or supervised.restart_count(self.server.tag) > restarts + 1
                    ):
                        own = self._launch(launch)
            reporter.pause(0.1)
        supervised.enable_restarts(self.server.tag)
        _started.pop(self.name, None)

    def stop_if_early(self) -> None:
        """Ends an engine that this process started ahead of its build, and frees the space of its cache."""
        if _started.pop(self.name, None):
            processes.stop(self.server.tag, grace=0)
            FolderStore(self.server.folder / "cache").clear()

    def keep_as_spare(self, pool: SparePool) -> bool:
        own = self.server
        if not (self.path.is_symlink() and own.status(ENGINE_READY_PATH) == 200 and (assignment := own.assignment)):
            return False
        self._keep_log()
        with servers_lock(self.site.local_home):
            own.assign(_as_spare(assignment, pool))
            supervised.enable_restarts(own.tag)
            self.path.unlink()
        return True

    def remove(self) -> None:
        self.server.stop()
        self._keep_log()
        self.server.files.clear()
        self.path.unlink(missing_ok=True)

    def _keep_log(self) -> None:
        """Copies the engine's log into the stack's journal, which outlives it."""
        with suppress(SlipwayError):  # a full disk must not stop the deletions that would make room
            stack_journal(self.site).write_log(f"engine {self.name}", processes.log_tail(self.server.tag))

    def _take_spare(self, launch: EngineLaunch) -> None:
        """Links an engine of a pool to a spare, or else to the folder of a server that is yet to start."""
        home, pool = self.site.local_home, launch.pool
        if pool and not (self.path.is_symlink() or self.path.exists()):
            spares.remove_dead(home)
            found = next((each.name for each in spares.list_spares(home) if each.can_serve(pool)), secrets.token_hex(6))
            home.make(home.engines)
            self.path.symlink_to(Path("..", home.pool.name, found))
        if (assignment := self.server.assignment) and assignment.engine != self.name and self.server.origin:
            with suppress(OSError):  # the log is shown to this engine's submissions, and tells of another's
                processes.log_path(self.server.tag).write_bytes(b"")
            self.server.assign(launch.assignment())

    def _launch(self, launch: EngineLaunch) -> Server:
        _started[self.name] = launched = _launch(self.site, self.server, launch, launch.assignment())
        return launched


def start_spare(site: Site, launch: EngineLaunch, pool: SparePool) -> None:
    """Starts a spare, which warms up on the launch's model."""
    with servers_lock(site.local_home):
        spare = EngineServer(site.local_home.pool / secrets.token_hex(6))
        _launch(site, spare, launch, _as_spare(launch.assignment(), pool))
        supervised.enable_restarts(spare.tag)


def stop_early_engines(site: Site) -> None:
    for name in list(_started):
        LocalEngine(site, name).stop_if_early()


def _launch(site: Site, own: EngineServer, launch: EngineLaunch, assignment: Assignment) -> Server:
    """Starts the server on GPUs that have room. An engine ends spares to get that, and a spare does not."""
    home, config, placement = site.local_home, launch.config, None
    processes.stop(own.tag, grace=0)
    while launch.gpu_need and not placement:
        try:
            placement = gpu_placement.place(home, config, launch.gpu_need)
        except CapacityError:
            if not (assignment.engine and (idle := spares.list_spares(home))):
                raise
            spares.remove_spare(home, idle[0].name)
    home.make(own.folder)
    usage = UsageSettings(folder=str(home.journal / USAGE_FOLDER), gpus=len(placement.indices) if placement else 1)
    variables = s3_environment(site) | {USAGE_VARIABLE: usage.model_dump_json()}
    if not placement:
        return own.launch(config, assignment, variables)
    placement.reserve_for(own)
    return own.launch(placement.apply_to(config), assignment, variables | placement.variables)


def _as_spare(assignment: Assignment, pool: SparePool) -> Assignment:
    expires = time.time() + pool.rule.lifetime_seconds
    return assignment.model_copy(update={"engine": None, "token": "", "pool": pool, "expires": expires})
