"""Whether anything would serve a submission's host. Only what proves that nothing would is a failure.

A name that does not resolve and a certificate that does not fit prove nothing: both may be made for each new host.
"""

from urllib.parse import urlsplit

from urllib3.exceptions import NameResolutionError

from submission.errors import SlipwayError
from submission.platform import Platform
from submission.settings.cluster import Gateway
from targets.kubernetes import route
from targets.kubernetes.api import KINDS, Api, if_permitted
from targets.kubernetes.diagnosis import condition
from targets.kubernetes.naming import Manifest

# Not a submission's own name, whose absence a resolver would remember.
_ANY_NAME = "slipway-probe"
_UNSEEN = "`slipway doctor --deep` tries it"


def check(api: Api, platform: Platform, knock: bool = True) -> str:
    """`knock` also calls the host from here, as `up` will."""
    url = route.outside(platform, _ANY_NAME)
    answers = _knock(url) if knock and platform.cluster.reach != "port-forward" else None
    found = []
    if gateway := platform.route.gateway:
        found.append(_gateway(api, gateway, urlsplit(url).hostname or ""))
    elif platform.cluster.mode == "standard":
        with if_permitted():
            found.append(_ingress_class(api.find("IngressClass"), platform, answers))
    return "; ".join([*filter(None, found), "its hosts answer" if answers else _UNSEEN])


def _knock(url: str) -> bool:
    """False where the name does not resolve."""
    import requests

    try:
        requests.get(url, timeout=10, allow_redirects=False, stream=True).close()
    except (requests.exceptions.SSLError, requests.ReadTimeout):
        pass
    except requests.RequestException as error:
        if isinstance(error, requests.exceptions.ProxyError) or isinstance(
            getattr(error.args[0], "reason", None), NameResolutionError
        ):
            return False
        raise SlipwayError(
            f"Nothing answers at {url}, a host of route.host, so no submission's `url` would. Check that the ingress "
            "controller or gateway is running, and route.scheme. If only the cluster can reach it, set "
            "cluster.reach: port-forward."
        ) from None
    return True


def _ingress_class(classes: list[Manifest], platform: Platform, answers: bool | None) -> str:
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


def _gateway(api: Api, gateway: Gateway, host: str) -> str:
    if not api.serves("HTTPRoute"):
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
        listeners = [each for each in listeners if each["protocol"] in ("HTTP", "HTTPS") and _takes(each, host)]
        if not listeners:
            which = f"listener {gateway.listener}" if gateway.listener else "HTTP or HTTPS listener"
            raise SlipwayError(f"The {name} has no {which} for hosts such as {host}. Check route.host.")
        if namespace != api.namespace and all(map(_is_private, listeners)):
            raise SlipwayError(
                f"The {name} takes routes from its own namespace only. Let its allowedRoutes include {api.namespace}."
            )
    return f"the {name}"


def _takes(listener: Manifest, host: str) -> bool:
    """A listener for one exact host may be some submission's."""
    pattern = listener.get("hostname", "*")
    return host.endswith(pattern[1:]) if pattern.startswith("*") else pattern.endswith(host.partition(_ANY_NAME)[2])


def _is_private(listener: Manifest) -> bool:
    return bool(listener.get("allowedRoutes", {}).get("namespaces", {}).get("from", "Same") == "Same")
