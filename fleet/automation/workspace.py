"""Runs Pulumi's operations on one stack."""

import json
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import yaml

from components import progress
from components.progress import Message, ProgressPipe
from components.pulumi_errors import (
    NoSuchStackError,
    PulumiCrashedError,
    StackBusyError,
    TornStateError,
    retry_torn_read,
)
from fleet.automation import interrupts
from fleet.automation.backend_files import remove_backups
from fleet.automation.checkpoint_repair import StackFiles
from fleet.automation.disk_space import DiskSpace, is_full_store_error
from fleet.automation.pulumi_cli import PulumiCli, pulumi_command
from fleet.automation.stale_updates import is_stale_lock, stop_leftover_work
from stack_state.backends import PROJECT
from stack_state.site import Site
from stack_state.snapshot import StackSnapshot
from submission.disk import raising_disk_full_error
from submission.errors import DiskFullError, SlipwayError, error_with_code
from submission.platform import PLATFORM_VARIABLE
from targets import shared_resources
from targets.engine_watchdog import kill_orphaned_plugins, orphaned_plugins, providers_are_gone
from targets.reporter import SILENT
from targets.stack_resources import RESTORED_VARIABLE

Listener = Callable[[Message], None]
StackConfig = Mapping[str, str | bool | Path | None]

# A teardown waits this long for an update that is running elsewhere.
LOCK_WAIT_SECONDS = 600

_TEARDOWN_TRIES = 3
_FIRST_VERSION_WITH_REMOVE_BACKUPS = "3.188.0"
_UNATTENDED_FLAGS = ("--yes", "--skip-preview", "--suppress-outputs", "--color", "never")


def ignore_progress(_: Message) -> None:
    pass


class Workspace:
    """One stack in a generated Pulumi project. Reading the stack's state replaces `site` with the stored one."""

    def __init__(
        self,
        pulumi_cli: PulumiCli,
        site: Site,
        secrets_provider: str | None,
        listener: Listener,
        stack: str | None = None,
    ) -> None:
        self.pulumi_cli, self.site, self.listener = pulumi_cli, site, listener
        self.name = site.submission_id
        # The name that Pulumi is given. On Pulumi Cloud it includes the organization.
        self._stack = stack or self.name
        # True if `prepare` has created the stack.
        self.is_new = False
        self._secrets_provider = secrets_provider
        self._secrets_settings: dict[str, str] = {}
        self._has_pending_operations = self._needs_second_up = False
        self._settings_file = pulumi_cli.folder / f"Pulumi.{self.name}.yaml"
        self._backend_url = pulumi_cli.environment["PULUMI_BACKEND_URL"]
        self._files = StackFiles.for_stack(self._backend_url, self.name)
        self._space = DiskSpace(self._backend_url, site, pulumi_cli.folder.parent)

    def state(self, show_secrets: bool = True) -> StackSnapshot | None:
        """Exports the state, or returns None if there is no stack. Showing secrets costs a KMS call or a slow hash."""
        flags = ["--show-secrets"] if show_secrets else []
        try:
            exported = retry_torn_read(lambda: self._pulumi("stack", "export", *flags))
        except NoSuchStackError:
            return None
        return self._remember(StackSnapshot(json.loads(exported).get("deployment") or {}))

    def _remember(self, state: StackSnapshot) -> StackSnapshot:
        self.site = state.site or self.site
        self._has_pending_operations = state.has_pending_operations
        self._secrets_settings = state.secrets_settings or self._secrets_settings
        # Before Pulumi 3.135, the state records its secrets provider only with the first update.
        if not (state.has_secrets_provider or self._secrets_settings) and "://" in (self._secrets_provider or ""):
            self._secrets_settings = {"secretsprovider": str(self._secrets_provider)}
        return state

    def prepare(self, known: StackSnapshot | None = None) -> StackSnapshot:
        """Returns the state without secrets, and creates the stack if it is new. `known` saves reading it again."""
        state = self._remember(known) if known else self.state(show_secrets=False)
        if state is None:
            self._create()
        return state or StackSnapshot({})

    def config_for_file(
        self, file: Path, platform_file: Path | None, state: StackSnapshot | None, update_source: bool
    ) -> StackConfig:
        """Returns the config for deploying a file. An inactive stack stays inactive, unless it has expired."""
        active = not (state and state.is_inactive and not state.is_expired)
        return {"submission": file, "platform": platform_file, "updateSource": update_source, "active": active}

    def up(self, config: StackConfig, *, refresh: bool = False, interruptible: bool = True) -> None:
        """Runs `pulumi up`. An update that is not `interruptible` undoes another, so it runs even on a full disk."""
        if interruptible:
            self._space.require_for_update()
        if self._files and self._files.was_restored:
            self.listener(Message(kind="note", text="Its state had been cut short, and was restored from a copy."))
        self._configure(config)
        if self._has_pending_operations:
            self._retry_if_locked(self._clear_pending_operations)
        flags = ("--refresh",) if refresh and not self._has_pending_operations else ()
        self._needs_second_up = False
        self._retry_if_locked(lambda: self._run_change("up", *flags, interruptible=interruptible))
        if self._needs_second_up:
            self._configure({**config, "updateSource": False})
            self._retry_if_locked(lambda: self._run_change("up", interruptible=interruptible))
        if self._files:
            self._files.forget_restore()

    def preview(self, config: StackConfig) -> list[tuple[str, str, str]]:
        """Returns the operation, type and name of each step that would change a custom resource."""
        self._configure(config)
        changes = []
        for step in json.loads(self._run_with_progress("preview", "--json", interruptible=True)).get("steps") or []:
            *_, types, name = step["urn"].split("::")
            kind = types.rpartition("$")[2]
            if step["op"] != "same" and not kind.startswith(("slipway:", "pulumi:")):
                changes.append((step["op"], kind, name))
        return changes

    def destroy(self, wait_seconds: float = LOCK_WAIT_SECONDS) -> None:
        """Destroys the resources and removes the stack. It waits for a teardown that is running elsewhere."""
        self._configure({})
        # Pulumi's flag covers the backends that `self.remove_backups` cannot open.
        version = pulumi_command().version
        can_remove_backups = version and version.compare(_FIRST_VERSION_WITH_REMOVE_BACKUPS) >= 0
        with_backups = ["--remove-backups"] if can_remove_backups else []
        for tries_left in reversed(range(_TEARDOWN_TRIES)):
            try:
                self._retry_if_locked(lambda: self._run_change("destroy", interruptible=False), wait_seconds)
                self._retry_if_locked(lambda: self._pulumi("stack", "rm", "--yes", *with_backups), wait_seconds)
                break
            except SlipwayError as error:
                # Pulumi crashes, or fails to read, when another teardown rewrites or removes the stack under it.
                if self.state(show_secrets=False) is None:
                    break
                is_store_full = is_full_store_error(error)
                is_transient = is_store_full or isinstance(error, PulumiCrashedError | TornStateError)
                if not (is_transient and tries_left) or interrupts.requested.is_set():
                    raise
                if is_store_full:
                    shared_resources.make_room(self.site, SILENT)
        self.remove_backups()

    def remove_backups(self) -> None:
        """Deletes the copies of the state, once the stack is gone."""
        if self._files:
            self._files.remove_copies()
        self._space.remove_unused_reserve()
        try:
            remove_backups(self._backend_url, self.name)
        except SlipwayError as error:
            self.listener(Message(kind="warning", text=f"Backups of its state are left. {error}"))

    def destroy_only(self, urns: Sequence[str] | None) -> None:
        """Destroys these resources, or all of them for None, and keeps the stack."""
        self._configure({})
        targets = [word for urn in urns for word in ("--target", urn, "--target-dependents")] if urns else []
        self._retry_if_locked(lambda: self._run_change("destroy", *targets, interruptible=False))

    def _create(self) -> None:
        self._space.require_for_update()
        provider = ("--secrets-provider", self._secrets_provider) if self._secrets_provider else ()
        self._pulumi("stack", "init", "--no-select", *provider)
        self.is_new = True
        if self._settings_file.exists():
            self._secrets_settings = yaml.safe_load(self._settings_file.read_text()) or {}

    def _clear_pending_operations(self) -> None:
        """Forgets a killed update's pending creates, under Pulumi's lock. Other resources own what they left."""
        stop_leftover_work(self.site)
        self._run_change("refresh", "--clear-pending-creates", interruptible=False)

    def _configure(self, config: StackConfig) -> None:
        values = {f"{PROJECT}:{key}": _config_text(value) for key, value in config.items() if value is not None}
        settings = json.dumps({**self._secrets_settings, "config": values}, ensure_ascii=False)
        with raising_disk_full_error(self.pulumi_cli.folder.parent):
            self._settings_file.write_text(settings)

    def _pulumi(self, *arguments: str, **environment: str) -> str:
        return self.pulumi_cli.run(*arguments, "--stack", self._stack, **environment)

    def _retry_if_locked(self, operation: Callable[[], object], wait_seconds: float = 0) -> None:
        """Runs the operation. It clears the lock of a killed update, and waits for that of a running one."""
        deadline = time.monotonic() + wait_seconds
        while True:
            try:
                operation()
                return
            except StackBusyError as busy:
                if is_stale_lock(busy):
                    stop_leftover_work(self.site)
                    self.listener(Message(kind="note", text="Clearing the lock of an update that was killed."))
                    self._pulumi("cancel", "--yes")
                elif time.monotonic() < deadline and not interrupts.requested.is_set():
                    self.listener(Message(kind="progress", stage="waiting", text="another update holds the stack"))
                    time.sleep(2)
                else:
                    raise

    def _run_change(self, operation: str, *flags: str, interruptible: bool = True) -> str:
        """Runs an operation that changes the stack, and guards its checkpoint against a full disk."""
        self._space.begin()
        self._protect_state()
        try:
            arguments = (operation, *_UNATTENDED_FLAGS, *flags)
            return self._run_with_progress(*arguments, interruptible=interruptible, on_poll=self._protect_state)
        except SlipwayError as error:
            explained = error if interruptible and interrupts.requested.is_set() else self._space.explain(error)
            if self._files and isinstance(explained, DiskFullError):
                self._files.remove_truncated_history()
            raise explained from None
        finally:
            if self._files:
                self._files.drop_copy()

    def _protect_state(self) -> None:
        if self._files:
            self._files.keep_copy()
        self._space.watch()

    def _run_with_progress(
        self, *arguments: str, interruptible: bool, on_poll: Callable[[], None] = lambda: None
    ) -> str:
        """Runs an operation and passes its messages to the listener. It prefers a provider's error to Pulumi's."""
        errors = []
        is_restored = self._files and self._files.was_restored
        with tempfile.TemporaryDirectory(dir=self.pulumi_cli.folder) as folder, ThreadPoolExecutor(1) as pool:
            pipe = ProgressPipe(Path(folder))
            # The config alone chooses the platform file, so the user's variable is cleared.
            variables = {
                progress.PROGRESS_VARIABLE: folder,
                PLATFORM_VARIABLE: "",
                RESTORED_VARIABLE: "1" if is_restored else "",
            }
            running = pool.submit(self._pulumi, *arguments, **variables)
            finished = False
            while not finished:
                finished = bool(wait([running], timeout=0.05).done)
                on_poll()
                if interruptible and interrupts.requested.is_set():
                    pipe.interrupt()
                for message in pipe.receive():
                    if message.kind == "again":
                        self._needs_second_up = True
                    else:
                        self.listener(message)
                    errors += [message] if message.kind == "error" else []
        if running.exception() and orphaned_plugins(self.site.local_home):  # the engine was killed
            providers_are_gone(self.site, wait_seconds=10)  # only to give them time to exit
            kill_orphaned_plugins(self.site.local_home)
        if running.exception() and errors:
            raise error_with_code(errors[0].code, "\n".join(dict.fromkeys(error.text for error in errors)))
        if running.exception() and interruptible and interrupts.requested.is_set():
            raise SlipwayError(progress.INTERRUPTED)
        return running.result()


def _config_text(value: str | bool | Path) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value.absolute()) if isinstance(value, Path) else value
