"""The shared engines that run on this machine."""

from typing import TYPE_CHECKING

from stack_state.site import Site
from submission.plan import Plan
from submission.settings.spares import SparePool
from targets.host import Spare
from targets.local import gpu_placement
from targets.local import spares as local_spares
from targets.local.engine import LocalEngine

if TYPE_CHECKING:
    from targets.usage import EngineLoad


def names(site: Site) -> list[str]:
    return sorted(folder.name for folder in site.local_home.engines.glob("*"))


def load(site: Site, name: str) -> "EngineLoad":
    from targets.usage import EngineLoad

    found = EngineLoad()
    if origin := LocalEngine(site, name).server.origin:
        found.add_replica(origin)
    return found


def unshared_gpus(site: Site) -> int:
    """Returns 0, since on this machine only engines are counted."""
    return 0


def resize(site: Site, name: str) -> None:
    """Does nothing, since an engine is one process."""


def remove(site: Site, name: str) -> None:
    LocalEngine(site, name).remove()


def require_room(site: Site, plan: Plan) -> None:
    if plan.engine and plan.engine.gpu_need:
        leaving = [site.local_home.pool / spare.name for spare in spares(site)]
        gpu_placement.place(site.local_home, plan.engine.config, plan.engine.gpu_need, leaving)


def spares(site: Site) -> list[Spare]:
    return local_spares.list_spares(site.local_home)


def keep_as_spare(site: Site, name: str, pool: SparePool) -> bool:
    return LocalEngine(site, name).keep_as_spare(pool)


def remove_spare(site: Site, name: str) -> None:
    local_spares.remove_spare(site.local_home, name)
