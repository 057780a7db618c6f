"""A channel on one machine: the route's proxy, with a table in place of one upstream."""

import json
from pathlib import Path

from stack_state.home import Home
from stack_state.site import Site
from storage.folder_store import FolderStore
from submission.stored import restore
from targets import processes
from targets.channels import RouteMember, RoutingTable
from targets.local import route
from targets.reporter import Reporter

_TABLE = "channel.json"


def routing_tables(home: Home) -> list[RoutingTable]:
    return list(filter(None, (_read(path.parent) for path in home.stacks.glob(f"*/{_TABLE}"))))


def _read(folder: Path) -> RoutingTable | None:
    data = FolderStore(folder).get(_TABLE)
    return restore(RoutingTable, data.decode()) if data else None


class LocalRouter:
    def __init__(self, site: Site) -> None:
        self._site, self._files = site, FolderStore(site.folder)

    def read(self) -> RoutingTable | None:
        return _read(self._site.folder)

    def matches(self, table: RoutingTable) -> bool:
        return self.read() == table and route.follows(self._site, self._for_the_proxy(table))

    def write(self, table: RoutingTable, reporter: Reporter) -> str:
        """Whoever the proxy may send a request to is in the table at every moment."""
        self._site.local_home.make(self._site.folder)
        before = self.read()
        both = table.model_copy(update={"members": (before.members if before else {}) | table.members})
        self._files.put(_TABLE, both.model_dump_json().encode())
        port = route.share_out(self._site, self._for_the_proxy(table))
        self._files.put(_TABLE, table.model_dump_json().encode())
        return f"http://{processes.LOOPBACK}:{port}{table.path}"

    def remove(self) -> None:
        route.stop(self._site)
        self._files.delete([_TABLE])

    def resize(self, members: dict[str, RouteMember], reporter: Reporter | None) -> None:
        """A predictor here is one process."""

    def _for_the_proxy(self, table: RoutingTable) -> bytes:
        """It names each member's own upstream file, so requests take one hop, and follow the member's updates."""
        members = {
            name: (member.share, str(route.upstream_file(self._site.with_stack(name, member.backend))))
            for name, member in table.members.items()
        }
        return json.dumps({"channel": table.channel, "mark": table.routing_hash, "members": members}).encode()
