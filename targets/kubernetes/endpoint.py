"""The objects that serve one revision: an InferenceService, and the Secret with its API key."""

import math
from typing import Any

from submission.errors import RefusedError
from submission.plan import Plan
from submission.settings.placement import ServingClass
from submission.settings.serving import API_KEY_VARIABLE, CONFIG_VARIABLE
from targets.kubernetes import pods, scaling
from targets.kubernetes.naming import PREDICTOR, SERVICE_LABEL, Manifest, Owner

CONTAINER = "kserve-container"
PORT = 8080

_MODELS = "/mnt/models"
_PROBE_PERIOD = 2
_REQUEST_SECONDS = 300
# Linux starts no program with a longer variable.
_LONGEST_VARIABLE = 128 * 1024 - 64


def serving_class(plan: Plan) -> ServingClass:
    if plan.serving_class is None:
        raise RefusedError(f"No serving class of this platform was found to fit {plan.submission_id}.")
    return plan.serving_class


def start_seconds(plan: Plan) -> int:
    deadlines = plan.platform.cluster.deadlines
    return pods.deadline(deadlines.start, deadlines.per_gib, _artifact_bytes(plan))


def start_seconds_of(service: Manifest) -> int:
    """The same, read back from an InferenceService."""
    probe = service["spec"]["predictor"]["containers"][0]["startupProbe"]
    return int(probe["periodSeconds"] * probe["failureThreshold"])


def disk_bytes(weights: int) -> int:
    """What a pod asks of its node's disk: the artifacts, and scratch."""
    return weights + _scratch_bytes(weights)


def key_secret(owner: Owner, plan: Plan, data: Any) -> Manifest:
    return pods.secret(owner.metadata(owner.endpoint_name(plan), "predictor", plan.revision), data)


def inference_service(owner: Owner, plan: Plan) -> Manifest:
    knative = plan.platform.cluster.mode == "knative"
    annotations = {"serving.kserve.io/deploymentMode": "Knative" if knative else "Standard"}
    if knative:
        annotations["serving.knative.dev/progress-deadline"] = f"{start_seconds(plan)}s"
    if plan.pod_format > 1:  # the downloader needs the IAM role, and the model's process must not have it
        annotations["eks.amazonaws.com/skip-containers"] = f"{CONTAINER},queue-proxy"
    if plan.platform.cluster.uses_keda:
        annotations["serving.kserve.io/autoscalerClass"] = "keda"
        annotations |= {"prometheus.io/scrape": "true", "prometheus.io/port": str(PORT)}
    metadata = owner.metadata(owner.endpoint_name(plan), "predictor", plan.revision, annotations)
    # KServe would otherwise publish a revision that has not passed its check.
    metadata["labels"]["networking.kserve.io/visibility"] = "cluster-local"
    if knative:  # KServe keeps this label out of the revision's template, so adding it restarts no pod
        metadata["labels"]["networking.knative.dev/visibility"] = "cluster-local"
    predictor = {
        **scaling.settings(owner, plan),
        **({"timeout": _REQUEST_SECONDS} if knative else {}),
        "storageUris": [{"uri": each.uri, "mountPath": f"{_MODELS}/{each.role}"} for each in plan.artifacts],
        **_pod(owner, plan),
    }
    return {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": metadata,
        "spec": {"predictor": predictor},
    }


def disruption_budgets(owner: Owner, plan: Plan) -> list[Manifest]:
    """A drain takes one replica at a time. With a single one, a budget would block it for good."""
    if plan.platform.cluster.replicas.min < 2:
        return []
    return [disruption_budget(owner, owner.endpoint_name(plan), plan.revision)]


def disruption_budget(owner: Owner, service: str, revision: str) -> Manifest:
    spec = {"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": _pods_of(service)}
    metadata = owner.metadata(service, "predictor", revision)
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec}


def _pods_of(service: str) -> Manifest:
    return {"matchLabels": {SERVICE_LABEL: service}}


def _scratch_bytes(weights: int) -> int:
    return 4 * pods.GIB + weights // 8


def _pod(owner: Owner, plan: Plan) -> Manifest:
    cluster, size, weights = plan.platform.cluster, serving_class(plan), _artifact_bytes(plan)
    scratch = _scratch_bytes(weights)
    main = _container(owner, plan)
    devices = {size.gpu_resource: size.gpus}
    main["resources"] = pods.resources(size.cpus, size.memory_gib * pods.GIB, disk_bytes(weights), devices)
    # KServe fills a missing limit with one CPU, and the cluster refuses a request above its limit.
    main["resources"]["limits"]["cpu"] = main["resources"]["requests"]["cpu"]
    pod = pods.pod(cluster, size, PREDICTOR, main, scratch)
    # vLLM's processes talk through /dev/shm, which is 64 MiB unless a volume takes its place.
    shared = max(size.gpus, 1) * pods.GIB + weights // 16
    pod["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": pods.quantity(shared)}})
    main["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    if size.runtime_class:
        pod["runtimeClassName"] = size.runtime_class
    if cluster.mode == "standard":  # Knative drains by itself, and refuses these fields
        drain = plan.platform.serving.max_drain_seconds if plan.pod_format > 1 else plan.platform.serving.drain_seconds
        pod["terminationGracePeriodSeconds"] = cluster.deadlines.drain + math.ceil(drain) + 10
        if cluster.deadlines.drain:
            main["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", str(cluster.deadlines.drain)]}}}
    if cluster.mode == "standard" and plan.pod_format > 1:
        # Also for a single replica, so that adding more restarts none. One node or one zone must stay enough.
        spread = {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
        pod["topologySpreadConstraints"] = [
            {"topologyKey": key, **spread, "labelSelector": _pods_of(owner.endpoint_name(plan))}
            for key in ("kubernetes.io/hostname", "topology.kubernetes.io/zone")
        ]
    return pod


def _container(owner: Owner, plan: Plan) -> Manifest:
    folders = [word for each in plan.artifacts for word in (f"--{each.role}", f"{_MODELS}/{each.role}")]
    arguments = ["-m", "serving", *folders, "--host", "0.0.0.0", "--port", str(PORT)]
    variables = {**serving_class(plan).env, CONFIG_VARIABLE: _config(plan)}
    main = pods.container(CONTAINER, str(plan.platform.image), arguments, variables)
    if plan.key_fingerprint:
        main["env"].append(pods.from_secret(API_KEY_VARIABLE, owner.endpoint_name(plan)))
    ready = f"/v1/models/{plan.predictor.name}"
    return main | {
        "ports": [{"containerPort": PORT, "protocol": "TCP"}],
        "startupProbe": _probe(ready, _PROBE_PERIOD, math.ceil(start_seconds(plan) / _PROBE_PERIOD)),
        "readinessProbe": _probe(ready, 5, 3),
        "livenessProbe": _probe("/healthz", 10, 6),
    }


def _probe(path: str, period: int, failures: int) -> Manifest:
    return {
        "httpGet": {"path": path, "port": PORT},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _config(plan: Plan) -> str:
    """JSON with no `$` and no `{{`, which occur only inside its strings: nothing on the way finds a template in it."""
    text = plan.pod_config.replace("$", r"\u0024").replace("{{", r"\u007b\u007b")
    if (size := len(text.encode())) > _LONGEST_VARIABLE:
        raise RefusedError(
            f"The templates and stopping words of {plan.submission_id} come to {size:,} bytes, "
            f"and a pod can be given {_LONGEST_VARIABLE:,}. Shorten them."
        )
    return text


def _artifact_bytes(plan: Plan) -> int:
    return sum(artifact.facts.artifact_bytes for artifact in plan.artifacts)
