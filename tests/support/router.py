"""A real router as a process, over stand-ins for its members."""

import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import requests

from storage.folder_store import FolderStore
from targets.channel_counts import read_counts
from targets.channels import ArenaFiles, ChannelState, RouteMember
from targets.live_channel import table_at
from tests.support.minio import wait_until

ROOT = Path(__file__).parents[2]


class Router:
    def __init__(self, folder, origins, shares, *prefix, is_spool_durable=True, **settings):
        """`origins` has each member's address. `prefix` comes before the command."""
        self.folder, self.origins, self.process = Path(folder), origins, None
        self.files = ArenaFiles(f"{folder}/secret", f"{folder}/spool", is_spool_durable)
        self.state = ChannelState(channel="prod", members={}, **settings)
        self.set_shares(shares)
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener, (self.folder / "log").open("ab") as log:
            self.origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
            command = [sys.executable, "-m", "router", self.folder / "table", "--fd", str(listener.fileno())]
            self.process = subprocess.Popen([*prefix, *command], pass_fds=[listener.fileno()], stderr=log, cwd=ROOT)
        self.url = self.origin + self.state.path
        self._wait()

    def set_shares(self, shares):
        members = {name: RouteMember(share=share, backend="") for name, share in shares.items()}
        self.state = self.state.changed(members=members)
        FolderStore(self.folder).put("table", self.state.router_file(lambda name, _: self.origins[name], self.files))
        if self.process:
            self._wait()

    def _wait(self):
        wait_until(lambda: table_at(self.origin) == self.state.routing_hash, what="the router")

    def ask(self, session=requests, fields=(), timeout=60, **headers):
        return session.post(self.url, json={"instances": ["Hi"], **dict(fields)}, headers=headers, timeout=timeout)

    @contextmanager
    def replicas(self):
        yield {"only": self.origin}

    def counts(self, member):
        return read_counts(self)[member]["only"]

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
