"""Runs a shared engine as a detached, supervised process, which whichever stack needs it first starts."""

import json
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock

from stack_state.journal import stack_journal
from stack_state.site import Site
from storage.folder_store import FolderStore
from submission.errors import SlipwayError
from submission.settings.engines import ENGINE_CONFIG_VARIABLE, ENGINE_READY_PATH, ENGINE_TOKEN_VARIABLE, EngineConfig
from submission.settings.serving import FOLLOW_BUILD_VARIABLE
from submission.spec import Role
from targets import processes
from targets.buckets import s3_environment
from targets.http_client import local_status
from targets.local import server, supervised
from targets.reporter import Reporter

_ADDRESS = "address.json"
# A busy engine may answer slowly without being dead.
_HEALTH_TIMEOUT_SECONDS = 30
# An engine has no calls left when it is removed, but vLLM takes a while to exit.
_EXIT_TIMEOUT_SECONDS = 30

# The engines that this process has started and not yet seen ready, by tag.
_started: dict[Path, server.Server] = {}


@dataclass(frozen=True)
class LocalEngine:
    site: Site
    name: str

    @property
    def folder(self) -> Path:
        return self.site.local_home.engines / self.name

    @property
    def address_file(self) -> Path:
        """The file from which predictors read the engine's URL and token, which change whenever it is started anew."""
        return self.folder / _ADDRESS

    @property
    def tag(self) -> Path:
        return self.folder / "engine"

    @property
    def origin(self) -> str | None:
        """The engine's URL while it runs. Afterwards its port may belong to another program."""
        address = FolderStore(self.folder).get(_ADDRESS)
        return str(json.loads(address)["url"]) if address and processes.tagged(self.tag) else None

    def is_ready(self) -> bool:
        return self._status(ENGINE_READY_PATH) == 200

    def start_early(self, config: EngineConfig, artifacts: dict[Role, str]) -> None:
        """Starts the engine while its builds run, unless it is running. Until it is ready it dies with this process."""
        with self._lock():
            if not self.origin:
                self._launch(config, artifacts, {FOLLOW_BUILD_VARIABLE: "1"})

    def start(self, config: EngineConfig, artifacts: dict[Role, str], reporter: Reporter) -> None:
        """Returns once the engine has generated text. It starts the engine unless one is running or loading."""
        deadline, restarts = time.monotonic() + server.READY_TIMEOUT_SECONDS, supervised.restart_count(self.tag)
        own = _started.pop(self.tag, None)
        # An early engine that has exited may have read an artifact that the build has since repaired.
        own = own if own and own.supervisor.poll() is None else None
        while not self.is_ready():
            code = own.supervisor.poll() if own else None
            if code is not None or time.monotonic() > deadline:
                raise server.start_error(f"The engine {self.name}", self.tag, code)
            if not own:
                with self._lock():
                    # One that keeps crashing under its supervisor is started here, so that the cause is reported.
                    if self._status("/healthz") != 200 or supervised.restart_count(self.tag) > restarts + 1:
                        own = self._launch(config, artifacts, {})
            reporter.pause(0.1)
        supervised.enable_restarts(self.tag)
        _started.pop(self.tag, None)

    def stop_if_early(self) -> None:
        """Ends an engine that this process started ahead of its build, and frees the space of its cache."""
        if _started.pop(self.tag, None):
            processes.stop(self.tag, grace=0)
            FolderStore(self.folder / "cache").clear()

    def keep_log(self) -> None:
        """Copies the engine's log into the stack's journal, which outlives it."""
        with suppress(SlipwayError):  # a full disk must not stop the deletions that would make room
            stack_journal(self.site).write_log(f"engine {self.name}", processes.log_tail(self.tag))

    def remove(self) -> None:
        processes.stop(self.folder, grace=_EXIT_TIMEOUT_SECONDS if self._status("/healthz", 2) else 0)
        self.keep_log()
        FolderStore(self.folder).clear()

    def _status(self, path: str, timeout: float = _HEALTH_TIMEOUT_SECONDS) -> int | None:
        origin = self.origin
        return local_status(urlsplit(origin).port or 0, path, timeout) if origin else None

    def _launch(self, config: EngineConfig, artifacts: dict[Role, str], variables: dict[str, str]) -> server.Server:
        files, token = FolderStore(self.site.local_home.make(self.folder)), secrets.token_urlsafe()
        files.delete([_ADDRESS])
        arguments = ["--as-engine", "--cache", str(self.folder / "cache")]
        arguments += [word for role, uri in artifacts.items() for word in (f"--{role}", uri)]
        variables = {ENGINE_CONFIG_VARIABLE: config.model_dump_json(), ENGINE_TOKEN_VARIABLE: token, **variables}
        _started[self.tag] = launched = server.launch(self.tag, arguments, s3_environment(self.site) | variables)
        files.put(
            _ADDRESS, json.dumps({"url": f"http://{processes.LOOPBACK}:{launched.port}", "token": token}).encode()
        )
        return launched

    def _lock(self) -> FileLock:
        return FileLock(self.site.local_home.lock("engines"))


def stop_early_engines(site: Site) -> None:
    for tag in list(_started):
        LocalEngine(site, tag.parent.name).stop_if_early()
