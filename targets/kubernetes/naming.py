"""What a submission's objects are called, and the labels that say whose they are. Both are stored formats."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from stack_state.site import Site
from submission.names import kubernetes_name, s3_name
from submission.plan import ArtifactPlan, Plan

Manifest = dict[str, Any]

BUILDER = "slipway-builder"
PREDICTOR = "slipway-predictor"

MANAGED = "app.kubernetes.io/part-of"
COMPONENT = "app.kubernetes.io/component"
SUBMISSION = "slipway/submission"
BACKEND = "slipway/backend"
# Groups the objects of one build or one revision, which go together.
PART = "slipway/part"
SERVICE_LABEL = "serving.kserve.io/inferenceservice"

# KEDA's webhook refuses a ScaledObject whose HPA, keda-hpa-<name>-predictor, has more than 63 characters.
_MAX_NAME_WITH_KEDA = 63 - len("keda-hpa-") - len("-predictor")
# The shapes of the names that revisions have, and that KServe and Knative derive from those.
_LIKE_A_REVISION = re.compile(r"-predictor(-|$)|-[0-9a-f]{8}$")


@dataclass(frozen=True)
class Owner:
    """One stack. Another backend may hold a stack of the same name, whose objects are not ours."""

    submission_id: str
    namespace: str
    backend: str

    @classmethod
    def of(cls, site: Site) -> "Owner":
        return cls(site.submission_id, str(site.namespace), site.owner_id)

    @property
    def labels(self) -> dict[str, str]:
        return {MANAGED: "slipway", SUBMISSION: self.submission_id, BACKEND: self.backend}

    def selector(self, **more: str) -> str:
        """Matches this stack's objects; `part` and `component` narrow it."""
        narrowed = {{"part": PART, "component": COMPONENT}[key]: value for key, value in more.items()}
        return selector(self.labels | narrowed)

    def owns(self, found: Manifest) -> bool:
        return bool(self.labels.items() <= found["metadata"].get("labels", {}).items())

    def metadata(
        self, name: str, component: str, part: str = "", annotations: dict[str, str] | None = None
    ) -> Manifest:
        labels = {
            "app.kubernetes.io/name": s3_name(self.submission_id),
            "app.kubernetes.io/instance": self.submission_id,
            COMPONENT: component,
            **self.labels,
            **({PART: part, "app.kubernetes.io/version": part} if part else {}),
        }
        annotated = {"annotations": dict(annotations)} if annotations else {}
        return {"name": name, "namespace": self.namespace, "labels": labels, **annotated}

    @property
    def name(self) -> str:
        """The route's name. Two ids can share it; the first to deploy reserves it."""
        name = kubernetes_name(self.submission_id, self.namespace)
        return kubernetes_name(self.submission_id, self.namespace, "route") if _LIKE_A_REVISION.search(name) else name

    def job_name(self, artifact: ArtifactPlan) -> str:
        # The id is hashed in, so that no other id, however it is spelt, gives this name for the same checkpoint.
        return kubernetes_name(self.submission_id, self.namespace, _hash(self.submission_id + artifact.digest, 10))

    def endpoint_name(self, plan: Plan) -> str:
        # A revision that began before pod format 3 keeps its longer name, which older KEDA releases accept.
        if plan.platform.cluster.uses_keda and plan.pod_format > 2:
            return kubernetes_name(self.submission_id, self.namespace, plan.revision, _MAX_NAME_WITH_KEDA)
        return kubernetes_name(self.submission_id, self.namespace, plan.revision)


def predictor_name(endpoint: str) -> str:
    """What KServe calls the Service, and the Deployment or Knative Service, of an InferenceService."""
    return f"{endpoint}-predictor"


def keys_name(account: str) -> str:
    """The Secret that holds an account's S3 keys."""
    return f"{account}-s3"


def selector(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


def _hash(text: str, length: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]
