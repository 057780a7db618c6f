"""Manifests and URLs for a submission's stable route, and for a candidate revision, which is checked first."""

from submission.errors import RefusedError
from submission.names import kubernetes_name
from submission.plan import Plan
from submission.platform import Platform
from submission.settings.cluster import RouteSettings
from targets.kubernetes.client.api import make_manifest
from targets.kubernetes.manifests import pods
from targets.kubernetes.manifests.inference_service import PORT
from targets.kubernetes.naming import SERVICE_LABEL, Manifest, Owner, predictor_name

# The gateway adds this to readiness replies, which tells them from those of an Ingress with the same host.
GATEWAY_HEADER = "X-Slipway-Gateway"
# Slipway probes the address itself. Pulumi would wait for an Ingress's load balancer, which some never report.
_SKIP_AWAIT = {"pulumi.com/skipAwait": "true"}


def route_objects(owner: Owner, plan: Plan) -> list[Manifest]:
    """Returns the stable route's manifests. Only the first names the revision, so the switch is one write."""
    platform, endpoint = plan.platform, owner.endpoint_name(plan)
    name = _route_name(owner, platform)
    stable = _knative_route if platform.cluster.mode == "knative" else _service
    objects = [stable(owner.metadata(name, "route", annotations=_SKIP_AWAIT), endpoint)]
    if platform.route.host:
        objects.append(_external_route(owner, plan, owner.name, name, part=""))
    return objects


def route_url(owner: Owner, plan: Plan) -> str:
    platform = plan.platform
    published = platform.route.host and external_origin(platform, owner.name)
    return (published or _internal_origin(platform, _route_name(owner, platform))) + plan.predict_path


def candidate_objects(owner: Owner, plan: Plan) -> list[Manifest]:
    """Returns manifests that give the revision its own host, if its check has to go through the ingress."""
    endpoint = owner.endpoint_name(plan)
    if not _is_checked_via_ingress(plan.platform):
        return []
    return [_external_route(owner, plan, endpoint, predictor_name(endpoint), plan.revision)]


def candidate_url(owner: Owner, plan: Plan) -> str:
    platform, endpoint = plan.platform, owner.endpoint_name(plan)
    if _is_checked_via_ingress(platform):
        return external_origin(platform, endpoint) + plan.predict_path
    return _internal_origin(platform, predictor_name(endpoint)) + plan.predict_path


def _is_checked_via_ingress(platform: Platform) -> bool:
    if platform.cluster.reach == "ingress" and not platform.route.host:
        raise RefusedError("The platform file has cluster.reach: ingress, which also needs route.host.")
    return platform.cluster.reach == "ingress"


def _route_name(owner: Owner, platform: Platform) -> str:
    # Knative makes a Service named after its Route, and would not take over the one of standard mode.
    knative = platform.cluster.mode == "knative"
    return kubernetes_name(owner.submission_id, owner.namespace, "kn") if knative else owner.name


def host_name(route: RouteSettings, namespace: str, name: str) -> str:
    return str(route.host).replace("{name}", name).replace("{namespace}", namespace)


def external_origin(platform: Platform, name: str) -> str:
    return f"{platform.route.scheme}://{host_name(platform.route, platform.namespace, name)}"


def _internal_origin(platform: Platform, service: str) -> str:
    return f"http://{service}.{platform.namespace}.svc.{platform.cluster.domain}"


def _service(metadata: Manifest, endpoint: str) -> Manifest:
    spec = {"selector": {SERVICE_LABEL: endpoint}, "ports": [{"name": "http", "port": 80, "targetPort": PORT}]}
    return make_manifest("Service", metadata, spec)


def _knative_route(metadata: Manifest, endpoint: str) -> Manifest:
    """Returns a Knative Route. Requests pass through Knative's gateway, which holds them while it starts a pod."""
    metadata["labels"]["networking.knative.dev/visibility"] = "cluster-local"
    spec = {"traffic": [{"configurationName": predictor_name(endpoint), "latestRevision": True, "percent": 100}]}
    return make_manifest("Route", metadata, spec)


def _external_route(owner: Owner, plan: Plan, name: str, service: str, part: str) -> Manifest:
    """Returns the Ingress, HTTPRoute or DomainMapping that publishes `service` under the host for `name`."""
    platform = plan.platform
    route, host = platform.route, host_name(platform.route, platform.namespace, name)
    metadata = owner.metadata(name, "route", part, route.annotations | _SKIP_AWAIT)
    if platform.cluster.mode == "knative":
        spec = pods.without_empty(
            ref={"apiVersion": "serving.knative.dev/v1", "kind": "Route", "name": service},
            tls=route.tls_secret and {"secretName": route.tls_secret},
        )
        metadata["name"] = host
        return make_manifest("DomainMapping", metadata, spec)
    if route.gateway:
        return _http_route(route, metadata, host, service, plan.predict_path.removesuffix(":predict"))
    path = {"path": "/", "pathType": "Prefix", "backend": {"service": {"name": service, "port": {"number": 80}}}}
    tls = pods.without_empty(hosts=[host], secretName=route.tls_secret)
    spec = pods.without_empty(
        ingressClassName=route.ingress_class,
        rules=[{"host": host, "http": {"paths": [path]}}],
        tls=[tls] if route.scheme == "https" else None,
    )
    return make_manifest("Ingress", metadata, spec)


def parent_ref(route: RouteSettings) -> Manifest:
    assert route.gateway
    gateway = route.gateway
    return pods.without_empty(name=gateway.name, namespace=gateway.namespace, sectionName=gateway.listener)


def _http_route(route: RouteSettings, metadata: Manifest, host: str, service: str, ready_path: str) -> Manifest:
    assert route.gateway
    # Envoy's own default is 15 s.
    common = {"backendRefs": [{"name": service, "port": 80}], "timeouts": {"request": f"{route.timeout_seconds}s"}}
    header = {"set": [{"name": GATEWAY_HEADER, "value": route.gateway.name}]}
    add_header = {"type": "ResponseHeaderModifier", "responseHeaderModifier": header}
    rules = [
        {"matches": [{"path": {"type": "PathPrefix", "value": "/"}}], **common},
        # An exact path also outranks an Ingress in a controller that serves both.
        {"matches": [{"path": {"type": "Exact", "value": ready_path}}], "filters": [add_header], **common},
    ]
    spec = {"parentRefs": [parent_ref(route)], "hostnames": [host], "rules": rules}
    return make_manifest("HTTPRoute", metadata, spec)
