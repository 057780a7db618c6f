"""Manifests for a shared engine: an InferenceService, and the Secret with the token that its predictors send."""

from typing import Any

from submission.plan import Plan
from submission.settings.engines import ENGINE_CONFIG_VARIABLE, ENGINE_READY_PATH, ENGINE_TOKEN_VARIABLE
from targets.kubernetes.manifests import inference_service as service
from targets.kubernetes.manifests import pods
from targets.kubernetes.manifests.endpoint import serving_class
from targets.kubernetes.naming import Manifest, engine_metadata


def token_secret(namespace: str, engine: str, token: Any) -> Manifest:
    return pods.secret(engine_metadata(namespace, engine), {ENGINE_TOKEN_VARIABLE: token})


def inference_service(plan: Plan) -> Manifest:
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
        secrets={ENGINE_TOKEN_VARIABLE: metadata["name"]},
        arguments=("--as-engine",),
        scratch_bytes=service.scratch_for(weight_bytes)
        + (config.sharing.adapter_memory_bytes if has_adapter_files else 0),
    )
    return service.manifest(server, plan)
