"""Takes, releases and lists a stack's leases on shared artifacts and engines, on either target."""

from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy

from stack_state.site import Site
from submission.errors import SlipwayError
from submission.plan import SHARED_PREFIX, Plan
from submission.spec import Role
from targets import spares
from targets.buckets import open_bucket
from targets.host import Leftover
from targets.hosts import host_for
from targets.leases import engines
from targets.leases.artifacts import SharedArtifact, artifacts_at
from targets.leases.engines import EngineRequest
from targets.leases.ledger import Holder, Ledger, Resources
from targets.locks import LockObserver
from targets.reporter import Reporter

_ROLES: tuple[Role, ...] = ("model", "reward")


def admit(site: Site, plan: Plan, previous: Plan | None, known: Resources | None) -> list[str]:
    """Returns what the plan's engine costs, in words, and raises if it would exceed a cap. It writes nothing.

    `previous` is the plan that is serving. `known` are the site's engines, to which the lease is added, or None if
    they could not be read.
    """
    request, cap = EngineRequest.from_plan(site, plan), plan.platform.capacity.gpus
    name = request.engine.name
    is_running = bool(known and name in known and known[name].holders)
    if known is not None:
        request.add_to(trial := deepcopy(known), cap, _unshared_gpus(site, cap))
        known.update(trial)
    if previous and previous.engine and previous.engine.name == name:
        return [f"stays on engine {name}: no new GPU"]
    if is_running:
        return [f"joins engine {name}: no new GPU"]
    if known is not None and (spare := spares.find(site, request.engine.pool)):
        return [f"takes over the spare engine {spare.name}: no new GPU"]
    host_for(site).engines.require_room(site, plan)
    count = plan.platform.cluster.replicas.initial_count if plan.serving_class else 1
    replicas = f" for each of {count} replicas" if count > 1 else ""
    doubt = f", unless engine {name} is running already" if known is None else ""
    during_update = host_for(site).updates.describe_cost(site, plan, previous)
    return [f"starts an engine: {request.engine.hardware}{replicas}{doubt}", *filter(None, [during_update])]


def require_room_for_replicas(members: Iterable[tuple[Site, Plan]], replicas: int, cap: int | None) -> None:
    """Raises if letting each of these stacks scale to `replicas` would exceed the cap on GPUs."""
    known = None
    for site, plan in members if cap is not None else ():
        if plan.engine:
            known = engines.engines_at(site) if known is None else known
            (request := EngineRequest.from_plan(site, plan)).holder.max_replicas = replicas
            request.add_to(known, cap, _unshared_gpus(site, cap))


def take_engine(site: Site, request: EngineRequest, gpu_cap: int | None, reporter: Reporter) -> None:
    engines.take(site, request, gpu_cap, _unshared_gpus(site, gpu_cap), reporter)


def release_engine(site: Site, name: str, reporter: Reporter) -> None:
    host, lease = host_for(site).engines, engines.lease_on(site, name)
    pool = held.engine.pool if (held := lease.held_resource()) and held.engine else None

    def remove(_: Reporter) -> None:
        if pool and pool.rule.effective_max and host.keep_as_spare(site, name, pool):
            reporter.report(f"The engine {name} stays as a spare for {pool.rule.lifetime}.")
        else:
            host.remove(site, name)

    if lease.release(remove, reporter):
        host.resize(site, name)
    elif pool:
        spares.trim(site, pool, pool.gpu_cap)


def release_all(site: Site, reporter: Reporter) -> None:
    """Releases every lease of the stack, recorded or not: first the engines, since they read the artifacts."""
    own = Holder.of(site).key
    for name in [name for name, each in engines.engines_at(site).items() if own in each.stack_keys]:
        release_engine(site, name, reporter)
    for role in _roles(site):
        for artifact in _artifacts_of(site, role):
            artifact.release(reporter)
        # A release that was killed at its very end has left an empty ledger.
        Ledger.at(site, role).update(LockObserver(own), lambda _: None)


def make_room(site: Site, reporter: Reporter) -> None:
    """Releases the stack's artifacts ahead of its engine, whose release needs room in the store for the ledger."""
    for artifact in [each for role in _roles(site) for each in _artifacts_of(site, role)]:
        with suppress(SlipwayError):  # another artifact may still make room
            artifact.release(reporter)


def holds_finished_artifact(site: Site) -> bool:
    return any(
        each.fingerprint and Holder.of(site).key in each.holders for each in artifacts_at(site, "model").values()
    )


def leftovers(site: Site) -> list[Leftover]:
    """Lists every stack's leases."""
    named = [(f"the engine {name}", each) for name, each in engines.engines_at(site).items()]
    for role in _roles(site):
        folder = f"s3://{site.bucket(role)}/{SHARED_PREFIX}"
        named += [(f"{folder}{digest}/", each) for digest, each in artifacts_at(site, role).items()]
    keys = [(key.rpartition("."), name) for name, resource in named for key in sorted(resource.stack_keys)]
    return [Leftover(identifier, owner_id, f"a lease on {name}") for (identifier, _, owner_id), name in keys]


def unleased(site: Site) -> dict[str, str]:
    """Describes, by name or digest, the engines and artifacts that the ledger does not list, as after its loss."""
    # The ledger is read last. A lease is written before its resource is made, so none is taken for unleased.
    found = {name: f"the engine {name}" for name in host_for(site).engines.names(site)}
    leased = set(engines.engines_at(site))
    for role in _roles(site) if not site.uses_builtin_s3 or (site.local_home.s3 / "data").exists() else ():
        store = open_bucket(site, site.bucket(role), SHARED_PREFIX)
        found |= {digest: f"{store.uri}{digest}/" for digest in store.folders()}
        leased |= artifacts_at(site, role).keys()
    return {name: description for name, description in found.items() if name not in leased}


def remove_unleased(site: Site, name: str, reporter: Reporter) -> None:
    """Leases the engine or artifact and releases it, which removes it unless a stack has leased it meanwhile."""
    if name in host_for(site).engines.names(site):
        engines.lease_on(site, name).take(reporter)
        release_engine(site, name, reporter)
        return
    for role in _roles(site):
        (artifact := SharedArtifact(site, role, name)).lease.take(reporter)
        artifact.release(reporter)


def _artifacts_of(site: Site, role: Role) -> list[SharedArtifact]:
    own, artifacts = Holder.of(site).key, artifacts_at(site, role)
    return [SharedArtifact(site, role, digest) for digest, each in artifacts.items() if own in each.stack_keys]


def _unshared_gpus(site: Site, cap: int | None) -> int:
    return 0 if cap is None else host_for(site).engines.unshared_gpus(site)


def _roles(site: Site) -> tuple[Role, ...]:
    """Returns one role for each bucket."""
    return _ROLES[: len(site.buckets)]
