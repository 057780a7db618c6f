"""Keeps the number of spare engines within the operator's rules, on either target.

No stack owns a spare, so each ends by itself. Submissions come first: a spare never keeps one from getting a GPU.
"""

from collections.abc import Callable
from contextlib import suppress

from stack_state.site import Site
from submission.errors import SlipwayError
from submission.settings.spares import SparePool
from targets.host import Spare
from targets.hosts import host_for
from targets.leases.engines import engines_at, gpus_of
from targets.reporter import Reporter


def find(site: Site, pool: SparePool | None) -> Spare | None:
    """Returns a spare that an engine of the pool would take, if one can be seen."""
    with suppress(SlipwayError):
        return (
            next((each for each in host_for(site).engines.spares(site) if each.can_serve(pool)), None) if pool else None
        )
    return None


def top_up(site: Site, pool: SparePool | None, start: Callable[[SparePool], object], reporter: Reporter) -> None:
    """Starts the spares that the pool's rule lacks. A failure costs only them."""
    if pool is None or not pool.rule.min:
        return
    try:
        spares = host_for(site).engines.spares(site)
        missing = pool.rule.min - len(_under_rule(spares, pool))
        if pool.gpu_cap is not None and pool.gpus:
            missing = min(missing, (pool.gpu_cap - _gpus_in_use(site, spares)) // pool.gpus)
        for _ in range(missing):
            reporter.report(f"starting a spare for {pool.shape}")
            start(pool)
        trim(site, pool, pool.gpu_cap)
    except SlipwayError as error:
        reporter.report(f"no spare was started: {error}")


def trim(site: Site, pool: SparePool | None, gpu_cap: int | None) -> None:
    """Removes the oldest spares, until the rest are within the pool's rule and the cap on GPUs."""
    if pool is None and gpu_cap is None:
        return
    host = host_for(site).engines
    spares = host.spares(site)
    own = _under_rule(spares, pool) if pool else []
    surplus = own[: max(0, len(own) - pool.rule.effective_max)] if pool else []
    kept = [each for each in spares if each not in surplus]
    while gpu_cap is not None and any(each.pool.gpus for each in kept) and _gpus_in_use(site, kept) > gpu_cap:
        surplus.append(oldest := next(each for each in kept if each.pool.gpus))
        kept.remove(oldest)
    for spare in surplus:
        host.remove_spare(site, spare.name)


def _under_rule(spares: list[Spare], pool: SparePool) -> list[Spare]:
    """Counts by rule and not by pool, or submitters could multiply the spares by varying their configs."""
    return [each for each in spares if each.pool.rule.shape == pool.rule.shape]


def _gpus_in_use(site: Site, spares: list[Spare]) -> int:
    held = sum(map(gpus_of, engines_at(site).values())) + host_for(site).engines.unshared_gpus(site)
    return held + sum(each.pool.gpus for each in spares)
