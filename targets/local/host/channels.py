"""Manages a local channel: a reverse proxy that splits requests among the members of a routing table."""

import json
from pathlib import Path

from stack_state.site import Site
from storage.folder_store import FolderStore
from submission.stored import restore
from targets import processes
from targets.channels import RouteMember, RoutingTable, TrafficRouter
from targets.local import route
from targets.reporter import Reporter

_TABLE_FILE = "channel.json"


def router(site: Site) -> TrafficRouter:
    return LocalRouter(site)


def url(site: Site, table: RoutingTable) -> str | None:
    """Returns None, since the port is chosen when the proxy starts."""
    return None


def routing_tables(site: Site) -> list[RoutingTable]:
    return list(filter(None, (_read_table(path.parent) for path in site.local_home.stacks.glob(f"*/{_TABLE_FILE}"))))


def _read_table(folder: Path) -> RoutingTable | None:
    data = FolderStore(folder).get(_TABLE_FILE)
    return restore(RoutingTable, data.decode()) if data else None


class LocalRouter:
    def __init__(self, site: Site) -> None:
        self._site, self._files = site, FolderStore(site.folder)

    def read(self) -> RoutingTable | None:
        return _read_table(self._site.folder)

    def matches(self, table: RoutingTable) -> bool:
        return self.read() == table and route.points_at(self._site, self._proxy_config(table))

    def write(self, table: RoutingTable, reporter: Reporter) -> str:
        """Switches the proxy to `table`. At every moment, the stored table lists each member that may get a request."""
        self._site.local_home.make(self._site.folder)
        before = self.read()
        both = table.model_copy(update={"members": (before.members if before else {}) | table.members})
        self._files.put(_TABLE_FILE, both.model_dump_json().encode())
        port = route.set_channel_table(self._site, self._proxy_config(table))
        self._files.put(_TABLE_FILE, table.model_dump_json().encode())
        return f"http://{processes.LOOPBACK}:{port}{table.path}"

    def remove(self) -> None:
        route.stop(self._site)
        self._files.delete([_TABLE_FILE])

    def resize(self, members: dict[str, RouteMember], reporter: Reporter | None) -> None:
        """Does nothing, since a local predictor is always one process."""

    def _proxy_config(self, table: RoutingTable) -> bytes:
        """Returns the proxy's JSON. It names each member's upstream file, to bypass the member's own proxy."""
        members = {
            name: (member.share, str(route.upstream_file(self._site.with_stack(name, member.backend))))
            for name, member in table.members.items()
        }
        return json.dumps({"channel": table.channel, "mark": table.routing_hash, "members": members}).encode()
