"""This machine's spares: the running servers in the pool's folder that no engine links to."""

from stack_state.home import Home
from targets.host import Spare
from targets.local.engine_server import EngineServer, engine_folders, servers_lock


def list_spares(home: Home) -> list[Spare]:
    found = [
        Spare(server.folder.name, assignment.pool, assignment.expires)
        for server in _unlinked(home)
        if (assignment := server.assignment) and assignment.pool and assignment.expires and server.origin
    ]
    return sorted(found, key=lambda spare: spare.expires)


def remove_spare(home: Home, name: str) -> None:
    with servers_lock(home):
        for server in _unlinked(home):
            if server.folder.name == name:
                server.stop()
                server.files.clear()


def remove_dead(home: Home) -> None:
    """Removes the folders of spares that could not end by themselves, as at a reboot."""
    with servers_lock(home):
        for server in _unlinked(home):
            if not server.origin:
                server.stop()
                server.files.clear()


def _unlinked(home: Home) -> list[EngineServer]:
    return [EngineServer(folder) for folder in sorted(set(home.pool.glob("*")) - engine_folders(home))]
