"""The platform file's sections that only the cluster target reads."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from submission.model import Model, Real, Whole

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
ObjectName = Annotated[str, Field(pattern=rf"^{_LABEL}(\.{_LABEL})*$", max_length=253)]
Variables = dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str]

_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|ACCESS_KEY|API_KEY)(_|$)")
_RESERVED_VARIABLES = ("PYTHONPATH", "STORAGE_URI", "HOME", "TMPDIR", "SLIPWAY_PREDICTOR")


class Toleration(Model):
    """As in a pod."""

    key: str | None = None
    operator: Literal["Exists", "Equal"] = "Equal"
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None

    @model_validator(mode="after")
    def _operator_fits(self) -> Self:
        if self.operator == "Exists" and self.value is not None:
            raise ValueError("operator Exists takes no value")
        if self.operator == "Equal" and not self.key:
            raise ValueError("needs a key, or operator: Exists")
        return self


class Placement(Model):
    """Where a pod may run, and what else it is given."""

    node_selector: dict[str, str] = Field({}, description="Labels that the node must have.")
    tolerations: tuple[Toleration, ...] = Field((), description="Taints that the node may have.")
    env: Variables = Field({}, description="Further variables, such as HTTPS_PROXY. Never secrets: they are shown.")

    @field_validator("env")
    @classmethod
    def _plain_variables(cls, variables: dict[str, str]) -> dict[str, str]:
        for name in variables:
            if _SECRET_VARIABLE.search(name.upper()):
                raise ValueError(f"{name} looks like a secret, and these values appear in previews and in state")
            if name in _RESERVED_VARIABLES:
                raise ValueError(f"{name} is reserved by Slipway or KServe")
        return variables


class ServingClass(Placement):
    """One size of predictor pod. A submission gets the smallest that fits; a change rolls its endpoints."""

    name: str = Field(pattern=rf"^{_LABEL}$")
    gpus: Whole = Field(1, ge=0, le=16, description="Of one node; the model is split across them.")
    gpu_memory_gib: Real = Field(24, gt=0, description="Of each GPU.")
    gpu_resource: str = Field("nvidia.com/gpu", pattern=r"^\S+/\S+$", description="As the device plugin names it.")
    cpus: Real = Field(4, ge=0.001, description="Requested, and the limit.")
    memory_gib: Real = Field(32, gt=0, description="The pod's memory. Without GPUs, the model must fit in it.")
    runtime_class: ObjectName | None = Field(None, description="For clusters where GPUs need one, such as nvidia.")

    @property
    def capacity_bytes(self) -> int:
        return int((self.gpus * self.gpu_memory_gib if self.gpus else self.memory_gib) * 2**30)


DEFAULT_CLASSES = (
    ServingClass(name="small", gpu_memory_gib=24),
    ServingClass(name="medium", gpu_memory_gib=48),
    ServingClass(name="large", gpu_memory_gib=80, memory_gib=64),
    ServingClass(name="large-2", gpus=2, gpu_memory_gib=80, cpus=8, memory_gib=128),
    ServingClass(name="large-4", gpus=4, gpu_memory_gib=80, cpus=16, memory_gib=256),
)


class RouteSettings(Model):
    """The stable address. Without `host` it can be called from inside the cluster only."""

    host: str | None = Field(None, description="Such as {name}.models.example.com; {namespace} may be used too.")
    scheme: Literal["https", "http"] = Field("https", description="How clients call `host`.")
    ingress_class: ObjectName | None = Field(None, description="Default: the cluster's default class.")
    tls_secret: ObjectName | None = Field(None, description="A certificate for every host. Default: the controller's.")
    annotations: dict[str, str] = Field({}, description="Put on each Ingress, for its controller.")
    probe_seconds: Real = Field(300, gt=0, description="How long `url` may take to lead to a new version.")

    @field_validator("host")
    @classmethod
    def _one_host_a_name(cls, host: str | None) -> str | None:
        if host is None:
            return None
        if "{name}" not in host:
            raise ValueError("must contain {name}, or every submission would get the same address")
        # A name and its namespace are together at most 52 characters long.
        longest = host.replace("{name}", "n" * 47).replace("{namespace}", "n" * 5)
        if not re.fullmatch(rf"{_LABEL}(\.{_LABEL})+", longest) or len(longest) > 253:
            raise ValueError("must be a lower-case host name without scheme or port, with room for a long {name}")
        return host


class Build(Placement):
    """The pod that quantizes. It needs no GPU, and a change rebuilds nothing."""

    cpus: Real = Field(2, ge=0.001, description="Requested, and not limited.")
    memory_gib: Real = Field(8, gt=0, description="Requested, and the limit.")
    retries: Whole = Field(2, ge=0, le=10, description="After a failure. Refused input is never retried.")


class Replicas(Model):
    """A change is applied in place, without a new revision."""

    min: Whole = Field(1, ge=0, description="0 scales an idle endpoint to nothing, and needs mode: knative.")
    max: Whole | None = Field(None, ge=1, description="Default: min, and at least 1.")
    target: Whole | None = Field(
        None, ge=1, description="Scale up past this: percent of CPU (standard), or requests in flight a pod (knative)."
    )

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.max is not None and self.max < self.min:
            raise ValueError(f"max is {self.max}, which is below min ({self.min})")
        return self

    @property
    def at_start(self) -> int:
        return max(self.min, 1)


class Deadlines(Model):
    """In seconds. Builds and starts get `per_gib` more for each GiB that they move."""

    build: Whole = Field(900, ge=1, description="For a Job, the wait for a node included.")
    start: Whole = Field(900, ge=1, description="For an endpoint, the wait for a node included.")
    per_gib: Whole = Field(40, ge=0, description="The default allows for about 25 MB/s.")
    controller: Whole = Field(120, ge=1, description="For KServe to write a first status.")
    drain: Whole = Field(5, ge=0, description="A stopping pod takes new requests for this long, while routes catch up.")


class Buckets(Model):
    existing: bool = Field(False, description="Use the buckets as they are; the platform stack never changes them.")
    kms_key: str | None = Field(None, pattern=r"^arn:\S+$", description="The ARN of their key. Default: S3's own.")
    force_destroy: bool = Field(False, description="Destroying the platform deletes them, journal and all.")


class Cluster(Model):
    context: str | None = Field(None, min_length=1, description="The kubeconfig's context. Default: the current one.")
    mode: Literal["standard", "knative"] = Field("standard", description="KServe's mode; a change moves each `url`.")
    strategy: Literal["surge", "recreate"] = Field(
        "surge", description="surge starts a new version beside the old; recreate stops the old first, with downtime."
    )
    reach: Literal["auto", "direct", "ingress", "port-forward"] = Field(
        "auto", description="How the stress check gets to a pod. auto: direct inside the cluster, else port-forward."
    )
    domain: ObjectName = Field("cluster.local", description="The cluster's DNS suffix.")
    replicas: Replicas = Replicas()
    build: Build = Build()
    deadlines: Deadlines = Deadlines()
    image_pull_secrets: tuple[ObjectName, ...] = Field((), description="Secrets of yours in the namespace.")
    s3_endpoint: str | None = Field(
        None, pattern=r"^https?://[^\s/@]+/?$", description="The store as pods reach it. Default: s3.endpoint."
    )
    oidc_provider_arn: str | None = Field(
        None,
        pattern=r"^arn:[a-z-]+:iam::\d{12}:oidc-provider/\S+$",
        description="The EKS cluster's. With it pods get IAM roles (IRSA); without it, S3 keys from Secrets.",
    )
    buckets: Buckets = Buckets()
    existing_namespace: bool = Field(False, description="Use the namespace as it is, and never delete it.")
    pod_security: Literal["restricted", "baseline", "privileged"] = Field(
        "restricted", description="The level that the namespace enforces. Slipway's own containers meet restricted."
    )
    deployers: tuple[str, ...] = Field((), description="Kubernetes groups that may deploy and destroy submissions.")
    viewers: tuple[str, ...] = Field((), description="Kubernetes groups that may preview and read logs.")

    @model_validator(mode="after")
    def _replicas_fit_the_mode(self) -> Self:
        if self.mode == "standard" and self.replicas.min == 0:
            raise ValueError("replicas.min is 0, but only mode: knative can wake an endpoint that has no pod")
        if self.mode == "standard" and (self.replicas.target or 0) > 100:
            raise ValueError("replicas.target is a percentage of CPU in standard mode, so at most 100")
        return self

    def pod_settings(self) -> dict[str, Any]:
        """What changes the predictor's pod, and so makes a new revision."""
        changing = {"mode": True, "image_pull_secrets": True, "deadlines": {"start", "per_gib", "drain"}}
        settings = self.model_dump(mode="json", exclude_defaults=True, include=changing)  # type: ignore[arg-type]
        return {key: value for key, value in settings.items() if value}
