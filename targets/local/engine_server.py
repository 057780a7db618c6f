"""An engine's server: a detached, supervised process, and the folder with its assignment, address and log."""

import json
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock

from stack_state.home import Home
from storage.folder_store import FolderStore
from submission.assignment import ASSIGNMENT_FILE, Assignment
from submission.settings.engines import ENGINE_CONFIG_VARIABLE, EngineConfig
from targets import processes
from targets.http_client import local_status
from targets.local import server

# Predictors read the engine's URL and token from this file. Both change whenever it is started anew.
ADDRESS_FILE = "address.json"
# A busy engine may answer slowly without being dead.
_HEALTH_TIMEOUT_SECONDS = 30
# An engine has no calls left when it is removed, but vLLM takes a while to exit.
_EXIT_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class EngineServer:
    folder: Path

    @property
    def tag(self) -> Path:
        return self.folder / "engine"

    @property
    def files(self) -> FolderStore:
        return FolderStore(self.folder)

    @property
    def origin(self) -> str | None:
        """The server's URL while it runs. Afterwards its port may belong to another program."""
        address = self.files.get(ADDRESS_FILE)
        return str(json.loads(address)["url"]) if address and processes.tagged(self.tag) else None

    @property
    def assignment(self) -> Assignment | None:
        data = self.files.get(ASSIGNMENT_FILE)
        return Assignment.model_validate_json(data) if data else None

    def status(self, path: str, timeout: float = _HEALTH_TIMEOUT_SECONDS) -> int | None:
        origin = self.origin
        return local_status(urlsplit(origin).port or 0, path, timeout) if origin else None

    def launch(self, config: EngineConfig, assignment: Assignment, variables: dict[str, str]) -> server.Server:
        processes.stop(self.tag, grace=0)
        self.files.delete([ADDRESS_FILE])
        self.files.put(ASSIGNMENT_FILE, assignment.model_dump_json().encode())
        arguments = ["--as-engine", str(self.folder / ASSIGNMENT_FILE), "--cache", str(self.folder / "cache")]
        launched = server.launch(self.tag, arguments, variables | {ENGINE_CONFIG_VARIABLE: config.model_dump_json()})
        self._publish(f"http://{processes.LOOPBACK}:{launched.port}", assignment.token)
        return launched

    def assign(self, assignment: Assignment) -> None:
        """Gives the running server something else to do."""
        self._publish(str(self.origin), assignment.token)
        self.files.put(ASSIGNMENT_FILE, assignment.model_dump_json().encode())

    def stop(self) -> None:
        processes.stop(self.folder, grace=_EXIT_TIMEOUT_SECONDS if self.status("/healthz", 2) else 0)

    def _publish(self, url: str, token: str) -> None:
        self.files.put(ADDRESS_FILE, json.dumps({"url": url, "token": token}).encode())


def engine_folders(home: Home) -> set[Path]:
    """Returns the folders of the servers that engines have."""
    return {path.resolve() for path in home.engines.glob("*")}


def servers_lock(home: Home) -> FileLock:
    """Returns the lock under which servers are started, placed on GPUs and taken over."""
    return FileLock(home.lock("engines"), is_singleton=True)
