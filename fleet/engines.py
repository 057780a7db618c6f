"""Lists a platform's shared engines, with their submissions, memory and load."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

from fleet.core import Fleet
from stack_state.site import Site
from submission.errors import SlipwayError
from submission.names import PLATFORM_STACK
from targets.host import Spare
from targets.hosts import host_for
from targets.leases.engines import bounds_of, engines_at, gpus_of
from targets.leases.ledger import SharedResource


@dataclass(frozen=True)
class Engine:
    name: str
    model: str
    # One replica's hardware, and the most GPUs that the engine can scale to.
    hardware: str
    gpus: int
    submissions: list[str]
    # The number of distinct unmerged LoRAs among them.
    adapters: int
    min_replicas: int
    max_replicas: int
    # Preflight's estimate for one replica.
    estimated_bytes: int
    # The rest are sums over the replicas. vLLM's memory on a GPU is not resident memory.
    ready_replicas: int
    in_flight: int
    queued: int
    resident_bytes: int


def list_engines(fleet: Fleet) -> list[Engine]:
    """Lists the engines of the platform's home or namespace, whichever backends their stacks are in."""
    site = _site(fleet)
    found = [each for _, each in sorted(engines_at(site).items()) if each.holders and each.engine]
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda resource: _describe(site, resource), found))


def list_spares(fleet: Fleet) -> list[Spare]:
    return host_for(fleet.platform).engines.spares(_site(fleet))


def stop_spares(fleet: Fleet) -> list[Spare]:
    """Ends every spare now, and returns those that there were."""
    site, found = _site(fleet), list_spares(fleet)
    for spare in found:
        host_for(site).engines.remove_spare(site, spare.name)
    return found


def _site(fleet: Fleet) -> Site:
    return host_for(fleet.platform).updates.locate(fleet.platform, PLATFORM_STACK, "")


def _describe(site: Site, resource: SharedResource) -> Engine:
    info, holders, bounds = resource.engine, resource.holders.values(), bounds_of(resource)
    assert info
    return Engine(
        name=info.name,
        model=info.model,
        hardware=info.hardware,
        gpus=gpus_of(resource),
        submissions=sorted(each.submission_id for each in holders),
        adapters=len({each.adapter for each in holders if each.adapter}),
        min_replicas=bounds.min,
        max_replicas=bounds.effective_max,
        estimated_bytes=info.memory_bytes,
        **asdict(host_for(site).engines.load(site, info.name)),
    )


def check_engines(fleet: Fleet) -> str:
    """The check of `slipway doctor`. An engine that may scale to zero needs no ready replica."""
    engines = list_engines(fleet)
    if down := [each for each in engines if each.min_replicas and not each.ready_replicas]:
        names, user = ", ".join(each.name for each in down), down[0].submissions[0]
        raise SlipwayError(
            f"No replica of {names} is ready. Unless it is still starting, see `slipway logs {user}`, "
            f"and run `slipway redeploy {user}`."
        )
    return f"{len(engines)} in use, by {sum(len(each.submissions) for each in engines)} submissions"
