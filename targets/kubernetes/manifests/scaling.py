"""A revision's replica counts and autoscaling fields, and the number of GPUs that an update needs."""

from submission.plan import Plan
from submission.settings.cluster import ReplicaBounds
from targets.kubernetes.naming import Manifest, predictor_name

# Knative makes new pods for every change of a minimum, so it is told how many to start with instead.
INITIAL_SCALE = "autoscaling.knative.dev/initial-scale"


def predictor_fields(metadata: Manifest, plan: Plan) -> Manifest:
    """Returns the autoscaling fields of an InferenceService's predictor."""
    cluster = plan.platform.cluster
    replicas = cluster.replicas
    bounds: Manifest = {"minReplicas": replicas.min, "maxReplicas": replicas.effective_max}
    if cluster.uses_keda:
        query = _load_query(metadata)
        metric = {"backend": "prometheus", "serverAddress": cluster.monitoring.prometheus, "query": query}
        target = {"type": "Value", "value": str(replicas.target or _default_target(plan))}
        external = {"type": "External", "external": {"metric": metric, "target": target}}
        return bounds | {"autoScaling": {"metrics": [external]}}
    if replicas.target:
        bounds |= {"scaleMetric": "concurrency" if cluster.mode == "knative" else "cpu", "scaleTarget": replicas.target}
    return bounds


def with_bounds(plan: Plan, bounds: ReplicaBounds | None) -> Plan:
    """Returns the plan with the replica bounds that its channels set, if any. The revision does not change."""
    if bounds is None:
        return plan
    cluster = plan.platform.cluster
    replicas = cluster.replicas.model_copy(update={"min": bounds.min, "max": bounds.effective_max})
    platform = plan.platform.model_copy(update={"cluster": cluster.model_copy(update={"replicas": replicas})})
    return plan.model_copy(update={"platform": platform})


def is_knative(service: Manifest) -> bool:
    return bool(service["metadata"].get("annotations", {}).get("serving.kserve.io/deploymentMode") == "Knative")


def initial_replicas(plan: Plan, serving: int) -> int:
    """Returns how many replicas a new revision starts with, given how many the old one has."""
    replicas = plan.platform.cluster.replicas
    return max(replicas.initial_count, min(serving, replicas.effective_max))


def describe_cost(plan: Plan, running: list[Manifest], serving: int | None = 0) -> str | None:
    """Describes the GPUs that a new engine needs beside the `running` ones, which have `serving` ready replicas."""
    cluster, size = plan.platform.cluster, plan.serving_class
    if size is None:
        return None
    counts = [0, cluster.replicas.effective_max] if serving is None else [serving]
    needs = [size.gpus * initial_replicas(plan, count) for count in counts]
    if cluster.strategy == "recreate":
        freed = [sum(_gpus_held(service, size.gpu_resource, count) for service in running) for count in counts]
        extra = _format_gpus([max(0, need - free) for need, free in zip(needs, freed, strict=True)], "extra ")
        return f"The update needs {extra}. The old version stops first, so `url` is down meanwhile."
    if not size.gpus:
        return None
    is_scaled_up = needs[-1] > size.gpus * cluster.replicas.initial_count
    why = ", since it starts with as many replicas as are serving" if is_scaled_up else ""
    return (
        f"The update needs {_format_gpus(needs, 'extra ')}, in the class {size.name}, while both versions run{why}. "
        "On a full cluster, set cluster.strategy: recreate."
    )


def _load_query(metadata: Manifest) -> str:
    """Returns PromQL for the requests in flight, which KEDA divides by the target. A pod scraped twice counts once."""
    pods = f'namespace="{metadata["namespace"]}",pod=~"{predictor_name(metadata["name"])}-.*"'
    return f"sum(max by (pod) (avg_over_time(slipway_requests_in_flight{{{pods}}}[1m])))"


def _default_target(plan: Plan) -> int:
    """Returns a load below that at which requests begin to queue, since a new pod takes minutes to start."""
    serving = plan.platform.serving
    return max(1, serving.vllm.concurrency * 3 // 4) if serving.engine == "vllm" else 1


def _format_gpus(counts: list[int], adjective: str = "") -> str:
    least, most = min(counts), max(counts)
    return f"{f'{least} to {most}' if least < most else most or 'no'} {adjective}GPU{'' if most == 1 else 's'}"


def max_gpus(service: Manifest) -> int:
    """Returns the most GPUs, of any vendor, that an InferenceService can scale to."""
    predictor = service["spec"]["predictor"]
    limits = predictor["containers"][0]["resources"]["limits"]
    return sum(int(count) for name, count in limits.items() if "/" in name) * int(predictor["maxReplicas"])


def _gpus_held(service: Manifest, resource: str, replicas: int) -> int:
    predictor = service["spec"]["predictor"]
    held = max(int(predictor["minReplicas"]), min(replicas, int(predictor["maxReplicas"])))
    return int(predictor["containers"][0]["resources"]["limits"].get(resource, 0)) * held
