"""Runs a channel's router on this machine, as one supervised process."""

import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import psutil
from filelock import FileLock

from stack_state.site import Site
from storage.folder_store import FolderStore
from submission.errors import SlipwayError
from submission.routing import ArenaSecret
from submission.stored import restore
from targets import processes
from targets.buckets import s3_access
from targets.channels import ArenaFiles, ChannelState, Members, RouteMember
from targets.local import route, supervised
from targets.reporter import Reporter

STATE_FILE = "channel.json"
_SECRET_FILE = "arena-secret.json"
# The router holds the channel's port under the first tag. If an earlier release's proxy does, it cannot hand the port
# over without losing requests. For as long as it runs, it therefore passes them to a router with the second tag.
_FRONT, _BEHIND_PROXY = "route", "router"


def read_state(folder: Path) -> ChannelState | None:
    data = FolderStore(folder).get(STATE_FILE)
    return restore(ChannelState, data.decode()) if data else None


class LocalRouter:
    def __init__(self, site: Site) -> None:
        self._site, self._files = site, FolderStore(site.folder)

    def read(self) -> ChannelState | None:
        return read_state(self._site.folder)

    def update(self, change: Callable[[ChannelState | None], ChannelState]) -> ChannelState:
        """At every moment, the stored state lists each member that may get a request."""
        with FileLock(self._site.local_home.lock(f"{self._site.submission_id}.route")):
            before = self.read()
            state = change(before)
            self._site.local_home.make(self._site.folder)
            if state.arena and not (before and before.arena):
                self._write_secret()
            if before and before.members.keys() - state.members.keys():
                self._store(state.model_copy(update={"members": before.members | state.members}))
                self._write_table(state)
                self._store(state)
            else:
                self._store(state)
                self._write_table(state)
        return state

    def start(self, state: ChannelState, reporter: Reporter) -> str:
        if state.arena:
            self._write_secret()
        name = self._tag_name()
        tag, port = self._site.folder / name, self._port(name)
        if not processes.tagged(tag):
            if name == _FRONT:
                processes.stop(self._site.folder / _BEHIND_PROXY, grace=0)
                self._files.delete([f"{_BEHIND_PROXY}.{suffix}" for suffix in ("port", "upstream")])
            with processes.listen(port) as listener:
                if port and name == _FRONT and listener.getsockname()[1] != port:
                    raise SlipwayError(
                        f"The channel's port, {port}, is taken by another program. End that, and try again."
                    )
                port = listener.getsockname()[1]
                self._files.put(f"{name}.port", str(port).encode())
                command = [sys.executable, "-m", "router", f"{tag}.upstream", "--fd", str(listener.fileno())]
                supervised.start(tag, [*command, "--drain-seconds", "5"], {}, listener, health_path="/healthz")
        route.wait_until_answering(tag, port)
        if name == _BEHIND_PROXY:
            self._files.put(f"{_FRONT}.upstream", _origin(port).encode())
        return _origin(self._port(_FRONT)) + state.path

    def is_started(self, state: ChannelState) -> bool:
        name = self._tag_name()
        expected = {f"{_FRONT}.upstream": _origin(self._port(name)).encode(), f"{name}.upstream": self._table(state)}
        expected |= {_SECRET_FILE: self._secret()} if state.arena else {}
        is_running = bool(processes.tagged(self._site.folder / name))
        return is_running and all(self._files.get(file) == content for file, content in expected.items())

    def notify(self, state: ChannelState) -> None:
        """Does nothing, since the router watches its file."""

    @contextmanager
    def replicas(self) -> Iterator[dict[str, str]]:
        # If the process has ended, its port may belong to another program by now.
        is_running = processes.tagged(self._site.folder / (name := self._tag_name()))
        yield {"router": _origin(self._port(name))} if is_running else {}

    def remove(self) -> None:
        for name in (_FRONT, _BEHIND_PROXY):
            processes.stop(self._site.folder / name)
        self._files.delete([STATE_FILE])

    def resize(self, members: Members, reporter: Reporter | None) -> None:
        """Does nothing, since a local predictor is always one process."""

    def _store(self, state: ChannelState) -> None:
        self._files.put(STATE_FILE, state.model_dump_json().encode())

    def _write_table(self, state: ChannelState) -> None:
        self._files.put(f"{self._tag_name()}.upstream", self._table(state))

    def _table(self, state: ChannelState) -> bytes:
        def upstream_file(name: str, member: RouteMember) -> str:  # this bypasses the member's own proxy
            return str(route.upstream_file(self._site.with_stack(name, member.backend)))

        files = ArenaFiles(str(self._site.folder / _SECRET_FILE), str(self._site.folder / "spool"), True)
        return state.router_file(upstream_file, files)

    def _secret(self) -> bytes:
        """Returns the arena's secret, with the key that it has always had and the S3 server's current address."""
        stored = self._files.get(_SECRET_FILE)
        key = ArenaSecret.model_validate_json(stored).key if stored else secrets.token_hex(32)
        return ArenaSecret(key=key, s3=asdict(s3_access(self._site))).model_dump_json().encode()

    def _write_secret(self) -> None:
        self._files.put(_SECRET_FILE, self._secret())
        (self._site.folder / _SECRET_FILE).chmod(0o600)

    def _port(self, name: str) -> int:
        return int(self._files.get(f"{name}.port") or 0)

    def _tag_name(self) -> str:
        for process in processes.tagged(self._site.folder / _FRONT):
            with suppress(psutil.Error):
                if self._port(_BEHIND_PROXY) or route.PROXY_MODULE in process.cmdline():
                    return _BEHIND_PROXY
        return _FRONT


def _origin(port: int) -> str:
    return f"http://{processes.LOOPBACK}:{port}"
