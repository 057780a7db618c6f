"""Manifests for `cluster.network_policy`. The policies select pods by label, so enabling them restarts no pod."""

import ipaddress
import re
from urllib.parse import urlsplit

from submission.errors import RefusedError
from submission.platform import Platform
from targets.buckets import pod_s3_access
from targets.kubernetes.client.api import make_manifest
from targets.kubernetes.manifests import pods
from targets.kubernetes.manifests.accounts import platform_metadata
from targets.kubernetes.naming import COMPONENT, PART_OF, Manifest

_SERVICE_HOST = re.compile(r"[^.:]+(?:\.(?P<namespace>[^.]+)\.svc(?:\..+)?)?")
_PUBLIC_BLOCKS = [
    {
        "cidr": "0.0.0.0/0",
        "except": ["10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16"],
    },
    {"cidr": "2000::/3"},
]


def policies(platform: Platform) -> list[Manifest]:
    settings = platform.cluster.network_policy
    if settings is None:
        return []
    if platform.cluster.oidc_provider_arn and not settings.sts_cidrs:
        raise RefusedError(
            "Pods get their IAM roles from AWS STS, so cluster.network_policy needs sts_cidrs: "
            "the subnets of your VPC endpoint for it."
        )
    # Policies see the pod's port, and some DNS pods listen on 5353 behind their Service's 53.
    dns_ports = [{"port": port, "protocol": protocol} for port in (53, 5353) for protocol in ("UDP", "TCP")]
    s3_url = pod_s3_access(platform).endpoint or "https://s3.amazonaws.com"
    dns = {"to": [_namespaces((settings.dns_namespace,))], "ports": dns_ports}
    shared = [
        dns,
        _to_server(platform, s3_url, settings.s3_cidrs, "s3_cidrs"),
        *([_to_cidrs(settings.sts_cidrs, 443)] if settings.sts_cidrs else []),
        *([_to_cidrs(settings.extra_cidrs)] if settings.extra_cidrs else []),
    ]
    engine_url = platform.serving.vllm.url
    engine = [_to_server(platform, engine_url, settings.extra_cidrs, "extra_cidrs")] if engine_url else []
    internet = {"to": [{"ipBlock": block} for block in _PUBLIC_BLOCKS]}
    hub = _to_cidrs(settings.hub_cidrs) if settings.hub_cidrs else internet
    # Build pods are never let in, even if `from_namespaces` includes the platform's own namespace.
    no_builds = {"podSelector": {"matchExpressions": [{"key": COMPONENT, "operator": "NotIn", "values": ["build"]}]}}
    callers = [{"from": [_namespaces(settings.from_namespaces) | no_builds]}] if settings.from_namespaces else []
    # Under Knative predictors and routers call through Knative's gateway, which is among the callers.
    via_gateway = settings.from_namespaces if platform.cluster.mode == "knative" else ()
    gateway = [_namespaces(via_gateway)] if via_gateway else []
    from_routers = {"from": [_pods("router")]}
    return [
        _policy(
            platform, "predictor", [*callers, from_routers], [*shared, *engine, {"to": [_pods("engine"), *gateway]}]
        ),
        # Prometheus and Knative are among the callers. Only predictors have the token that a call needs.
        _policy(platform, "engine", [{"from": [_pods("predictor")]}, *callers], shared + engine),
        _policy(platform, "build", [], [*shared, hub]),
        _policy(platform, "router", callers, [*shared, {"to": [_pods("predictor"), *gateway]}]),
    ]


def _pods(component: str) -> Manifest:
    return {"podSelector": {"matchLabels": {PART_OF: "slipway", COMPONENT: component}}}


def _policy(platform: Platform, component: str, ingress: list[Manifest], egress: list[Manifest]) -> Manifest:
    spec = pods.without_empty(
        **_pods(component),
        policyTypes=["Ingress", "Egress"],
        ingress=ingress,
        egress=egress,
    )
    return make_manifest("NetworkPolicy", platform_metadata(platform, f"slipway-{component}"), spec)


def _to_server(platform: Platform, url: str, cidrs: tuple[str, ...], setting: str) -> Manifest:
    """Returns an egress rule for `url`. A NetworkPolicy can name addresses and namespaces, but not hosts."""
    address = urlsplit(url)
    host, port = address.hostname or "", address.port or (443 if address.scheme == "https" else 80)
    if service := _SERVICE_HOST.fullmatch(host):  # any port, since the Service's may differ from its pods'
        return {"to": [_namespaces((service["namespace"] or platform.namespace,))]}
    try:
        return _to_cidrs(cidrs or (str(ipaddress.ip_network(host)),), port)
    except ValueError:
        raise RefusedError(
            f"Pods must reach {host}, and a NetworkPolicy cannot name a host. "
            f"Give its addresses in cluster.network_policy.{setting}."
        ) from None


def _namespaces(names: tuple[str, ...]) -> Manifest:
    named = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": list(names)}
    return {"namespaceSelector": {"matchExpressions": [named]}}


def _to_cidrs(cidrs: tuple[str, ...], port: int | None = None) -> Manifest:
    ports = [{"port": port, "protocol": "TCP"}] if port else None
    return pods.without_empty(to=[{"ipBlock": {"cidr": cidr}} for cidr in cidrs], ports=ports)
