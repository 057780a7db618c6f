"""Manifests and URLs for a submission's stable route, and for a candidate revision, which is checked first."""

from submission.errors import RefusedError
from submission.names import kubernetes_name
from submission.plan import Plan
from submission.platform import Platform
from submission.settings.cluster import RouteSettings
from targets.kubernetes.client.api import make_manifest
from targets.kubernetes.manifests import pods
from targets.kubernetes.manifests.pods import PORT
from targets.kubernetes.naming import SERVICE_LABEL, Manifest, Owner, predictor_name

# While an Ingress has the same host, the HTTPRoute has a rule with no backend for this path, to tell the two apart.
GATEWAY_PROBE_PATH = "/slipway-gateway-probe"
# Slipway probes the address itself. Pulumi would wait for an Ingress's load balancer, which some never report.
_SKIP_AWAIT = {"pulumi.com/skipAwait": "true"}


def route_objects(owner: Owner, plan: Plan) -> list[Manifest]:
    """Returns the stable route's manifests. Only the first names the revision, so the switch is one write."""
    platform, endpoint = plan.platform, owner.endpoint_name(plan)
    is_knative = platform.cluster.mode == "knative"
    metadata = owner.metadata(_route_name(owner, is_knative), "route", annotations=_SKIP_AWAIT)
    objects = [_knative_route(metadata, endpoint) if is_knative else service(metadata, {SERVICE_LABEL: endpoint})]
    if platform.route.host:
        objects.append(external_route(owner, platform.route, is_knative, owner.name, objects[0]))
    return objects


def revision_of(found: Manifest) -> str:
    """Returns the revision that a stable Service or Knative Route leads to, or "" for one that leads to a router."""
    spec = found["spec"]
    name = (spec.get("selector") or {}).get(SERVICE_LABEL) or spec.get("traffic", [{}])[0].get("configurationName", "")
    return str(name).removesuffix(predictor_name("")).rpartition("-")[2]


def route_url(owner: Owner, plan: Plan) -> str:
    platform = plan.platform
    if platform.route.host:
        return external_origin(platform, owner.name) + plan.predict_path
    return stable_origin(owner, platform.cluster.mode == "knative", platform.cluster.domain) + plan.predict_path


def stable_origin(owner: Owner, is_knative: bool, domain: str = "") -> str:
    """Returns the address inside the cluster that leads to a stack's current revision. Pods need no `domain`."""
    return f"http://{_route_name(owner, is_knative)}.{owner.namespace}.svc.{domain}".removesuffix(".")


def candidate_objects(owner: Owner, plan: Plan) -> list[Manifest]:
    """Returns manifests that give the revision its own host, if its check has to go through the ingress."""
    endpoint = owner.endpoint_name(plan)
    if not _is_checked_via_ingress(plan.platform):
        return []
    is_knative = plan.platform.cluster.mode == "knative"
    backend = make_manifest("Route" if is_knative else "Service", {"name": predictor_name(endpoint)}, {})
    return [external_route(owner, plan.platform.route, is_knative, endpoint, backend, plan.revision)]


def candidate_url(owner: Owner, plan: Plan) -> str:
    platform, endpoint = plan.platform, owner.endpoint_name(plan)
    if _is_checked_via_ingress(platform):
        return external_origin(platform, endpoint) + plan.predict_path
    return f"http://{predictor_name(endpoint)}.{platform.namespace}.svc.{platform.cluster.domain}{plan.predict_path}"


def _is_checked_via_ingress(platform: Platform) -> bool:
    if platform.cluster.reach == "ingress" and not platform.route.host:
        raise RefusedError("The platform file has cluster.reach: ingress, which also needs route.host.")
    return platform.cluster.reach == "ingress"


def _route_name(owner: Owner, is_knative: bool) -> str:
    # Knative makes a Service named after its Route, and would not take over the one of standard mode.
    return kubernetes_name(owner.submission_id, owner.namespace, "kn") if is_knative else owner.name


def host_name(route: RouteSettings, namespace: str, name: str) -> str:
    return str(route.host).replace("{name}", name).replace("{namespace}", namespace)


def external_origin(platform: Platform, name: str) -> str:
    return f"{platform.route.scheme}://{host_name(platform.route, platform.namespace, name)}"


def service(metadata: Manifest, selector: dict[str, str]) -> Manifest:
    spec = {"selector": selector, "ports": [{"name": "http", "port": 80, "targetPort": PORT}]}
    return make_manifest("Service", metadata, spec)


def _knative_route(metadata: Manifest, endpoint: str) -> Manifest:
    """Returns a Knative Route. Requests pass through Knative's gateway, which holds them while it starts a pod."""
    metadata["labels"]["networking.knative.dev/visibility"] = "cluster-local"
    spec = {"traffic": [{"configurationName": predictor_name(endpoint), "latestRevision": True, "percent": 100}]}
    return make_manifest("Route", metadata, spec)


def external_route(
    owner: Owner, route: RouteSettings, is_knative: bool, name: str, backend: Manifest, part: str = ""
) -> Manifest:
    """Returns the Ingress, HTTPRoute or DomainMapping that publishes `backend` under the host for `name`."""
    host, service = host_name(route, owner.namespace, name), backend["metadata"]["name"]
    metadata = owner.metadata(name, "route", part, route.annotations | _SKIP_AWAIT)
    if is_knative:
        spec = pods.without_empty(
            ref={"apiVersion": backend["apiVersion"], "kind": backend["kind"], "name": service},
            tls=route.tls_secret and {"secretName": route.tls_secret},
        )
        metadata["name"] = host
        return make_manifest("DomainMapping", metadata, spec)
    if route.gateway:
        return _http_route(route, metadata, host, service)
    path = {"path": "/", "pathType": "Prefix", "backend": {"service": {"name": service, "port": {"number": 80}}}}
    tls = pods.without_empty(hosts=[host], secretName=route.tls_secret)
    spec = pods.without_empty(
        ingressClassName=route.ingress_class,
        rules=[{"host": host, "http": {"paths": [path]}}],
        tls=[tls] if route.scheme == "https" else None,
    )
    return make_manifest("Ingress", metadata, spec)


def with_probe_rule(http_route: Manifest) -> Manifest:
    # An exact path also outranks an Ingress in a controller that serves both.
    rules = [*http_route["spec"]["rules"], {"matches": [{"path": {"type": "Exact", "value": GATEWAY_PROBE_PATH}}]}]
    return http_route | {"spec": http_route["spec"] | {"rules": rules}}


def _http_route(route: RouteSettings, metadata: Manifest, host: str, service: str) -> Manifest:
    """The route has no filters, since several gateways refuse them."""
    assert route.gateway
    gateway = route.gateway
    parent = pods.without_empty(name=gateway.name, namespace=gateway.namespace, sectionName=gateway.listener)
    rule = {
        "matches": [{"path": {"type": "PathPrefix", "value": "/"}}],
        "backendRefs": [{"name": service, "port": 80}],
        "timeouts": {"request": f"{route.timeout_seconds}s"},  # Envoy's own default is 15 s
    }
    return make_manifest("HTTPRoute", metadata, {"parentRefs": [parent], "hostnames": [host], "rules": [rule]})
