"""Runs one revision's predictor as a detached, supervised process."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stack_state.journal import stack_journal
from stack_state.site import Site
from storage.folder_store import FolderStore
from storage.manifest import MANIFEST, read_manifest
from storage.store import open_store
from submission.disk import raising_disk_full_error
from submission.errors import DiskFullError
from submission.settings.serving import (
    API_KEY_VARIABLE,
    CONFIG_VARIABLE,
    FOLLOW_BUILD_VARIABLE,
    PredictorConfig,
    ServingSettings,
)
from targets import processes
from targets.buckets import s3_access, s3_environment
from targets.engine_watchdog import kill_if_engine_dies
from targets.http_client import local_status
from targets.leases.ledger import Holder
from targets.local import server, supervised
from targets.local.engine import LocalEngine
from targets.reporter import Reporter

_EXIT_TIMEOUT_SECONDS = 60

_started_early: dict[Path, server.Server] = {}


@dataclass(frozen=True)
class Launch:
    """What a predictor is started with."""

    config: PredictorConfig
    # The URIs that it reads, by the option that names each: its adapter if it has an engine, and else its models.
    artifacts: dict[str, str]
    engine: str | None
    api_key: str | None


def _tag(site: Site, revision: str) -> Path:
    return site.folder / "endpoints" / revision / "predictor"


def start_early(site: Site, launch: Launch) -> None:
    """Starts the predictor while the builds run, for `start` to take over. Until then it dies with this process."""
    _started_early[_tag(site, launch.config.revision)] = _launch(site, launch, {FOLLOW_BUILD_VARIABLE: "1"})


def stop_early_predictors(site: Site) -> None:
    """Ends the stack's predictors that are still waiting for a build, so that they fetch nothing more."""
    for tag in [tag for tag in _started_early if tag.is_relative_to(site.folder)]:
        _started_early.pop(tag, None)
        processes.stop(tag, grace=0)


def _launch(site: Site, launch: Launch, variables: dict[str, str]) -> server.Server:
    tag = _tag(site, launch.config.revision)
    environment = {CONFIG_VARIABLE: launch.config.model_dump_json(), **variables}
    if launch.api_key:
        environment[API_KEY_VARIABLE] = launch.api_key
    if launch.engine:
        arguments = ["--engine", str(LocalEngine(site, launch.engine).address_file), "--caller", Holder.of(site).key]
        arguments += ["--adapter", str(tag.with_name("adapter"))] if launch.artifacts else []
        return server.launch(tag, arguments, environment)
    arguments = [word for option, uri in launch.artifacts.items() for word in (f"--{option}", uri)]
    return server.launch(tag, [*arguments, "--cache", str(site.folder / "cache")], s3_environment(site) | environment)


def start(site: Site, launch: Launch, reporter: Reporter) -> int:
    """Starts the predictor or takes over an early one, and returns its port once it has generated text."""
    tag = _tag(site, launch.config.revision)
    if uri := launch.artifacts.get("adapter"):
        _download_adapter(site, uri, tag.with_name("adapter"))
    early = _started_early.pop(tag, None)
    # An early predictor that has exited may have read an artifact that the build has since repaired.
    child, port = early if early and early.supervisor.poll() is None else _launch(site, launch, {})
    deadline = time.monotonic() + server.READY_TIMEOUT_SECONDS
    with kill_if_engine_dies(tag):
        while not is_ready(port, launch.config.name):
            if (code := child.poll()) is not None or time.monotonic() > deadline:
                raise server.start_error("The predictor", tag, code)
            reporter.pause(0.05)
    supervised.enable_restarts(tag)
    return port


def _download_adapter(site: Site, uri: str, folder: Path) -> None:
    """Copies the artifact for the predictor, which so needs no S3 client. An early one waits for the manifest."""
    manifest = read_manifest(store := open_store(uri, s3_access(site)))
    with raising_disk_full_error(site.local_home.make(folder)):
        for name in (*(manifest.files if manifest else ()), MANIFEST):
            store.download(name, folder / name)


def is_ready(port: int, name: str) -> bool:
    return local_status(port, f"/v1/models/{name}") == 200


def restart_count(site: Site, revision: str) -> int:
    """Returns how often the supervisor has restarted the predictor since `start`."""
    return supervised.restart_count(_tag(site, revision))


def is_healthy(site: Site, revision: str, port: int) -> bool:
    return bool(processes.tagged(_tag(site, revision))) and local_status(port, "/healthz", timeout=30) == 200


def stop(site: Site, revision: str, serving: ServingSettings) -> None:
    """Stops the predictor, after letting it finish its requests."""
    processes.stop(_tag(site, revision), grace=serving.max_drain_seconds + _EXIT_TIMEOUT_SECONDS)


def remove(site: Site, revision: str) -> None:
    tag = _tag(site, revision)
    processes.stop(tag, grace=2)
    with suppress(DiskFullError):  # a full disk must not stop the deletions that would make room
        stack_journal(site).write_log(f"predictor {revision}", processes.log_tail(tag))
    FolderStore(tag.parent).clear()
