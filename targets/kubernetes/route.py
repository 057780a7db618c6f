"""The stable address of a submission, and the address at which a revision is checked before it gets traffic."""

from submission.errors import RefusedError
from submission.names import kubernetes_name
from submission.plan import Plan
from submission.platform import Platform
from submission.settings.cluster import RouteSettings
from targets.kubernetes import gateway, pods
from targets.kubernetes.endpoint import PORT
from targets.kubernetes.naming import SERVICE_LABEL, Manifest, Owner, predictor_name

# Slipway probes the address itself. Pulumi would wait for an Ingress's load balancer, which some never report.
_UNAWAITED = {"pulumi.com/skipAwait": "true"}


def route_objects(owner: Owner, plan: Plan) -> list[Manifest]:
    """Only the first of them names the revision, so the switch is one write."""
    platform, endpoint = plan.platform, owner.endpoint_name(plan)
    name = _route_name(owner, platform)
    stable = _knative_route if platform.cluster.mode == "knative" else _service
    objects = [stable(owner.metadata(name, "route", annotations=_UNAWAITED), endpoint)]
    if platform.route.host:
        objects.append(_published(owner, plan, owner.name, name, part=""))
    return objects


def route_url(owner: Owner, plan: Plan) -> str:
    platform = plan.platform
    published = platform.route.host and outside(platform, owner.name)
    return (published or _inside(platform, _route_name(owner, platform))) + plan.predict_path


def candidate_objects(owner: Owner, plan: Plan) -> list[Manifest]:
    """A host of the revision's own, where the check goes through the ingress."""
    endpoint = owner.endpoint_name(plan)
    if not _checked_from_outside(plan.platform):
        return []
    return [_published(owner, plan, endpoint, predictor_name(endpoint), plan.revision)]


def candidate_url(owner: Owner, plan: Plan) -> str:
    platform, endpoint = plan.platform, owner.endpoint_name(plan)
    if _checked_from_outside(platform):
        return outside(platform, endpoint) + plan.predict_path
    return _inside(platform, predictor_name(endpoint)) + plan.predict_path


def _checked_from_outside(platform: Platform) -> bool:
    if platform.cluster.reach == "ingress" and not platform.route.host:
        raise RefusedError("The platform file has cluster.reach: ingress, which also needs route.host.")
    return platform.cluster.reach == "ingress"


def _route_name(owner: Owner, platform: Platform) -> str:
    # Knative makes a Service named after its Route, and would not take over the one of standard mode.
    knative = platform.cluster.mode == "knative"
    return kubernetes_name(owner.submission_id, owner.namespace, "kn") if knative else owner.name


def host_name(route: RouteSettings, namespace: str, name: str) -> str:
    return str(route.host).replace("{name}", name).replace("{namespace}", namespace)


def _host(platform: Platform, name: str) -> str:
    return host_name(platform.route, platform.namespace, name)


def outside(platform: Platform, name: str) -> str:
    return f"{platform.route.scheme}://{_host(platform, name)}"


def _inside(platform: Platform, service: str) -> str:
    return f"http://{service}.{platform.namespace}.svc.{platform.cluster.domain}"


def _service(metadata: Manifest, endpoint: str) -> Manifest:
    spec = {"selector": {SERVICE_LABEL: endpoint}, "ports": [{"name": "http", "port": 80, "targetPort": PORT}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


def _knative_route(metadata: Manifest, endpoint: str) -> Manifest:
    """Requests pass through Knative's gateway, which holds them while it wakes a pod."""
    metadata["labels"]["networking.knative.dev/visibility"] = "cluster-local"
    spec = {"traffic": [{"configurationName": predictor_name(endpoint), "latestRevision": True, "percent": 100}]}
    return {"apiVersion": "serving.knative.dev/v1", "kind": "Route", "metadata": metadata, "spec": spec}


def _published(owner: Owner, plan: Plan, name: str, service: str, part: str) -> Manifest:
    """Publishes `service` under the host that the template gives for `name`."""
    platform = plan.platform
    route, host = platform.route, _host(platform, name)
    metadata = owner.metadata(name, "route", part, route.annotations | _UNAWAITED)
    if platform.cluster.mode == "knative":
        spec = pods.without_empty(
            ref={"apiVersion": "serving.knative.dev/v1", "kind": "Route", "name": service},
            tls=route.tls_secret and {"secretName": route.tls_secret},
        )
        metadata["name"] = host
        return {
            "apiVersion": "serving.knative.dev/v1beta1",
            "kind": "DomainMapping",
            "metadata": metadata,
            "spec": spec,
        }
    if route.gateway:
        return gateway.http_route(route, metadata, host, service, plan.predict_path.removesuffix(":predict"))
    path = {"path": "/", "pathType": "Prefix", "backend": {"service": {"name": service, "port": {"number": 80}}}}
    tls = pods.without_empty(hosts=[host], secretName=route.tls_secret)
    spec = pods.without_empty(
        ingressClassName=route.ingress_class,
        rules=[{"host": host, "http": {"paths": [path]}}],
        tls=[tls] if route.scheme == "https" else None,
    )
    return {"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": metadata, "spec": spec}
