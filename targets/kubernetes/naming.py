"""The names of a stack's Kubernetes objects, and the labels that say who owns them. Both are stored formats."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from stack_state.site import Site
from submission.names import dashed_id, kubernetes_name
from submission.plan import ArtifactPlan, Plan

Manifest = dict[str, Any]

# The service accounts.
BUILDER = "slipway-builder"
PREDICTOR = "slipway-predictor"
# Only the router of a channel with an arena uses this one.
ROUTER = "slipway-router"
# The Secret with which engines sign what vLLM compiles. No submission's object has a dot in its name.
COMPILE_KEY_SECRET = "slipway.compile-key"

# The label keys.
PART_OF = "app.kubernetes.io/part-of"
COMPONENT = "app.kubernetes.io/component"
SUBMISSION = "slipway/submission"
# The value is the stack's owner id, a hash of its Pulumi backend and organization.
BACKEND = "slipway/backend"
# The value is a build's digest or a revision. Objects with the same value are removed together.
PART = "slipway/part"
# The value is a shared engine's name, on the engine's objects and on those of its predictors.
ENGINE = "slipway/engine"
# An engine of a pool runs on a server with a name of its own, which is the value of `ENGINE` on the server's objects.
# The first label marks those. The second, on the engine's Service, names its server, and the third a spare's pool.
POOLED, SERVER, SPARE = "slipway/pooled", "slipway/server", "slipway/spare"
SERVICE_LABEL = "serving.kserve.io/inferenceservice"
ANY_SUBMISSION = f"{PART_OF}=slipway,{SUBMISSION}"

# KEDA's webhook refuses a ScaledObject whose HPA, keda-hpa-<name>-predictor, has more than 63 characters.
_MAX_NAME_WITH_KEDA = 63 - len("keda-hpa-") - len("-predictor")
# Matches the names of revisions and engines, and those that KServe and Knative derive from them.
_REVISION_NAME = re.compile(r"-predictor(-|$)|-[0-9a-f]{8}$|^engine-[0-9a-f]{12}$")


@dataclass(frozen=True)
class Owner:
    """The stack that owns a set of objects. `owner_id` tells it from a stack of the same name in another backend."""

    submission_id: str
    namespace: str
    owner_id: str

    @classmethod
    def from_site(cls, site: Site) -> "Owner":
        return cls(site.submission_id, str(site.namespace), site.owner_id)

    @property
    def labels(self) -> dict[str, str]:
        return {PART_OF: "slipway", SUBMISSION: self.submission_id, BACKEND: self.owner_id}

    def selector(self, **more: str) -> str:
        """Returns a label selector for this stack's objects, narrowed by `part` and `component` if given."""
        narrowed = {{"part": PART, "component": COMPONENT}[key]: value for key, value in more.items()}
        return selector(self.labels | narrowed)

    def owns(self, found: Manifest) -> bool:
        return bool(self.labels.items() <= found["metadata"].get("labels", {}).items())

    def metadata(
        self, name: str, component: str, part: str = "", annotations: dict[str, str] | None = None
    ) -> Manifest:
        labels = {
            "app.kubernetes.io/name": dashed_id(self.submission_id),
            "app.kubernetes.io/instance": self.submission_id,
            COMPONENT: component,
            **self.labels,
            **({PART: part, "app.kubernetes.io/version": part} if part else {}),
        }
        annotated = {"annotations": dict(annotations)} if annotations else {}
        return {"name": name, "namespace": self.namespace, "labels": labels, **annotated}

    @property
    def name(self) -> str:
        """Returns the route's name. Two submission ids can map to one name; the first to deploy reserves it."""
        name = kubernetes_name(self.submission_id, self.namespace)
        return kubernetes_name(self.submission_id, self.namespace, "route") if _REVISION_NAME.search(name) else name

    def job_name(self, artifact: ArtifactPlan) -> str:
        # The id is hashed in, so that no other id, however it is spelt, gives this name for the same checkpoint.
        suffix = hashlib.sha256((self.submission_id + artifact.digest).encode()).hexdigest()[:10]
        return kubernetes_name(self.submission_id, self.namespace, suffix)

    def endpoint_name(self, plan: Plan) -> str:
        # A revision that began before pod format 3 keeps its longer name, which older KEDA releases accept.
        if plan.platform.cluster.uses_keda and plan.pod_format > 2:
            return kubernetes_name(self.submission_id, self.namespace, plan.revision, _MAX_NAME_WITH_KEDA)
        return kubernetes_name(self.submission_id, self.namespace, plan.revision)


def engine_object_name(engine: str) -> str:
    return f"engine-{engine}"


def engine_labels(engine: str | None = None) -> dict[str, str]:
    """Returns the labels of one shared engine's objects, or those common to all. They name no stack."""
    return {PART_OF: "slipway", COMPONENT: "engine", **({ENGINE: engine} if engine else {})}


def engine_metadata(namespace: str, engine: str) -> Manifest:
    return {"name": engine_object_name(engine), "namespace": namespace, "labels": engine_labels(engine)}


def assignment_name(server: str) -> str:
    return f"{engine_object_name(server)}-assignment"


def predictor_name(endpoint: str) -> str:
    """Returns KServe's name for the Service, and the Deployment or Knative Service, of an InferenceService."""
    return f"{endpoint}-predictor"


def s3_secret_name(account: str) -> str:
    return f"{account}-s3"


def selector(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())
