"""Checks that an ingress controller or a Gateway would serve `route.host`. It fails only on proof that none would.

A name that does not resolve and a certificate that does not fit prove nothing: both may be made for each new host.
"""

from urllib.parse import urlsplit

from urllib3.exceptions import NameResolutionError

from submission.errors import SlipwayError
from submission.platform import Platform
from submission.settings.cluster import Gateway
from targets import http_client
from targets.kubernetes.client.api import KINDS, Api, if_permitted
from targets.kubernetes.client.conditions import condition
from targets.kubernetes.manifests import route
from targets.kubernetes.naming import Manifest

# A real submission's name is not used, since a DNS resolver would cache its absence.
_PROBE_NAME = "slipway-probe"
_NOT_TRIED = "`slipway doctor --deep` tries it"


def check(api: Api, platform: Platform, send_request: bool = True) -> str:
    """Checks the IngressClass or the Gateway. With `send_request`, it also calls the host from here, as `up` will."""
    url = route.external_origin(platform, _PROBE_NAME)
    answers = _host_answers(url) if send_request and platform.cluster.reach != "port-forward" else None
    found = []
    if gateway := platform.route.gateway:
        found.append(_check_gateway(api, gateway, urlsplit(url).hostname or ""))
    elif platform.cluster.mode == "standard":
        with if_permitted():
            found.append(_check_ingress_class(api.find("IngressClass"), platform, answers))
    return "; ".join([*filter(None, found), "its hosts answer" if answers else _NOT_TRIED])


def _host_answers(url: str) -> bool:
    """Returns True if the host answers, and False if its name does not resolve. Raises if nothing listens there."""
    import requests

    try:
        http_client.send(url, 10, stream=True).close()
    except (requests.exceptions.SSLError, requests.ReadTimeout):
        pass
    except requests.RequestException as error:
        reason = getattr(error.args[0], "reason", None)
        if isinstance(error, requests.exceptions.ProxyError) or isinstance(reason, NameResolutionError):
            return False
        raise SlipwayError(
            f"Nothing answers at {url}, a host of route.host, so no submission's `url` would. Check that the ingress "
            "controller or gateway is running, and route.scheme. If only the cluster can reach it, set "
            "cluster.reach: port-forward."
        ) from None
    return True


def _check_ingress_class(classes: list[Manifest], platform: Platform, answers: bool | None) -> str:
    wanted, names = platform.route.ingress_class, [each["metadata"]["name"] for each in classes]
    if wanted and wanted not in names:
        has = f"has only {', '.join(names)}" if names else "has no IngressClass: install an ingress controller"
        raise SlipwayError(f"route.ingress_class is {wanted}, but the cluster {has}.")
    # Some controllers serve Ingresses without a class.
    if not names and answers is False:
        raise SlipwayError(
            "route.host needs an ingress controller, but the cluster has no IngressClass and the host does not "
            "resolve. Install one, or set route.gateway."
        )
    return f"the IngressClass {wanted}" if wanted else ""


def _check_gateway(api: Api, gateway: Gateway, host: str) -> str:
    if not api.has_kind("HTTPRoute"):
        raise SlipwayError("route.gateway is set, but the cluster lacks the Gateway API. Install its standard CRDs.")
    namespace = gateway.namespace or api.namespace
    name = f"Gateway {namespace}/{gateway.name}"
    with if_permitted():
        found = api.read(f"/apis/{KINDS['HTTPRoute'][0]}/namespaces/{namespace}/gateways/{gateway.name}")
        if found is None:
            raise SlipwayError(f"route.gateway names the {name}, which the cluster does not have.")
        if (accepted := condition(found, "Accepted")).get("status") != "True":
            why = accepted.get("message") or "it has no status"
            raise SlipwayError(f"No controller has accepted the {name}: {why.rstrip('.')}.")
        listeners = [each for each in found["spec"]["listeners"] if gateway.listener in (None, each["name"])]
        listeners = [each for each in listeners if each["protocol"] in ("HTTP", "HTTPS") and _matches(each, host)]
        if not listeners:
            which = f"listener {gateway.listener}" if gateway.listener else "HTTP or HTTPS listener"
            raise SlipwayError(f"The {name} has no {which} for hosts such as {host}. Check route.host.")
        if namespace != api.namespace and all(map(_is_same_namespace_only, listeners)):
            raise SlipwayError(
                f"The {name} takes routes from its own namespace only. Let its allowedRoutes include {api.namespace}."
            )
    return f"the {name}"


def _matches(listener: Manifest, host: str) -> bool:
    """Returns whether the listener covers `host`, or one exact host in its domain, which may be a submission's."""
    pattern = listener.get("hostname", "*")
    return host.endswith(pattern[1:]) if pattern.startswith("*") else pattern.endswith(host.partition(_PROBE_NAME)[2])


def _is_same_namespace_only(listener: Manifest) -> bool:
    return bool(listener.get("allowedRoutes", {}).get("namespaces", {}).get("from", "Same") == "Same")
