"""Publishing by the Gateway API: the HTTPRoute, its gateway's verdict, and the Ingress that it replaces."""

import time

from submission.errors import SlipwayError
from submission.settings.cluster import RouteSettings
from targets.kubernetes import pods
from targets.kubernetes.api import KINDS, Api
from targets.kubernetes.naming import Manifest, Owner
from targets.reporter import Reporter

# On the readiness route's replies. It tells a gateway's answer from that of an Ingress with the same host.
_MARK = "X-Slipway-Gateway"
# A controller may judge a route before it has seen the route's Service.
_REFUSAL_SECONDS = 5
_REMEDIES = {
    "NotAllowedByListeners": "Let the listener's allowedRoutes take routes from the namespace {namespace}.",
    "NoMatchingListenerHostname": "Make route.host fit the listener's hostname.",
    "NoMatchingParent": "Check route.gateway against the Gateway's listeners.",
}


def parent(route: RouteSettings) -> Manifest:
    assert route.gateway
    named = route.gateway
    return pods.without_empty(name=named.name, namespace=named.namespace, sectionName=named.listener)


def http_route(route: RouteSettings, metadata: Manifest, host: str, service: str, ready_path: str) -> Manifest:
    assert route.gateway
    # Envoy's own default is 15 s.
    common = {"backendRefs": [{"name": service, "port": 80}], "timeouts": {"request": f"{route.timeout_seconds}s"}}
    mark = {"set": [{"name": _MARK, "value": route.gateway.name}]}
    rules = [
        {"matches": [{"path": {"type": "PathPrefix", "value": "/"}}], **common},
        # An exact path also outranks an Ingress in a controller that serves both.
        {
            "matches": [{"path": {"type": "Exact", "value": ready_path}}],
            "filters": [{"type": "ResponseHeaderModifier", "responseHeaderModifier": mark}],
            **common,
        },
    ]
    spec = {"parentRefs": [parent(route)], "hostnames": [host], "rules": rules}
    return {"apiVersion": KINDS["HTTPRoute"][0], "kind": "HTTPRoute", "metadata": metadata, "spec": spec}


def await_acceptance(api: Api, name: str, seconds: float, reporter: Reporter) -> None:
    """`seconds` is how long a controller may take to say anything."""
    started, refused_since = time.monotonic(), None
    while (refusal := _refusal(api.get("HTTPRoute", name) or {})) != "":
        now = time.monotonic()
        refused_since = (refused_since or now) if refusal else None
        if refused_since and now - refused_since > _REFUSAL_SECONDS:
            raise SlipwayError(f"The gateway does not take the HTTPRoute {name}: {refusal}")
        if not refusal and now - started > seconds:
            raise SlipwayError(
                f"The HTTPRoute {name} has no status after {seconds:g} s: no gateway picked it up. Check that "
                "route.gateway names a Gateway whose controller is running (`slipway doctor`)."
            )
        reporter.pause(0.2)


def _refusal(route: Manifest) -> str | None:
    """Empty once it is accepted, and None until its present form has been judged."""
    verdicts = [
        [each for each in status["conditions"] if _is_current(each, route)]
        for status in route.get("status", {}).get("parents") or []
    ]
    objections = [[each for each in verdict if each["status"] != "True"] for verdict in verdicts if verdict]
    if not objections or not all(objections):  # some controllers judge it once for each listener
        return "" if objections else None
    reason, message = objections[0][0]["reason"], objections[0][0].get("message", "").rstrip(".")
    if reason == "Pending":
        return None
    remedy = _REMEDIES.get(reason, "").format(namespace=route["metadata"]["namespace"])
    return f"{reason}{f' ({message})' if message else ''}. {remedy}".strip()


def _is_current(condition: Manifest, route: Manifest) -> bool:
    generation = route["metadata"]["generation"]
    is_verdict = condition["type"] in ("Accepted", "ResolvedRefs")
    return is_verdict and bool(condition.get("observedGeneration", generation) == generation)


def ingress_to_keep(api: Api, owner: Owner, route: Manifest, url: str) -> Manifest | None:
    """The Ingress that `route` replaces, as it is, for as long as the host's DNS has not been seen to lead past it."""
    live = api.get("Ingress", route["metadata"]["name"])
    if live is None or not owner.owns(live) or live["spec"]["rules"][0]["host"] not in route["spec"]["hostnames"]:
        return None
    if answers(url):
        return None
    metadata = route["metadata"] | {"annotations": live["metadata"].get("annotations", {})}
    return {"apiVersion": KINDS["Ingress"][0], "kind": "Ingress", "metadata": metadata, "spec": live["spec"]}


def answers(url: str) -> bool:
    """Whether `url` leads through its HTTPRoute for a client here."""
    import requests  # every command on a cluster loads this module, and few need it

    try:
        reply = requests.get(url.removesuffix(":predict"), timeout=5, allow_redirects=False)
    except requests.RequestException:
        return False
    return reply.ok and _MARK in reply.headers
