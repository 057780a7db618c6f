"""Manifests for building one artifact: a Job on CPUs, and the Secret with its Hugging Face token."""

from typing import Any

from submission.errors import RefusedError
from submission.plan import ArtifactPlan
from submission.platform import Platform
from targets.buckets import pod_s3_access
from targets.kubernetes.manifests import pods
from targets.kubernetes.naming import BUILDER, Manifest, Owner, s3_secret_name

CONTAINER = "quantize"
TOKEN_VARIABLE = "HF_TOKEN"
KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


def token_secret(owner: Owner, artifact: ArtifactPlan, data: Any) -> Manifest:
    """Returns the Secret, which exists even without a token so that the Job is the same whoever runs `up`."""
    return pods.secret(owner.metadata(owner.job_name(artifact), "build", artifact.digest), data)


def job(owner: Owner, platform: Platform, artifact: ArtifactPlan) -> Manifest:
    cluster = platform.cluster
    # Slipway follows the Job itself, to show its progress and its own message, so Pulumi waits only for it to exist.
    # `skipAwait` would also skip the wait for its deletion, and a retry would then meet the Job that it replaces.
    annotations = {"pulumi.com/waitFor": "jsonpath={.metadata.uid}", "pulumi.com/replaceUnready": "true"}
    metadata = owner.metadata(owner.job_name(artifact), "build", artifact.digest, annotations)
    refusal = {"containerName": CONTAINER, "operator": "In", "values": [RefusedError.exit_code]}
    size = artifact.source_bytes + artifact.artifact_bytes
    spec = {
        "backoffLimit": cluster.build.retries,
        "activeDeadlineSeconds": pods.deadline_seconds(cluster.deadlines.build, cluster.deadlines.per_gib, size),
        "podFailurePolicy": {
            "rules": [
                {"action": "FailJob", "onExitCodes": refusal},
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            ]
        },
        "template": {"metadata": {"labels": metadata["labels"]}, "spec": _pod(owner, platform, artifact)},
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _pod(owner: Owner, platform: Platform, artifact: ArtifactPlan) -> Manifest:
    build = platform.cluster.build
    # The build image has no torch.
    image = str((not artifact.facts.needs_transformers and platform.build_image) or platform.image)
    variables = pod_s3_access(platform).environment() | build.env
    main = pods.container(CONTAINER, image, artifact.build_arguments(), variables)
    main["env"].append(pods.env_from_secret(TOKEN_VARIABLE, owner.job_name(artifact), optional=True))
    if not platform.cluster.oidc_provider_arn:
        main["env"] += [pods.env_from_secret(variable, s3_secret_name(BUILDER)) for variable in KEY_VARIABLES]
    # Weights stream through memory, so the disk does not grow with the model.
    main["resources"] = pods.resources(build.cpus, build.memory_gib * pods.GIB, pods.GIB, {})
    return pods.pod(platform.cluster, build, BUILDER, main, pods.GIB) | {"restartPolicy": "Never"}
