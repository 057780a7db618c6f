"""The platform file's sections that only the cluster target reads."""

import ipaddress
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from submission.base_model import Model, Real, Whole, omitted_if
from submission.names import matches_pattern
from submission.settings.placement import LABEL, ObjectName, Placement

_LabelValue = Annotated[str, Field(pattern=r"^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?$")]
Namespace = Annotated[str, Field(pattern=rf"^{LABEL}$")]


def _network(text: str) -> str:
    try:
        return str(ipaddress.ip_network(text))
    except ValueError:
        raise ValueError("must be a range of addresses such as 10.0.8.0/22, or one address") from None


Cidrs = tuple[Annotated[str, AfterValidator(_network)], ...]


def _kms_key(text: str) -> str:
    if not re.fullmatch(r"arn:[a-z-]+:kms:[a-z0-9-]+:\d{12}:(key/[\w-]+|alias/[\w/-]+)", text):
        raise ValueError("must be the ARN of a KMS key or of its alias, such as arn:aws:kms:REGION:ACCOUNT:key/ID")
    return text


def _patterns(value: object) -> object:
    if isinstance(value, str | bool):
        raise ValueError('must be a list of ids or patterns, such as [demo_v1], or ["*"] for every endpoint')
    return value


class Gateway(Model):
    """A Gateway of yours, which holds the certificate. It must allow routes from Slipway's namespace."""

    name: ObjectName
    namespace: Namespace | None = Field(None, description="Default: Slipway's own.")
    listener: ObjectName | None = Field(None, description="Default: every listener that takes the host.")


class RouteSettings(Model):
    """The stable address. Without `host` it can be called from inside the cluster only."""

    host: str | None = Field(None, description="Such as {name}.models.example.com; {namespace} may be used too.")
    scheme: Literal["https", "http"] = Field("https", description="How clients call `host`.")
    ingress_class: ObjectName | None = Field(None, description="Default: the cluster's default class.")
    tls_secret: ObjectName | None = Field(None, description="A certificate for every host. Default: the controller's.")
    annotations: dict[str, str] = Field({}, description="Put on each Ingress or HTTPRoute, for its controller.")
    probe_seconds: Real = Field(300, gt=0, description="How long `url` may take to lead to a new version.")
    gateway: Gateway | None = Field(None, description="Publish by HTTPRoute, in place of an Ingress.")
    timeout_seconds: Whole = Field(600, ge=1, le=86_400, description="How long a gateway waits for a whole reply.")

    @model_validator(mode="after")
    def _gateway_stands_alone(self) -> Self:
        if self.gateway and not self.host:
            raise ValueError("has a gateway, which also needs host")
        if self.gateway and (self.ingress_class or self.tls_secret):
            raise ValueError("has a gateway, which holds the certificate: remove ingress_class and tls_secret")
        return self

    @field_validator("host")
    @classmethod
    def _one_host_a_name(cls, host: str | None) -> str | None:
        if host is None:
            return None
        if "{name}" not in host:
            raise ValueError("must contain {name}, or every submission would get the same address")
        # A name and its namespace are together at most 52 characters long.
        longest = host.replace("{name}", "n" * 47).replace("{namespace}", "n" * 5)
        if not re.fullmatch(rf"{LABEL}(\.{LABEL})+", longest) or len(longest) > 253:
            raise ValueError("must be a lower-case host name without scheme or port, with room for a long {name}")
        return host


class Build(Placement):
    """The pod that quantizes. It needs no GPU, and a change rebuilds nothing."""

    cpus: Real = Field(2, ge=0.001, description="Requested, and not limited.")
    memory_gib: Real = Field(8, gt=0, description="Requested, and the limit.")
    retries: Whole = Field(2, ge=0, le=10, description="After a failure. Refused input is never retried.")


class Replicas(Model):
    """A change is applied in place, without a new revision, except one of `metric`."""

    min: Whole = Field(1, ge=0, description="0 scales an idle endpoint to nothing, and needs mode: knative.")
    max: Whole | None = Field(None, ge=1, description="Default: min, and at least 1.")
    target: Whole | None = Field(
        None, ge=1, description="Scale up past this: percent of CPU, or requests in flight a pod."
    )
    metric: Literal["cpu", "requests"] | None = Field(
        None, description="Default: cpu in standard mode, where requests needs KEDA; requests in knative mode."
    )

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.max is not None and self.max < self.min:
            raise ValueError(f"max is {self.max}, which is below min ({self.min})")
        return self

    @property
    def at_start(self) -> int:
        return max(self.min, 1)

    @property
    def at_most(self) -> int:
        return self.max or self.at_start


class Deadlines(Model):
    """In seconds. Builds and starts get `per_gib` more for each GiB that they move."""

    build: Whole = Field(900, ge=1, description="For a Job, the wait for a node included.")
    start: Whole = Field(900, ge=1, description="For an endpoint, the wait for a node included.")
    per_gib: Whole = Field(40, ge=0, description="The default allows for about 25 MB/s.")
    controller: Whole = Field(120, ge=1, description="For KServe to write a first status.")
    drain: Whole = Field(5, ge=0, description="A stopping pod takes new requests for this long, while routes catch up.")
    settle: Whole = Field(60, ge=0, description="A new revision keeps the old one's replicas, while metrics catch up.")


class Buckets(Model):
    existing: bool = Field(False, description="Use the buckets as they are; the platform stack never changes them.")
    kms_key: Annotated[str, AfterValidator(_kms_key)] | None = Field(
        None, description="The ARN of their key, or of its alias. Default: S3's own."
    )
    force_destroy: bool = Field(False, description="Destroying the platform deletes them, journal and all.")


class Monitoring(Model):
    prometheus: str | None = Field(
        None, pattern=r"^https?://[^\s@?#]+$", description="Its address as KEDA reaches it, for replicas.metric."
    )
    operator: bool = Field(False, description="Declare a PodMonitor and alerts for the Prometheus Operator.")
    labels: dict[str, _LabelValue] = Field({}, description="Put on both, for a Prometheus that selects them by label.")


class NetworkPolicy(Model):
    """What pods may be reached by, and what they may reach besides the cluster's DNS."""

    from_namespaces: tuple[Namespace, ...] = Field(
        description="Those that may call a predictor: your apps', the ingress controller's and Prometheus's."
    )
    s3_cidrs: Cidrs = Field((), description="The store's addresses. Not needed for a Service or an IP address.")
    sts_cidrs: Cidrs = Field((), description="The addresses of AWS STS, which IAM roles need.")
    hub_cidrs: Cidrs = Field((), description="What a build may reach for the Hub. Default: every public address.")
    extra_cidrs: Cidrs = Field((), description="For all pods, on any port: a node's DNS cache, or a proxy.")
    dns_namespace: Namespace = Field("kube-system", description="Where the cluster's DNS runs.")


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
    oldest_driver: Whole = Field(580, ge=0, description="The NVIDIA driver that the serving image needs, for `doctor`.")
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
    open_endpoints: Annotated[tuple[str, ...], BeforeValidator(_patterns)] = omitted_if(
        (), 'Ids or patterns of the submissions and channels that need no API key. ["*"] opens every one.'
    )
    monitoring: Monitoring = Monitoring()
    network_policy: NetworkPolicy | None = None

    @property
    def uses_keda(self) -> bool:
        return self.mode == "standard" and self.replicas.metric == "requests"

    def is_open(self, name: str) -> bool:
        """Whether the operator has written that this submission or channel needs no API key."""
        return any(matches_pattern(name, pattern) for pattern in self.open_endpoints)

    @model_validator(mode="after")
    def _replicas_fit_the_mode(self) -> Self:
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
        """What changes the predictor's pod, and so makes a new revision."""
        changing = {"mode": True, "image_pull_secrets": True, "deadlines": {"start", "per_gib", "drain"}}
        settings = self.model_dump(mode="json", exclude_defaults=True, include=changing)  # type: ignore[arg-type]
        settings["keda"] = self.uses_keda  # KServe copies the annotation that asks for it to the pod
        return {key: value for key, value in settings.items() if value}
