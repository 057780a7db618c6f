"""The InferenceService and the PodDisruptionBudget of one server: a predictor or a shared engine."""

import math
from dataclasses import dataclass, field

from submission.plan import ArtifactPlan, Plan
from submission.settings.placement import ServingClass
from targets.kubernetes.client.api import make_manifest
from targets.kubernetes.manifests import pods, scaling
from targets.kubernetes.manifests.pods import PORT
from targets.kubernetes.naming import PREDICTOR, SERVICE_LABEL, Manifest

CONTAINER = "kserve-container"

_MOUNT_ROOT = "/mnt/models"
_STARTUP_PROBE_SECONDS = 2
_REQUEST_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Server:
    """One use of `python -m serving`. The plan that it belongs to gives the settings that all servers share."""

    metadata: Manifest
    image: str
    size: ServingClass
    # Each artifact that KServe downloads is passed by the option of its name.
    artifacts: list[ArtifactPlan]
    ready_path: str
    variables: dict[str, str]
    # The Secret of each secret variable.
    secrets: dict[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()
    scratch_bytes: int = pods.GIB
    min_cpu_limit: float = 0
    # True if a container of its own pod downloads the artifacts, in place of KServe.
    has_downloader: bool = False
    readiness_seconds: int = 5

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    @property
    def mounts(self) -> list[tuple[ArtifactPlan, str]]:
        """Returns what KServe downloads, and to which folder."""
        return [] if self.has_downloader else [(each, f"{_MOUNT_ROOT}/{each.name}") for each in self.artifacts]

    @property
    def artifact_bytes(self) -> int:
        return sum(artifact.artifact_bytes for artifact in self.artifacts)


def start_seconds(plan: Plan) -> int:
    """Returns the timeout for a pod to become ready. It covers the weights, for which a predictor may wait too."""
    deadlines, weight_bytes = (
        plan.platform.cluster.deadlines,
        sum(each.artifact_bytes for each in plan.engine_artifacts),
    )
    return pods.deadline_seconds(deadlines.start, deadlines.per_gib, weight_bytes)


def read_start_seconds(service: Manifest) -> int:
    """Reads the timeout of `start_seconds` back from an InferenceService's startup probe."""
    probe = service["spec"]["predictor"]["containers"][0]["startupProbe"]
    return int(probe["periodSeconds"] * probe["failureThreshold"])


def scratch_for(weight_bytes: int) -> int:
    """Returns the scratch space of a server that loads this many bytes of weights."""
    return 4 * pods.GIB + weight_bytes // 8


def manifest(server: Server, plan: Plan) -> Manifest:
    knative = plan.platform.cluster.mode == "knative"
    annotations = {"serving.kserve.io/deploymentMode": "Knative" if knative else "Standard"}
    if knative:
        annotations["serving.knative.dev/progress-deadline"] = f"{start_seconds(plan)}s"
    if plan.pod_format > 1:  # the storage initializer needs the IAM role, and the model must not have it
        annotations["eks.amazonaws.com/skip-containers"] = f"{CONTAINER},queue-proxy"
    if plan.platform.cluster.uses_keda:
        annotations["serving.kserve.io/autoscalerClass"] = "keda"
        annotations |= {"prometheus.io/scrape": "true", "prometheus.io/port": str(PORT)}
    # KServe would otherwise publish an engine, or a revision that has not passed its check.
    labels = server.metadata["labels"] | {"networking.kserve.io/visibility": "cluster-local"}
    if knative:  # KServe keeps this label out of the revision's template, so adding it restarts no pod
        labels["networking.knative.dev/visibility"] = "cluster-local"
    downloads = [{"uri": artifact.uri, "mountPath": folder} for artifact, folder in server.mounts]
    predictor = {
        **scaling.predictor_fields(server.metadata, plan),
        **({"timeout": _REQUEST_TIMEOUT_SECONDS} if knative else {}),
        **pods.without_empty(storageUris=downloads),
        **_pod(server, plan),
    }
    metadata = server.metadata | {"labels": labels, "annotations": annotations}
    return make_manifest("InferenceService", metadata, {"predictor": predictor})


def disruption_budget(metadata: Manifest, labels: dict[str, str] | None = None) -> Manifest:
    """Lets a node drain evict one replica at a time. A lone replica must have none, as it would block the drain."""
    selector = {"matchLabels": labels or {SERVICE_LABEL: metadata["name"]}}
    spec = {"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": selector}
    return make_manifest("PodDisruptionBudget", metadata, spec)


def _pod(server: Server, plan: Plan) -> Manifest:
    cluster, size, main = plan.platform.cluster, server.size, _container(server, plan)
    disk_bytes, devices = server.artifact_bytes + server.scratch_bytes, {size.gpu_resource: size.gpus}
    main["resources"] = pods.resources(size.cpus, size.memory_gib * pods.GIB, disk_bytes, devices)
    # KServe fills a missing limit with one CPU, and the cluster refuses a request above its limit.
    main["resources"]["limits"]["cpu"] = pods.cpu_quantity(max(size.cpus, server.min_cpu_limit))
    pod = pods.pod(cluster, size, PREDICTOR, main, server.scratch_bytes)
    if any(not artifact.unmerged for artifact in server.artifacts):
        # vLLM's processes talk through /dev/shm, which is 64 MiB unless a volume takes its place.
        shm_bytes = max(size.gpus, 1) * pods.GIB + server.artifact_bytes // 16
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
        # A single replica has these too, so that scaling up restarts no pod.
        pod["topologySpreadConstraints"] = pods.spread({SERVICE_LABEL: server.name})
    return pod


def _container(server: Server, plan: Plan) -> Manifest:
    folders = [word for artifact, folder in server.mounts for word in (f"--{artifact.name}", folder)]
    arguments = ["-m", "serving", *server.arguments, *folders, "--host", "0.0.0.0", "--port", str(PORT)]
    main = pods.container(CONTAINER, server.image, arguments, server.size.env | server.variables)
    main["env"] += [pods.env_from_secret(variable, secret) for variable, secret in server.secrets.items()]
    failures = math.ceil(start_seconds(plan) / _STARTUP_PROBE_SECONDS)
    return main | {
        "ports": [{"containerPort": PORT, "protocol": "TCP"}],
        "startupProbe": pods.probe(server.ready_path, _STARTUP_PROBE_SECONDS, failures),
        "readinessProbe": pods.probe(server.ready_path, server.readiness_seconds, 15 // server.readiness_seconds),
        "livenessProbe": pods.probe("/healthz", 10, 6),
    }
