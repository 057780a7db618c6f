"""Shared engines in the ledger: who holds each, how many replicas it needs, and the caps on adapters and GPUs."""

from dataclasses import dataclass

from stack_state.site import Site
from submission.errors import CapacityError, RefusedError
from submission.plan import Plan
from submission.settings.cluster import ReplicaBounds
from submission.settings.spares import SparePool
from targets.leases.lease import Lease
from targets.leases.ledger import EngineInfo, Holder, Ledger, Resources, SharedResource
from targets.reporter import Reporter

_KEY_PREFIX = "engine/"
_GPU_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "karpenter.k8s.aws/instance-gpu-name",
    "cloud.google.com/gke-accelerator",
)


@dataclass(frozen=True)
class EngineRequest:
    """What one stack asks of an engine."""

    engine: EngineInfo
    holder: Holder

    @classmethod
    def from_plan(cls, site: Site, plan: Plan) -> "EngineRequest":
        assert plan.engine
        size, sharing, replicas = plan.serving_class, plan.engine.config.sharing, plan.platform.cluster.replicas
        engine = EngineInfo(
            name=plan.engine.name,
            digest=plan.engine.digest,
            model=plan.weights.source,
            hardware=_hardware(plan),
            # On one machine each engine counts as a GPU, so that the cap can be tried there.
            gpus=size.gpus if size else 1,
            memory_bytes=plan.findings.memory_bytes,
            max_adapters=sharing.max_adapters,
            adapter_memory_bytes=sharing.adapter_memory_bytes,
        )
        shape = plan.shape_name
        if shape and (rule := next((each for each in plan.platform.spares if each.matches(shape)), None)):
            replica = engine.model_dump(include={"hardware", "gpus"})
            engine.pool = SparePool(
                key=plan.pool_key, shape=shape, rule=rule, gpu_cap=plan.platform.capacity.gpus, **replica
            )
        holder = Holder.of(site)
        if size:
            holder.min_replicas, holder.max_replicas = replicas.min, replicas.effective_max
        if plan.adapter:
            holder.adapter, holder.adapter_bytes = plan.adapter.digest, plan.adapter.artifact_bytes
        return cls(engine, holder)

    def add_to(self, engines: Resources, gpu_cap: int | None, unshared_gpus: int) -> None:
        """Adds this lease to a place's engines, which are keyed by name. Raises if that exceeds a cap."""
        name, own = self.engine.name, self.holder.key
        resource = engines.setdefault(name, SharedResource())
        gpus_before = gpus_of(resource)
        resource.holders[own], resource.engine = self.holder, resource.engine or self.engine
        if resource.engine.digest not in ("", self.engine.digest):
            raise RefusedError(f"Another engine is named {name} too. Ask the operator for a dedicated engine.")
        resource.engine.pool = self.engine.pool
        self._require_adapter_room(resource)
        # An update may overlap the engine that it leaves, if that ends with it.
        kept = {key: each for key, each in engines.items() if key == name or set(each.holders) != {own}}
        total = unshared_gpus + sum(map(gpus_of, kept.values()))
        if gpu_cap is not None and gpus_of(resource) > gpus_before and total > gpu_cap:
            raise CapacityError(
                f"{self.holder.submission_id} would bring the engines' GPUs to {total}, with {gpus_of(resource)} for "
                f"the engine {name}, and this platform allows {gpu_cap} (capacity.gpus). "
                "`slipway engines` lists those in use. Deactivate or destroy all the submissions of one first."
            )

    def _require_adapter_room(self, resource: SharedResource) -> None:
        others = {each.adapter for key, each in resource.holders.items() if key != self.holder.key}
        if self.holder.adapter is None or self.holder.adapter in others:
            return
        sizes = {each.adapter: each.adapter_bytes for each in resource.holders.values() if each.adapter}
        if len(sizes) > self.engine.max_adapters:
            limit = f"{self.engine.max_adapters} (engines.max_adapters)"
        elif sum(sizes.values()) > self.engine.adapter_memory_bytes:
            limit = f"{self.engine.adapter_memory_bytes // 2**20:,} MiB of them (engines.adapter_memory_mib)"
        else:
            return
        raise CapacityError(
            f"The engine {self.engine.name} has no room for the LoRA of {self.holder.submission_id}: it takes {limit}. "
            "Deactivate or destroy another LoRA of this base, or give this one an engine with engines.dedicated."
        )


def lease_on(site: Site, name: str, holder: Holder | None = None) -> Lease:
    return Lease(Ledger.at(site), f"{_KEY_PREFIX}{name}@{_place(site)}", holder or Holder.of(site))


def take(site: Site, request: EngineRequest, gpu_cap: int | None, unshared_gpus: int, reporter: Reporter) -> None:
    lease = lease_on(site, request.engine.name, request.holder)
    lease.take(reporter, lambda resources: request.add_to(_at(site, resources), gpu_cap, unshared_gpus))


def set_bounds(site: Site, name: str, bounds: ReplicaBounds) -> None:
    """Changes the replicas that the stack asks of an engine that it holds."""

    def change(resource: SharedResource) -> None:
        holder = resource.holders[Holder.of(site).key]
        holder.min_replicas, holder.max_replicas = bounds.min, bounds.effective_max

    lease_on(site, name).change(change)


def engines_at(site: Site) -> Resources:
    """Returns the engines of the site's home or namespace, by name. One without holders is being removed."""
    return _at(site, Ledger.at(site).read())


def held_by(site: Site) -> Resources:
    return {name: each for name, each in engines_at(site).items() if Holder.of(site).key in each.holders}


def bounds_of(resource: SharedResource) -> ReplicaBounds:
    """Returns the largest bounds that any holder asks for."""
    holders = resource.holders.values()
    least, most = max(each.min_replicas for each in holders), max(each.max_replicas for each in holders)
    return ReplicaBounds.model_construct(min=least, max=most)


def gpus_of(resource: SharedResource) -> int:
    """Returns the most GPUs that the engine can scale to."""
    return resource.engine.gpus * bounds_of(resource).effective_max if resource.engine and resource.holders else 0


def _at(site: Site, resources: Resources) -> Resources:
    found = {}
    for key, resource in resources.items():
        name, _, place = key.removeprefix(_KEY_PREFIX).partition("@")
        # A preview does not ask the cluster for its identity.
        is_here = place == _place(site) or (not (site.home or site.cluster) and place.endswith(f"/{site.namespace}"))
        if key.startswith(_KEY_PREFIX) and is_here:
            found[name] = resource
    return found


def _place(site: Site) -> str:
    """Identifies the home or namespace. Several may share a bucket and its artifacts, but each has its own engines."""
    if site.uses_builtin_s3:
        return "home"
    return site.local_home.secret("home-id").read_text() if site.home else f"{site.cluster}/{site.namespace}"


def _hardware(plan: Plan) -> str:
    if (size := plan.serving_class) is None:
        need = plan.engine and plan.engine.gpu_need
        if not need:
            return "a process on this machine"
        return f"up to {(need.fixed + need.wanted_cache) / 2**30:.1f} GiB on {plan.findings.serving_class}"
    if not size.gpus:
        return f"a pod of the class {size.name}, with no GPU"
    model = next(filter(None, map(size.node_selector.get, _GPU_MODEL_LABELS)), None)
    return f"{size.gpus} × {model.removeprefix('NVIDIA-') if model else f'GPU of the class {size.name}'}"
