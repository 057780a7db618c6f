"""Manifests for one revision's predictor: an InferenceService, its PodDisruptionBudget and its API key's Secret."""

from dataclasses import replace
from typing import Any

from submission.errors import RefusedError
from submission.plan import Plan
from submission.settings.engines import ENGINE_TOKEN_VARIABLE
from submission.settings.placement import ServingClass
from submission.settings.serving import API_KEY_VARIABLE, CONFIG_VARIABLE
from targets.kubernetes.manifests import inference_service as service
from targets.kubernetes.manifests import pods
from targets.kubernetes.naming import ENGINE, Manifest, Owner, engine_object_name, predictor_name

# A predictor is idle most of the time, but needs a whole core or two to load a tokenizer.
_MIN_CPU_LIMIT = 2
# Linux refuses to start a program with a longer environment variable.
_MAX_VARIABLE_BYTES = 128 * 1024 - 64


def serving_class(plan: Plan) -> ServingClass:
    if plan.serving_class is None:
        raise RefusedError(f"No serving class of this platform was found to fit {plan.submission_id}.")
    return plan.serving_class


def key_secret(owner: Owner, plan: Plan, data: Any) -> Manifest:
    return pods.secret(_metadata(owner, plan), data)


def inference_service(owner: Owner, plan: Plan) -> Manifest:
    # This is a predictor that holds the weights itself, as those of earlier releases do.
    server = service.Server(
        _metadata(owner, plan),
        str(plan.platform.image),
        serving_class(plan),
        plan.artifacts,
        ready_path=f"/v1/models/{plan.predictor.name}",
        variables={CONFIG_VARIABLE: _config_json(plan)},
        secrets={API_KEY_VARIABLE: owner.endpoint_name(plan)} if plan.key_fingerprint else {},
        scratch_bytes=service.scratch_for(sum(artifact.artifact_bytes for artifact in plan.artifacts)),
    )
    return service.manifest(_on_engine(server, owner, plan, plan.engine.name) if plan.engine else server, plan)


def disruption_budgets(owner: Owner, plan: Plan) -> list[Manifest]:
    return [service.disruption_budget(_metadata(owner, plan))] if plan.platform.cluster.replicas.min > 1 else []


def engine_url(namespace: str, engine: str) -> str:
    return f"http://{predictor_name(engine_object_name(engine))}.{namespace}.svc"


def _metadata(owner: Owner, plan: Plan) -> Manifest:
    return owner.metadata(owner.endpoint_name(plan), "predictor", plan.revision)


def _on_engine(server: service.Server, owner: Owner, plan: Plan, engine: str) -> service.Server:
    return replace(
        server,
        metadata=server.metadata | {"labels": server.metadata["labels"] | {ENGINE: engine}},
        image=plan.platform.predictor_image or server.image,
        size=ServingClass.model_construct(name="predictor", gpus=0, **dict(plan.platform.cluster.predictor)),
        artifacts=[plan.adapter] if plan.adapter else [],
        secrets=server.secrets | {ENGINE_TOKEN_VARIABLE: engine_object_name(engine)},
        arguments=(
            "--engine",
            engine_url(owner.namespace, engine),
            "--caller",
            f"{owner.submission_id}.{owner.owner_id}",
        ),
        scratch_bytes=pods.GIB,
        min_cpu_limit=_MIN_CPU_LIMIT,
    )


def _config_json(plan: Plan) -> str:
    text = pods.literal_json(plan.pod_config)
    if (size := len(text.encode())) > _MAX_VARIABLE_BYTES:
        raise RefusedError(
            f"The templates and stopping words of {plan.submission_id} come to {size:,} bytes, "
            f"and a pod can be given {_MAX_VARIABLE_BYTES:,}. Shorten them."
        )
    return text
