"""Manifests for a shared engine: its server's InferenceService and assignment, and the token of its predictors."""

import hashlib
import json
from typing import Any

from stack_state.site import USAGE_PREFIX
from submission.assignment import ASSIGNMENT_FILE, Assignment
from submission.plan import Plan
from submission.settings.engines import (
    COMPILE_KEY_VARIABLE,
    ENGINE_CONFIG_VARIABLE,
    ENGINE_READY_PATH,
    ENGINE_TOKEN_VARIABLE,
)
from submission.usage import POD_USAGE_FOLDER, USAGE_URI_VARIABLE, USAGE_VARIABLE, UsageSettings
from targets.buckets import pod_s3_access
from targets.kubernetes.client.api import make_manifest
from targets.kubernetes.manifests import build, pods
from targets.kubernetes.manifests import inference_service as service
from targets.kubernetes.manifests.endpoint import serving_class
from targets.kubernetes.naming import (
    COMPILE_KEY_SECRET,
    ENGINE,
    POOLED,
    PREDICTOR,
    SERVER,
    SERVICE_LABEL,
    Manifest,
    assignment_name,
    engine_metadata,
    engine_object_name,
    predictor_name,
    s3_secret_name,
)

DOWNLOADER = "downloader"
MODELS = "/models"

_ASSIGNMENTS = "/assignment"


def token_secret(namespace: str, engine: str, token: Any) -> Manifest:
    return pods.secret(engine_metadata(namespace, engine), {ENGINE_TOKEN_VARIABLE: token})


def assignment(plan: Plan) -> Assignment:
    """Returns the engine's assignment, which still lacks its token."""
    assert plan.engine
    name, reward = plan.engine.name, plan.reward.uri if plan.reward else None
    return Assignment(id=name, model=plan.weights.uri, reward=reward, compiled=plan.compile_cache_uri, engine=name)


def with_token(given: Assignment, token: str) -> Assignment:
    """Each life of an engine has another token, and so its server takes it for a new assignment."""
    return given.model_copy(update={"token": token, "id": hashlib.sha256(token.encode()).hexdigest()[:12]})


def assignment_secret(namespace: str, server: str, data: Any) -> Manifest:
    return pods.secret(engine_metadata(namespace, server) | {"name": assignment_name(server)}, {ASSIGNMENT_FILE: data})


def inference_service(plan: Plan) -> Manifest:
    """Nothing in it names the weights, so that its pods can take another assignment without a restart."""
    assert plan.engine
    config, metadata = plan.engine.config, engine_metadata(plan.platform.namespace, plan.engine.name)
    weight_bytes = sum(artifact.artifact_bytes for artifact in plan.engine_artifacts)
    # vLLM reads adapters from files.
    has_adapter_files = config.sharing.max_adapter_rank and config.serving.starts_vllm
    server = service.Server(
        metadata,
        str(plan.platform.image),
        serving_class(plan),
        plan.engine_artifacts,
        ready_path=ENGINE_READY_PATH,
        variables={ENGINE_CONFIG_VARIABLE: pods.literal_json(config.model_dump_json(exclude_defaults=True))},
        arguments=("--as-engine", f"{_ASSIGNMENTS}/{ASSIGNMENT_FILE}", "--cache", MODELS, "--downloader"),
        scratch_bytes=service.scratch_for(weight_bytes)
        + (config.sharing.adapter_memory_bytes if has_adapter_files else 0),
        has_downloader=True,
        readiness_seconds=2,
    )
    manifest = service.manifest(server, plan)
    pod, downloader = manifest["spec"]["predictor"], _downloader(plan)
    main = pod["containers"][0]
    main["env"].append(pods.env_from_secret(COMPILE_KEY_VARIABLE, COMPILE_KEY_SECRET, optional=True))
    usage = UsageSettings(folder=f"{MODELS}/{POD_USAGE_FOLDER}", serving_class=server.size.name, gpus=server.size.gpus)
    main["env"].append({"name": USAGE_VARIABLE, "value": usage.model_dump_json()})
    main["volumeMounts"] += _mounts()
    secret = {"secretName": assignment_name(plan.engine.name)}
    pod["volumes"] += [{"name": "models", "emptyDir": {}}, {"name": "assignment", "secret": secret}]
    # A sidecar starts before the main image is pulled. Knative allows none, and KServe needs its container first.
    if plan.platform.cluster.mode == "knative":
        pod["containers"].append(downloader)
    else:
        pod["initContainers"] = [downloader | {"restartPolicy": "Always"}]
    return manifest


def on_server(manifest: Manifest, server: str) -> Manifest:
    """Returns an engine's InferenceService as that of a pool's server."""
    renamed: Manifest = json.loads(json.dumps(manifest).replace(manifest["metadata"]["labels"][ENGINE], server))
    renamed["metadata"]["labels"][POOLED] = "true"
    return renamed


def service_name(engine: str) -> str:
    return predictor_name(engine_object_name(engine))


def server_service(namespace: str, engine: str, server: str) -> Manifest:
    """Returns the Service that leads an engine's predictors to a pool's server. It is named as KServe would name it."""
    metadata: Manifest = engine_metadata(namespace, engine) | {"name": service_name(engine)}
    metadata["labels"][SERVER] = server
    ports = [{"name": "http", "port": 80, "targetPort": pods.PORT}]
    return make_manifest("Service", metadata, {"selector": {SERVICE_LABEL: engine_object_name(server)}, "ports": ports})


def _mounts() -> list[Manifest]:
    return [
        {"name": "models", "mountPath": MODELS},
        {"name": "assignment", "mountPath": _ASSIGNMENTS, "readOnly": True},
    ]


def _downloader(plan: Plan) -> Manifest:
    """It reaches S3 as a build does. It shares no home folder with the engine, which could leave it code to run."""
    platform = plan.platform
    variables = pod_s3_access(platform).environment() | platform.cluster.build.env | {"HOME": "/", "TMPDIR": "/"}
    variables[USAGE_URI_VARIABLE] = f"s3://{platform.models_bucket}/{USAGE_PREFIX}"
    arguments = ["-m", "serving.downloader", f"{_ASSIGNMENTS}/{ASSIGNMENT_FILE}", MODELS]
    container = pods.container(DOWNLOADER, str(platform.build_image or platform.image), arguments, variables)
    if not platform.cluster.oidc_provider_arn:
        container["env"] += [pods.env_from_secret(name, s3_secret_name(PREDICTOR)) for name in build.KEY_VARIABLES]
    resources = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"cpu": "4", "memory": "1Gi"}}
    return container | {"volumeMounts": _mounts(), "resources": resources}
