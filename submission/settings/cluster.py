"""The platform file's sections that only the cluster target reads."""

import ipaddress
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from submission.base_model import FrozenModel, Integer, Number, omitted_if
from submission.names import matches_pattern
from submission.settings.placement import LABEL, ObjectName, Placement

_LabelValue = Annotated[str, Field(pattern=r"^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?$")]
Namespace = Annotated[str, Field(pattern=rf"^{LABEL}$")]


def _validate_cidr(text: str) -> str:
    try:
        return str(ipaddress.ip_network(text))
    except ValueError:
        raise ValueError("must be a range of addresses such as 10.0.8.0/22, or one address") from None


Cidrs = tuple[Annotated[str, AfterValidator(_validate_cidr)], ...]


def _validate_kms_key(text: str) -> str:
    if not re.fullmatch(r"arn:[a-z-]+:kms:[a-z0-9-]+:\d{12}:(key/[\w-]+|alias/[\w/-]+)", text):
        raise ValueError("must be the ARN of a KMS key or of its alias, such as arn:aws:kms:REGION:ACCOUNT:key/ID")
    return text


def _require_pattern_list(value: object) -> object:
    if isinstance(value, str | bool):
        raise ValueError('must be a list of ids or patterns, such as [demo_v1], or ["*"] for every endpoint')
    return value


class Gateway(FrozenModel):
    """An existing Gateway, which holds the certificate. It must allow routes from Slipway's namespace."""

    name: ObjectName = Field(description="The Gateway's name.")
    namespace: Namespace | None = Field(None, description="Its namespace; by default Slipway's.")
    listener: ObjectName | None = Field(None, description="Its listener; by default any.")


class RouteSettings(FrozenModel):
    """An endpoint's stable address. Without `host` it can be called only from inside the cluster."""

    host: str | None = Field(None, description="The public host pattern, with `{name}` and optionally `{namespace}`.")
    scheme: Literal["https", "http"] = Field("https", description="How clients call `host`.")
    ingress_class: ObjectName | None = Field(None, description="Overrides the default IngressClass.")
    tls_secret: ObjectName | None = Field(None, description="Overrides the ingress controller's certificate.")
    annotations: dict[str, str] = Field({}, description="Added to each Ingress or HTTPRoute.")
    probe_seconds: Number = Field(300, gt=0, description="How long `url` may take to reach a new version.")
    gateway: Gateway | None = Field(None, description="Publishes by HTTPRoute instead of Ingress.")
    timeout_seconds: Integer = Field(600, ge=1, le=86_400, description="How long a gateway waits for a reply.")

    @model_validator(mode="after")
    def _validate_gateway(self) -> Self:
        if self.gateway and not self.host:
            raise ValueError("has a gateway, which also needs host")
        if self.gateway and (self.ingress_class or self.tls_secret):
            raise ValueError("has a gateway, which holds the certificate: remove ingress_class and tls_secret")
        return self

    @field_validator("host")
    @classmethod
    def _validate_host(cls, host: str | None) -> str | None:
        if host is None:
            return None
        if "{name}" not in host:
            raise ValueError("must contain {name}, or every submission would get the same address")
        # A name and its namespace are together at most 52 characters long.
        longest = host.replace("{name}", "n" * 47).replace("{namespace}", "n" * 5)
        if not re.fullmatch(rf"{LABEL}(\.{LABEL})+", longest) or len(longest) > 253:
            raise ValueError("must be a lower-case host name without scheme or port, with room for a long {name}")
        return host


class BuildSettings(Placement):
    """The pod that quantizes. It needs no GPU, and a change rebuilds nothing."""

    cpus: Number = Field(2, ge=0.001, description="CPU request, with no limit.")
    memory_gib: Number = Field(8, gt=0, description="Memory request and limit.")
    retries: Integer = Field(2, ge=0, le=10, description="Retries of a failed build.")


class PredictorPodSettings(Placement):
    """A predictor's pod, which formats prompts and calls its engine. It needs no GPU."""

    cpus: Number = Field(0.25, ge=0.001, description="CPU request; the limit is this or 2, whichever is more.")
    memory_gib: Number = Field(1, gt=0, description="Memory request and limit.")


class RouterPodSettings(Placement):
    """The pods of each channel's router. They run `predictor_image`, and need no GPU."""

    replicas: Integer = Field(2, ge=2, description="Pods for each channel; one uses at most one core.")
    cpus: Number = Field(0.25, ge=0.001, description="CPU request, with no limit.")
    memory_gib: Number = Field(1, gt=0, description="Memory request and limit.")


class ReplicaBounds(FrozenModel):
    min: Integer = Field(1, ge=1, description="The fewest replicas.")
    max: Integer | None = Field(None, ge=1, description="The most replicas; by default `min`.")

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.effective_max < self.min:
            raise ValueError(f"max is {self.max}, which is below min ({self.min})")
        return self

    @property
    def effective_max(self) -> int:
        return self.max or self.min


class ReplicaSettings(ReplicaBounds):
    """Autoscaling settings. A change is applied in place, except that one of `metric` makes a new revision."""

    min: Integer = Field(1, ge=0, description="The fewest replicas; 0 needs Knative.")
    target: Integer | None = Field(None, ge=1, description="CPU percentage, or requests per pod, to scale at.")
    metric: Literal["cpu", "requests"] | None = Field(
        None, description="By default `cpu`, or `requests` under Knative; elsewhere `requests` needs KEDA."
    )

    @property
    def initial_count(self) -> int:
        return max(self.min, 1)

    @property
    def effective_max(self) -> int:
        return self.max or self.initial_count


class Deadlines(FrozenModel):
    build: Integer = Field(900, ge=1, description="For a build Job, including scheduling.")
    start: Integer = Field(900, ge=1, description="For an endpoint, including scheduling.")
    per_gib: Integer = Field(40, ge=0, description="Added to `build` and `start` for each GiB transferred.")
    controller: Integer = Field(120, ge=1, description="For KServe's first status.")
    drain: Integer = Field(5, ge=0, description="A stopping pod accepts requests this long.")
    settle: Integer = Field(60, ge=0, description="A new revision keeps the old replica count this long.")


class Buckets(FrozenModel):
    existing: bool = Field(False, description="Uses existing buckets unchanged.")
    kms_key: Annotated[str, AfterValidator(_validate_kms_key)] | None = Field(
        None, description="The ARN of a KMS key or alias."
    )
    force_destroy: bool = Field(False, description="Destroying the platform deletes their contents.")


class Monitoring(FrozenModel):
    prometheus: str | None = Field(None, pattern=r"^https?://[^\s@?#]+$", description="Prometheus's URL, for KEDA.")
    operator: bool = Field(False, description="Declares a PodMonitor, alerts and a dashboard.")
    labels: dict[str, _LabelValue] = Field({}, description="Added to the PodMonitor and alerts.")


class NetworkPolicy(FrozenModel):
    from_namespaces: tuple[Namespace, ...] = Field(description="Namespaces that may call predictors.")
    s3_cidrs: Cidrs = Field((), description="The store's addresses, unless it is a Service or IP.")
    sts_cidrs: Cidrs = Field((), description="AWS STS's addresses, for IAM roles.")
    hub_cidrs: Cidrs = Field((), description="The Hub's addresses; by default all public ones.")
    extra_cidrs: Cidrs = Field((), description="Open to all pods, on any port.")
    dns_namespace: Namespace = Field("kube-system", description="Where DNS runs.")


class ClusterSettings(FrozenModel):
    context: str | None = Field(None, min_length=1, description="The kubeconfig context; by default the current one.")
    mode: Literal["standard", "knative"] = Field("standard", description="KServe's mode; a change moves each `url`.")
    strategy: Literal["surge", "recreate"] = Field(
        "surge", description="`recreate` stops the old version first, with downtime."
    )
    reach: Literal["auto", "direct", "ingress", "port-forward"] = Field(
        "auto", description="How the gate reaches pods; `auto` port-forwards from outside the cluster."
    )
    domain: ObjectName = Field("cluster.local", description="The cluster's DNS suffix.")
    replicas: ReplicaSettings = Field(ReplicaSettings(), description="Autoscaling of each engine and predictor.")
    build: BuildSettings = Field(BuildSettings(), description="The pod that quantizes.")
    predictor: PredictorPodSettings = omitted_if(PredictorPodSettings(), "The pod that calls an engine.")
    router: RouterPodSettings = omitted_if(RouterPodSettings(), "The pods that route a channel's requests.")
    deadlines: Deadlines = Field(Deadlines(), description="Deadlines, in seconds.")
    image_pull_secrets: tuple[ObjectName, ...] = Field((), description="Names of your pull Secrets.")
    oldest_driver: Integer = Field(580, ge=0, description="The NVIDIA driver that `doctor` requires.")
    s3_endpoint: str | None = Field(
        None, pattern=r"^https?://[^\s/@]+/?$", description="Overrides `s3.endpoint` for pods."
    )
    oidc_provider_arn: str | None = Field(
        None,
        pattern=r"^arn:[a-z-]+:iam::\d{12}:oidc-provider/\S+$",
        description="Gives pods on EKS IAM roles (IRSA) instead of S3 keys.",
    )
    buckets: Buckets = Field(Buckets(), description="How the platform stack manages the buckets.")
    existing_namespace: bool = Field(False, description="Uses an existing namespace unchanged.")
    pod_security: Literal["restricted", "baseline", "privileged"] = Field(
        "restricted", description="The namespace's Pod Security level."
    )
    deployers: tuple[str, ...] = Field((), description="Kubernetes groups that may deploy and destroy.")
    viewers: tuple[str, ...] = Field((), description="Kubernetes groups that may preview and read logs.")
    open_endpoints: Annotated[tuple[str, ...], BeforeValidator(_require_pattern_list)] = omitted_if(
        (), "Id patterns that need no API key."
    )
    monitoring: Monitoring = Field(Monitoring(), description="Prometheus integration.")
    network_policy: NetworkPolicy | None = Field(None, description="Isolates pods with NetworkPolicies.")

    @property
    def uses_keda(self) -> bool:
        return self.mode == "standard" and self.replicas.metric == "requests"

    def is_open(self, name: str) -> bool:
        """Returns whether `open_endpoints` exempts this submission or channel from needing an API key."""
        return any(matches_pattern(name, pattern) for pattern in self.open_endpoints)

    @model_validator(mode="after")
    def _validate_scaling(self) -> Self:
        if self.mode == "standard" and self.replicas.min == 0:
            raise ValueError("replicas.min is 0, but only mode: knative can wake an endpoint that has no pod")
        if self.mode == "standard" and not self.uses_keda and (self.replicas.target or 0) > 100:
            raise ValueError("replicas.target is a percentage of CPU, so at most 100, unless the metric is requests")
        if self.mode == "knative" and self.replicas.metric == "cpu":
            raise ValueError("replicas.metric is cpu, but mode: knative scales on requests")
        if self.uses_keda and not self.monitoring.prometheus:
            raise ValueError("replicas.metric is requests, which also needs monitoring.prometheus")
        return self

    def pod_settings(self) -> dict[str, Any]:
        """Returns the non-default settings that change the predictor's pod, and so make a new revision."""
        pod_fields = {"mode": True, "image_pull_secrets": True, "deadlines": {"start", "per_gib", "drain"}}
        settings = self.model_dump(mode="json", exclude_defaults=True, include=pod_fields)  # type: ignore[arg-type]
        settings["keda"] = self.uses_keda  # KServe copies the annotation that selects KEDA to the pod
        return {key: value for key, value in settings.items() if value}
