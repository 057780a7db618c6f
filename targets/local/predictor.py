"""Runs one revision's predictor as a detached, supervised process."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from stack_state.journal import stack_journal
from stack_state.site import Site
from storage.folder_store import FolderStore
from submission.disk import disk_full_error, mentions_no_space
from submission.errors import DiskFullError, SlipwayError
from submission.settings.serving import (
    API_KEY_VARIABLE,
    CONFIG_VARIABLE,
    FOLLOW_BUILD_VARIABLE,
    PredictorConfig,
    ServingSettings,
)
from submission.spec import Role
from targets import processes
from targets.buckets import s3_environment
from targets.engine_watchdog import kill_if_engine_dies
from targets.http_client import local_status
from targets.local import supervised
from targets.reporter import Reporter

_READY_TIMEOUT_SECONDS = 1800
_EXIT_TIMEOUT_SECONDS = 60

# A predictor's supervisor process and its port.
_Launched = tuple[subprocess.Popen[bytes], int]
_started_early: dict[Path, _Launched] = {}


def _tag(site: Site, revision: str) -> Path:
    return site.folder / "endpoints" / revision / "predictor"


def start_early(site: Site, config: PredictorConfig, artifacts: dict[Role, str], api_key: str | None) -> None:
    """Starts the predictor while the builds run, for `start` to take over. Until then it dies with this process."""
    launched = _launch(site, config, artifacts, api_key, {FOLLOW_BUILD_VARIABLE: "1"})
    _started_early[_tag(site, config.revision)] = launched


def stop_early_predictors(site: Site) -> None:
    """Ends the stack's predictors that are still waiting for a build, so that they fetch nothing more."""
    for tag in [tag for tag in _started_early if tag.is_relative_to(site.folder)]:
        _started_early.pop(tag, None)
        processes.stop(tag, grace=0)


def _launch(
    site: Site, config: PredictorConfig, artifacts: dict[Role, str], api_key: str | None, variables: dict[str, str]
) -> _Launched:
    tag = _tag(site, config.revision)
    processes.stop(tag, grace=0)
    environment = s3_environment(site) | {CONFIG_VARIABLE: config.model_dump_json(), **variables}
    if api_key:
        environment[API_KEY_VARIABLE] = api_key
    options = [word for role, uri in artifacts.items() for word in (f"--{role}", uri)]
    # The socket is bound here and inherited, so nothing can take the port while the predictor starts.
    with processes.listen() as listener:
        options += ["--cache", str(site.folder / "cache"), "--fd", str(listener.fileno())]
        command = [sys.executable, "-m", "serving", *options]
        return supervised.start(tag, command, environment, listener, dies_with_caller=True), listener.getsockname()[1]


def start(
    site: Site, config: PredictorConfig, artifacts: dict[Role, str], api_key: str | None, reporter: Reporter
) -> int:
    """Starts the predictor or takes over an early one, and returns its port once it has generated text."""
    tag = _tag(site, config.revision)
    early = _started_early.pop(tag, None)
    # An early predictor that has exited may have read an artifact that the build has since repaired.
    child, port = early if early and early[0].poll() is None else _launch(site, config, artifacts, api_key, {})
    deadline = time.monotonic() + _READY_TIMEOUT_SECONDS
    with kill_if_engine_dies(tag):
        while not is_ready(port, config.name):
            code = child.poll()
            if code is not None or time.monotonic() > deadline:
                too_slow = f"was not ready after {_READY_TIMEOUT_SECONDS} s"
                outcome = too_slow if code is None else processes.describe_exit(code)
                last_lines = "\n".join(processes.log_tail(tag).splitlines()[-8:])
                text = f"The predictor {outcome}. Its log ends:\n{last_lines}"
                raise disk_full_error(site.folder, text) if mentions_no_space(last_lines) else SlipwayError(text)
            reporter.pause(0.1)
    supervised.enable_restarts(tag)
    return port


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
