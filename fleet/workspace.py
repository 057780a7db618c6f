"""Pulumi's operations on one stack."""

import json
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import yaml

from components import progress
from components.progress import Channel, Message
from components.prose import EngineCrashedError, NoSuchStackError, StackBusyError, TornStateError, read_whole
from fleet import interrupts
from fleet.checkpoints import StackFiles
from fleet.engine import Engine, pulumi_command
from fleet.layout import remove_backups
from fleet.recovery import end_leftover_work, holders_are_dead
from fleet.space import DiskSpace
from fleet.state import StackState
from submission.disk import writing_to
from submission.errors import DiskFullError, SlipwayError, error_with_code
from submission.platform import PLATFORM_VARIABLE
from targets.backend import PROJECT
from targets.engine_watch import end_strays, providers_are_gone, stray_plugins
from targets.site import Site
from targets.stack import RESTORED_VARIABLE

Listener = Callable[[Message], None]
Config = Mapping[str, str | bool | Path | None]

# For how many seconds a teardown waits for an update that is running elsewhere.
PATIENCE = 600

_TEARDOWN_TRIES = 3
_REMOVES_BACKUPS = "3.188.0"
_UNATTENDED = ("--yes", "--skip-preview", "--suppress-outputs", "--color", "never")


def ignore(_: Message) -> None:
    """The listener of a caller who wants no progress."""


class Workspace:
    """`site` is where the stack would live if it were new; its state knows better."""

    def __init__(
        self, engine: Engine, site: Site, secrets_provider: str | None, listener: Listener, stack: str | None = None
    ) -> None:
        self.engine, self.site, self.listener = engine, site, listener
        self.name = site.submission_id
        # The name that Pulumi is given. On Pulumi Cloud it includes the organization.
        self._stack = stack or self.name
        # Whether `prepare` has made the stack.
        self.is_new = False
        self._secrets_provider = secrets_provider
        self._secrets_settings: dict[str, str] = {}
        self._has_pending_operations = self._is_asked_again = False
        self._backend_url = engine.environment["PULUMI_BACKEND_URL"]
        self._files = StackFiles.of(self._backend_url, self.name)
        self._space = DiskSpace(self._backend_url, site, engine.folder.parent)

    def state(self, show_secrets: bool = True) -> StackState | None:
        """None where the backend has no such stack. Secrets cost a call to KMS, or a million rounds of hashing."""
        flags = ["--show-secrets"] if show_secrets else []
        try:
            exported = read_whole(lambda: self._pulumi("stack", "export", *flags))
        except NoSuchStackError:
            return None
        return self._learn(StackState(json.loads(exported).get("deployment") or {}))

    def _learn(self, state: StackState) -> StackState:
        self.site = state.site or self.site
        self._has_pending_operations = state.has_pending_operations
        self._secrets_settings = state.secrets_settings or self._secrets_settings
        # Before 3.135 the state learns of its provider only with the first update, which may never have come.
        if not (state.has_secrets_provider or self._secrets_settings) and "://" in (self._secrets_provider or ""):
            self._secrets_settings = {"secretsprovider": str(self._secrets_provider)}
        return state

    def prepare(self, known: StackState | None = None) -> StackState:
        """The stack's state, without secrets. It is created if it is new. `known` is its state, if just read."""
        state = self._learn(known) if known else self.state(show_secrets=False)
        if state is None:
            self._create()
        return state or StackState({})

    def config(self, file: Path, platform_file: Path | None, state: StackState | None, update_source: bool) -> Config:
        """For deploying a file. An inactive stack stays so; of an expired one, the program decides."""
        active = not (state and state.is_inactive and not state.is_expired)
        return {"submission": file, "platform": platform_file, "updateSource": update_source, "active": active}

    def up(self, config: Config, *, refresh: bool = False, interruptible: bool = True) -> None:
        """An update that is not `interruptible` undoes another, so it is tried however full the disks are."""
        if interruptible:
            self._space.require_for_update()
        if self._files and self._files.was_restored:
            self.listener(Message(kind="note", text="Its state had been cut short, and was restored from a copy."))
        self._configure(config)
        if self._has_pending_operations:
            self._unlocked(self._clear_pending_operations)
        flags = ("--refresh",) if refresh and not self._has_pending_operations else ()
        self._is_asked_again = False
        self._unlocked(lambda: self._observed("up", *_UNATTENDED, *flags, interruptible=interruptible))
        if self._is_asked_again:
            self._configure({**config, "updateSource": False})
            self._unlocked(lambda: self._observed("up", *_UNATTENDED, interruptible=interruptible))
        if self._files:
            self._files.forget_restore()

    def preview(self, config: Config) -> list[tuple[str, str, str]]:
        """The operation, type and name of each step that would change something real."""
        self._configure(config)
        changes = []
        for step in json.loads(self._relayed("preview", "--json", interruptible=True)).get("steps") or []:
            *_, types, name = step["urn"].split("::")
            kind = types.rpartition("$")[2]
            if step["op"] != "same" and not kind.startswith(("slipway:", "pulumi:")):
                changes.append((step["op"], kind, name))
        return changes

    def destroy(self, patience: float = PATIENCE) -> None:
        """Destroys the resources and removes the stack. It waits for a teardown that is running elsewhere."""
        self._configure({})
        # For the backends that only Pulumi can open.
        version = pulumi_command().version
        with_backups = ["--remove-backups"] if version and version.compare(_REMOVES_BACKUPS) >= 0 else []
        for tries_left in reversed(range(_TEARDOWN_TRIES)):
            try:
                self._unlocked(lambda: self._observed("destroy", *_UNATTENDED, interruptible=False), patience)
                self._unlocked(lambda: self._pulumi("stack", "rm", "--yes", *with_backups), patience)
                break
            except SlipwayError as error:
                # Pulumi crashes, or fails to read, when another teardown rewrites or removes the stack under it.
                if self.state(show_secrets=False) is None:
                    break
                stumbled = isinstance(error, EngineCrashedError | TornStateError)
                if not (stumbled and tries_left) or interrupts.requested.is_set():
                    raise
        self.remove_backups()

    def remove_backups(self) -> None:
        """Called once the stack is gone."""
        if self._files:
            self._files.remove_copies()
        self._space.remove_unused_reserve()
        try:
            remove_backups(self._backend_url, self.name)
        except SlipwayError as error:
            self.listener(Message(kind="warning", text=f"Backups of its state are left. {error}"))

    def destroy_only(self, urns: Sequence[str] | None) -> None:
        """Destroys these resources, or with None all, and keeps the stack."""
        self._configure({})
        targets = [word for urn in urns for word in ("--target", urn, "--target-dependents")] if urns else []
        self._unlocked(lambda: self._observed("destroy", *_UNATTENDED, *targets, interruptible=False))

    def _create(self) -> None:
        self._space.require_for_update()
        provider = ("--secrets-provider", self._secrets_provider) if self._secrets_provider else ()
        self._pulumi("stack", "init", "--no-select", *provider)
        self.is_new = True
        if self._settings_file.exists():
            self._secrets_settings = yaml.safe_load(self._settings_file.read_text()) or {}

    def _clear_pending_operations(self) -> None:
        """Whatever they made has an owner. Refreshing takes the lock, so it cannot cut into a running update."""
        end_leftover_work(self.site)
        self._observed("refresh", *_UNATTENDED, "--clear-pending-creates", interruptible=False)

    @property
    def _settings_file(self) -> Path:
        return self.engine.folder / f"Pulumi.{self.name}.yaml"

    def _configure(self, config: Config) -> None:
        values = {f"{PROJECT}:{key}": _config_text(value) for key, value in config.items() if value is not None}
        settings = json.dumps({**self._secrets_settings, "config": values}, ensure_ascii=False)
        with writing_to(self.engine.folder.parent):
            self._settings_file.write_text(settings)

    def _pulumi(self, *arguments: str, **environment: str) -> str:
        return self.engine.run(*arguments, "--stack", self._stack, **environment)

    def _unlocked(self, operation: Callable[[], object], patience: float = 0) -> None:
        deadline = time.monotonic() + patience
        while True:
            try:
                operation()
                return
            except StackBusyError as busy:
                if holders_are_dead(str(busy)):
                    end_leftover_work(self.site)
                    self.listener(Message(kind="note", text="Clearing the lock of an update that was killed."))
                    self._pulumi("cancel", "--yes")
                elif time.monotonic() < deadline and not interrupts.requested.is_set():
                    self.listener(Message(kind="progress", stage="waiting", text="another update holds the stack"))
                    time.sleep(2)
                else:
                    raise

    def _observed(self, *arguments: str, interruptible: bool = True) -> str:
        """Runs an operation that changes the stack, so that a full disk cannot destroy its checkpoint."""
        self._space.begin()
        self._protect_state()
        try:
            return self._relayed(*arguments, interruptible=interruptible, on_poll=self._protect_state)
        except SlipwayError as error:
            explained = self._space.explain(error)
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

    def _relayed(self, *arguments: str, interruptible: bool, on_poll: Callable[[], None] = lambda: None) -> str:
        """Runs an operation while passing on its messages. The error is a provider's own, where there is one."""
        errors = []
        is_restored = self._files and self._files.was_restored
        with tempfile.TemporaryDirectory(dir=self.engine.folder) as folder, ThreadPoolExecutor(1) as pool:
            channel = Channel(Path(folder))
            # The platform is the config's, also where that is none.
            variables = {
                progress.VARIABLE: folder,
                PLATFORM_VARIABLE: "",
                RESTORED_VARIABLE: "1" if is_restored else "",
            }
            running = pool.submit(self._pulumi, *arguments, **variables)
            finished = False
            while not finished:
                finished = bool(wait([running], timeout=0.05).done)
                on_poll()
                if interruptible and interrupts.requested.is_set():
                    channel.interrupt()
                for message in channel.receive():
                    if message.kind == "again":
                        self._is_asked_again = True
                    else:
                        self.listener(message)
                    errors += [message] if message.kind == "error" else []
        if running.exception() and stray_plugins(self.site.local_home):  # the engine was killed
            providers_are_gone(self.site, patience=10)
            end_strays(self.site.local_home)
        if running.exception() and errors:
            raise error_with_code(errors[0].code, "\n".join(dict.fromkeys(error.text for error in errors)))
        if running.exception() and interruptible and interrupts.requested.is_set():
            raise SlipwayError(progress.INTERRUPTED)
        return running.result()


def _config_text(value: str | bool | Path) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value.absolute()) if isinstance(value, Path) else value
