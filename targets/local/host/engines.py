"""The shared engines that run on this machine."""

from typing import TYPE_CHECKING

from stack_state.site import Site
from targets.local.engine import LocalEngine

if TYPE_CHECKING:
    from targets.usage import EngineLoad


def names(site: Site) -> list[str]:
    return sorted(folder.name for folder in site.local_home.engines.glob("*"))


def load(site: Site, name: str) -> "EngineLoad":
    from targets.usage import EngineLoad

    found = EngineLoad()
    if origin := LocalEngine(site, name).origin:
        found.add_replica(origin)
    return found


def unshared_gpus(site: Site) -> int:
    """Returns 0, since on this machine only engines are counted."""
    return 0


def resize(site: Site, name: str) -> None:
    """Does nothing, since an engine is one process."""


def remove(site: Site, name: str) -> None:
    LocalEngine(site, name).remove()
