"""Waits until a route works: the gateway has accepted its HTTPRoute, and its URL leads to the right revision."""

import time
from http import HTTPStatus
from urllib.parse import urljoin

from http_support.headers import TABLE_HEADER
from stack_state.site import Site
from submission.errors import SlipwayError
from submission.settings.serving import REVISION_HEADER
from targets import http_client
from targets.kubernetes.client.api import Api, ApiError, make_manifest
from targets.kubernetes.client.port_forward import reachable_url
from targets.kubernetes.manifests.route import GATEWAY_PROBE_PATH
from targets.kubernetes.naming import Manifest, Owner
from targets.reporter import Reporter

# Nodes and an ingress's replicas take a switch at different times, so one good answer proves little.
_ANSWERS_IN_A_ROW = 5
# A controller may judge a route before it has seen the route's Service.
_REJECTION_GRACE_SECONDS = 5
_REMEDIES = {
    "NotAllowedByListeners": "Let the listener's allowedRoutes take routes from the namespace {namespace}.",
    "NoMatchingListenerHostname": "Make route.host fit the listener's hostname.",
    "NoMatchingParent": "Check route.gateway against the Gateway's listeners.",
}


def wait_until_accepted(api: Api, name: str, timeout: float, reporter: Reporter) -> None:
    """Waits until the gateway accepts the HTTPRoute. `timeout` applies only while it has no status."""
    started, rejected_since = time.monotonic(), None
    while (rejection := _rejection(api.get("HTTPRoute", name) or {})) != "":
        now = time.monotonic()
        rejected_since = (rejected_since or now) if rejection else None
        if rejected_since and now - rejected_since > _REJECTION_GRACE_SECONDS:
            raise SlipwayError(f"The gateway does not take the HTTPRoute {name}: {rejection}")
        if not rejection and now - started > timeout:
            raise SlipwayError(
                f"The HTTPRoute {name} has no status after {timeout:g} s: no gateway picked it up. Check that "
                "route.gateway names a Gateway whose controller is running (`slipway doctor`)."
            )
        reporter.pause(0.2)


def _rejection(route: Manifest) -> str | None:
    """Returns why the route was rejected, "" if it was accepted, or None if this generation has no status yet."""
    by_parent = [
        [each for each in status["conditions"] if _is_current(each, route)]
        for status in route.get("status", {}).get("parents") or []
    ]
    failures = [[each for each in conditions if each["status"] != "True"] for conditions in by_parent if conditions]
    if not failures or not all(failures):  # some controllers judge the route once for each listener
        return "" if failures else None
    reason, message = failures[0][0]["reason"], failures[0][0].get("message", "").rstrip(".")
    if reason == "Pending":
        return None
    remedy = _REMEDIES.get(reason, "").format(namespace=route["metadata"]["namespace"])
    return f"{reason}{f' ({message})' if message else ''}. {remedy}".strip()


def _is_current(condition: Manifest, route: Manifest) -> bool:
    generation = route["metadata"]["generation"]
    is_relevant = condition["type"] in ("Accepted", "ResolvedRefs")
    return is_relevant and bool(condition.get("observedGeneration", generation) == generation)


def ingress_to_keep(api: Api, owner: Owner, route: Manifest, url: str) -> Manifest | None:
    """Returns the live Ingress that `route` replaces, until the host is seen to lead through the gateway."""
    live = api.get("Ingress", route["metadata"]["name"])
    if live is None or not owner.owns(live) or live["spec"]["rules"][0]["host"] not in route["spec"]["hostnames"]:
        return None
    if is_served_by_gateway(url):
        return None
    metadata = route["metadata"] | {"annotations": live["metadata"].get("annotations", {})}
    return make_manifest("Ingress", metadata, live["spec"])


def is_served_by_gateway(url: str) -> bool:
    """Returns whether a request for `url` from this machine goes through its HTTPRoute.

    If the host works but the probe's path never reaches Slipway, the rule of `with_probe_rule` has caught it.
    """
    try:
        for _ in range(_ANSWERS_IN_A_ROW):
            caught = http_client.send(urljoin(url, GATEWAY_PROBE_PATH), 5)
            reached_slipway = REVISION_HEADER in caught.headers or TABLE_HEADER in caught.headers
            if reached_slipway or not http_client.send(url.removesuffix(":predict"), 5).ok:
                return False
    except OSError:
        return False
    return True


def wait_for_revision(site: Site, url: str, revision: str, timeout: float, reporter: Reporter) -> None:
    """Waits until `url` leads to `revision`. The readiness route needs no API key, and generates nothing."""
    deadline, successes, last = time.monotonic() + timeout, 0, None
    while successes < _ANSWERS_IN_A_ROW:
        problem = probe(site, url, revision)
        successes = 0 if problem else successes + 1
        if problem and time.monotonic() > deadline:
            raise SlipwayError(
                f"{url} did not lead to revision {revision} within {timeout:g} s (route.probe_seconds): {problem}. "
                "Check the host's DNS, certificate and ingress class. If only the cluster can reach it, set "
                "cluster.reach: port-forward."
            )
        if problem and problem != last:
            reporter.report(f"waiting: {(last := problem)}")
        reporter.pause(0.5 if problem else 0.1)


def probe(site: Site, url: str, revision: str, timeout: float = 30) -> str | None:
    """Returns why `url` does not lead to `revision` over a new connection, or None. A channel's revision is ""."""
    try:
        with reachable_url(site, url) as address:
            response = http_client.send(address.removesuffix(":predict"), timeout)
    except OSError as error:
        return f"it cannot be reached ({type(error).__name__})"
    except SlipwayError as error:
        if isinstance(error, ApiError) and not error.is_transient:
            raise
        return str(error).rstrip(".")
    if response.status_code != HTTPStatus.OK:
        return f"it answers {response.status_code}"
    found = response.headers.get(REVISION_HEADER)
    return None if revision in (found, "") else f"it is answered by revision {found or 'none'}"
