"""Manifests for serving one revision: an InferenceService, its PodDisruptionBudget and its API key's Secret."""

import math
from typing import Any

from submission.errors import RefusedError
from submission.plan import Plan
from submission.settings.placement import ServingClass
from submission.settings.serving import API_KEY_VARIABLE, CONFIG_VARIABLE
from targets.kubernetes.client.api import make_manifest
from targets.kubernetes.manifests import pods, scaling
from targets.kubernetes.naming import PREDICTOR, SERVICE_LABEL, Manifest, Owner

CONTAINER = "kserve-container"
PORT = 8080

_MOUNT_ROOT = "/mnt/models"
_STARTUP_PROBE_SECONDS = 2
_REQUEST_TIMEOUT_SECONDS = 300
# Linux refuses to start a program with a longer environment variable.
_MAX_VARIABLE_BYTES = 128 * 1024 - 64


def serving_class(plan: Plan) -> ServingClass:
    if plan.serving_class is None:
        raise RefusedError(f"No serving class of this platform was found to fit {plan.submission_id}.")
    return plan.serving_class


def start_seconds(plan: Plan) -> int:
    """Returns the timeout for a pod to become ready, which grows with the size of its artifacts."""
    deadlines = plan.platform.cluster.deadlines
    return pods.deadline_seconds(deadlines.start, deadlines.per_gib, _artifact_bytes(plan))


def read_start_seconds(service: Manifest) -> int:
    """Reads the timeout of `start_seconds` back from an InferenceService's startup probe."""
    probe = service["spec"]["predictor"]["containers"][0]["startupProbe"]
    return int(probe["periodSeconds"] * probe["failureThreshold"])


def disk_bytes(weight_bytes: int) -> int:
    """Returns the ephemeral storage that a pod requests, for the artifacts and scratch space."""
    return weight_bytes + _scratch_bytes(weight_bytes)


def key_secret(owner: Owner, plan: Plan, data: Any) -> Manifest:
    return pods.secret(owner.metadata(owner.endpoint_name(plan), "predictor", plan.revision), data)


def inference_service(owner: Owner, plan: Plan) -> Manifest:
    knative = plan.platform.cluster.mode == "knative"
    annotations = {"serving.kserve.io/deploymentMode": "Knative" if knative else "Standard"}
    if knative:
        annotations["serving.knative.dev/progress-deadline"] = f"{start_seconds(plan)}s"
    if plan.pod_format > 1:  # the storage initializer needs the IAM role, and the model must not have it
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
        **scaling.predictor_fields(owner, plan),
        **({"timeout": _REQUEST_TIMEOUT_SECONDS} if knative else {}),
        "storageUris": [{"uri": each.uri, "mountPath": f"{_MOUNT_ROOT}/{each.role}"} for each in plan.artifacts],
        **_pod(owner, plan),
    }
    return make_manifest("InferenceService", metadata, {"predictor": predictor})


def disruption_budgets(owner: Owner, plan: Plan) -> list[Manifest]:
    """Lets a node drain evict one replica at a time. A lone replica gets no budget, as it would block the drain."""
    if plan.platform.cluster.replicas.min < 2:
        return []
    return [disruption_budget(owner, owner.endpoint_name(plan), plan.revision)]


def disruption_budget(owner: Owner, service: str, revision: str) -> Manifest:
    spec = {"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": _selector(service)}
    return make_manifest("PodDisruptionBudget", owner.metadata(service, "predictor", revision), spec)


def _selector(service: str) -> Manifest:
    return {"matchLabels": {SERVICE_LABEL: service}}


def _scratch_bytes(weight_bytes: int) -> int:
    return 4 * pods.GIB + weight_bytes // 8


def _pod(owner: Owner, plan: Plan) -> Manifest:
    cluster, size, weight_bytes = plan.platform.cluster, serving_class(plan), _artifact_bytes(plan)
    scratch = _scratch_bytes(weight_bytes)
    main = _container(owner, plan)
    devices = {size.gpu_resource: size.gpus}
    main["resources"] = pods.resources(size.cpus, size.memory_gib * pods.GIB, disk_bytes(weight_bytes), devices)
    # KServe fills a missing limit with one CPU, and the cluster refuses a request above its limit.
    main["resources"]["limits"]["cpu"] = main["resources"]["requests"]["cpu"]
    pod = pods.pod(cluster, size, PREDICTOR, main, scratch)
    # vLLM's processes talk through /dev/shm, which is 64 MiB unless a volume takes its place.
    shm_bytes = max(size.gpus, 1) * pods.GIB + weight_bytes // 16
    pod["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": pods.quantity(shm_bytes)}})
    main["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    if size.runtime_class:
        pod["runtimeClassName"] = size.runtime_class
    if cluster.mode == "standard":  # Knative drains by itself, and refuses these fields
        drain = plan.platform.serving.max_drain_seconds if plan.pod_format > 1 else plan.platform.serving.drain_seconds
        pod["terminationGracePeriodSeconds"] = cluster.deadlines.drain + math.ceil(drain) + 10
        if cluster.deadlines.drain:
            main["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", str(cluster.deadlines.drain)]}}}
    if cluster.mode == "standard" and plan.pod_format > 1:
        # A single replica has these too, so that scaling up restarts no pod. One node or zone must still suffice.
        spread = {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
        pod["topologySpreadConstraints"] = [
            {"topologyKey": key, **spread, "labelSelector": _selector(owner.endpoint_name(plan))}
            for key in ("kubernetes.io/hostname", "topology.kubernetes.io/zone")
        ]
    return pod


def _container(owner: Owner, plan: Plan) -> Manifest:
    folders = [word for each in plan.artifacts for word in (f"--{each.role}", f"{_MOUNT_ROOT}/{each.role}")]
    arguments = ["-m", "serving", *folders, "--host", "0.0.0.0", "--port", str(PORT)]
    variables = {**serving_class(plan).env, CONFIG_VARIABLE: _config_json(plan)}
    main = pods.container(CONTAINER, str(plan.platform.image), arguments, variables)
    if plan.key_fingerprint:
        main["env"].append(pods.env_from_secret(API_KEY_VARIABLE, owner.endpoint_name(plan)))
    ready = f"/v1/models/{plan.predictor.name}"
    return main | {
        "ports": [{"containerPort": PORT, "protocol": "TCP"}],
        "startupProbe": _probe(ready, _STARTUP_PROBE_SECONDS, math.ceil(start_seconds(plan) / _STARTUP_PROBE_SECONDS)),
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


def _config_json(plan: Plan) -> str:
    """Returns the predictor's JSON with `$` and `{{` escaped, so that nothing on the way expands it as a template."""
    text = plan.pod_config.replace("$", r"\u0024").replace("{{", r"\u007b\u007b")
    if (size := len(text.encode())) > _MAX_VARIABLE_BYTES:
        raise RefusedError(
            f"The templates and stopping words of {plan.submission_id} come to {size:,} bytes, "
            f"and a pod can be given {_MAX_VARIABLE_BYTES:,}. Shorten them."
        )
    return text


def _artifact_bytes(plan: Plan) -> int:
    return sum(artifact.facts.artifact_bytes for artifact in plan.artifacts)
