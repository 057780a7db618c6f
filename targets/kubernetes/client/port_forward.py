"""Makes a Service or a pod callable from this process, through a port-forward where one is needed."""

import re
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedIOBase
from itertools import count
from typing import Any
from urllib.parse import urlsplit

from stack_state.site import Site
from submission.errors import SlipwayError
from targets.kubernetes.client.api import Api
from targets.kubernetes.client.conditions import is_ready
from targets.kubernetes.client.connection import connect
from targets.kubernetes.naming import Manifest, Owner, selector

_SERVICE_HOST = re.compile(r"(?P<name>[^.]+)\.(?P<namespace>[^.]+)\.svc(\..+)?")
_BLOCK_BYTES = 2**16


@contextmanager
def reachable_url(site: Site, url: str) -> Iterator[str]:
    """Yields `url` itself or, if `cluster.reach` or an internal host calls for it, a port-forward to its Service."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    internal = bool(_SERVICE_HOST.fullmatch(host))
    inside = Api(str(site.namespace)).is_in_cluster
    if site.reach != "port-forward" and (site.reach == "direct" or inside or not internal):
        yield url
        return
    api = connect(site)
    service_host = host if internal else _service_behind(api, Owner.from_site(site), host)
    with _run_in_background(_Forwarder(api, service_host)) as address:
        yield parts._replace(scheme="http", netloc=address).geturl()


@contextmanager
def forward_to_pod(api: Api, pod: str, port: int) -> Iterator[str]:
    """Yields the origin of a port-forward to one pod."""
    with _run_in_background(_Forwarder(api, pod, _PodPort(api.namespace, pod, port))) as address:
        yield f"http://{address}"


@contextmanager
def _run_in_background(forwarder: "_Forwarder") -> Iterator[str]:
    with forwarder:
        threading.Thread(target=forwarder.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{forwarder.server_address[1]}"
        finally:
            forwarder.shutdown()


def _service_behind(api: Api, owner: Owner, host: str) -> str:
    """Returns the internal host name of the Service that is published as `host`."""
    domain = f"{api.namespace}.svc"
    for ingress in api.find("Ingress", owner.selector()):
        rule = ingress["spec"]["rules"][0]
        if rule["host"] == host:
            return f"{rule['http']['paths'][0]['backend']['service']['name']}.{domain}"
    for route in api.find_if_permitted("HTTPRoute", owner.selector()):
        if host in route["spec"]["hostnames"]:
            return f"{route['spec']['rules'][0]['backendRefs'][0]['name']}.{domain}"
    if mapping := api.get("DomainMapping", host):
        return f"{mapping['spec']['ref']['name']}.{domain}"
    raise SlipwayError(f"Nothing in the namespace {api.namespace} publishes {host}. Run `slipway up` to repair it.")


@dataclass(frozen=True)
class _PodPort:
    namespace: str
    pod: str
    port: int

    def open(self, api: Api) -> Any:
        """Opens a port-forward. The official client's `portforward` wrapper is avoided, since it is not thread-safe."""
        from kubernetes.stream.ws_client import portforward_call

        url = f"{api.configuration.host}/api/v1/namespaces/{self.namespace}/pods/{self.pod}/portforward"
        ports = [("ports", str(self.port))]
        try:
            tunnel = portforward_call(api.configuration, "GET", url, query_params=ports, headers=api.headers())
        except Exception as error:  # it wraps whatever went wrong in an ApiException
            # websocket-client appends the response's headers and body after this separator.
            reason = str(getattr(error, "reason", error)).partition(" -+-+- ")[0]
            raise SlipwayError(
                f"Cannot forward a port to the pod {self.pod} in {self.namespace}: {reason}. "
                "That needs the permission pods/portforward there, or another cluster.reach."
            ) from None
        return tunnel.socket(self.port)


def _ready_pods(api: Api, host: str, max_hops: int = 3) -> list[_PodPort]:
    """Lists the ready pods behind a Service. It follows ExternalName aliases, such as Knative's to its gateway."""
    match = _SERVICE_HOST.fullmatch(host)
    service_api = api.in_namespace(match["namespace"]) if match else api
    service = service_api.get("Service", match["name"]) if match else None
    if service is None:
        raise SlipwayError(f"The cluster has no Service for {host}. Run `slipway up` to repair it.")
    spec = service["spec"]
    if spec.get("externalName") and max_hops:
        return _ready_pods(api, spec["externalName"], max_hops - 1)
    if not spec.get("selector"):
        return _endpoint_slice_pods(service_api, service)
    pods = [pod for pod in service_api.find("Pod", selector(spec["selector"])) if is_ready(pod)]
    target = _http_port(spec).get("targetPort", 80)
    return [_PodPort(service_api.namespace, pod["metadata"]["name"], _container_port(pod, target)) for pod in pods]


def _endpoint_slice_pods(api: Api, service: Manifest) -> list[_PodPort]:
    """Lists the pods in a Service's EndpointSlices, which some of Knative's network layers use in place of an alias."""
    name = _http_port(service["spec"]).get("name", "")
    return [
        _PodPort(each["targetRef"]["namespace"], each["targetRef"]["name"], port["port"])
        for endpoint_slice in api.find("EndpointSlice", f"kubernetes.io/service-name={service['metadata']['name']}")
        for port in endpoint_slice.get("ports") or []
        for each in endpoint_slice.get("endpoints") or []
        if port.get("name", "") == name and each.get("targetRef") and each.get("conditions", {}).get("ready", True)
    ]


def _http_port(spec: Manifest) -> Manifest:
    return next((port for port in spec.get("ports", []) if port["port"] == 80), {})


def _container_port(pod: Manifest, target: int | str) -> int:
    named = {port.get("name"): port for each in pod["spec"]["containers"] for port in each.get("ports", [])}
    return target if isinstance(target, int) else int(named[target]["containerPort"])


class _Forwarder(socketserver.ThreadingTCPServer):
    """A loopback server that gives each connection its own port-forward, to the pods in turn."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, api: Api, host: str, only: _PodPort | None = None) -> None:
        self.api, self.host, self._only, self._turns = api, host, only, count()
        self._pods = self._look_up()
        self.tunnel().close()  # a missing permission is an error here, not a failed request
        super().__init__(("127.0.0.1", 0), _ForwardingHandler)

    def tunnel(self) -> Any:
        turn = next(self._turns)
        with suppress(SlipwayError):
            return self._pods[turn % len(self._pods)].open(self.api)
        self._pods = self._look_up()  # the pod may have been replaced
        return self._pods[turn % len(self._pods)].open(self.api)

    def _look_up(self) -> list[_PodPort]:
        if found := [self._only] if self._only else _ready_pods(self.api, self.host):
            return found
        raise SlipwayError(f"No pod behind {self.host} is ready.")


class _ForwardingHandler(socketserver.StreamRequestHandler):
    server: _Forwarder
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(SlipwayError, OSError, ValueError):  # the client sees its connection close, and reports that
            tunnel = self.server.tunnel()
            try:
                threading.Thread(target=self._copy_replies, args=(tunnel,), daemon=True).start()
                while request := _next_request(self.rfile, self.server.host):
                    tunnel.sendall(request)
            finally:
                with suppress(OSError):
                    tunnel.shutdown(socket.SHUT_RDWR)
                tunnel.close()

    def _copy_replies(self, tunnel: Any) -> None:
        with suppress(OSError):
            while block := tunnel.recv(_BLOCK_BYTES):
                self.connection.sendall(block)
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


def _next_request(stream: BufferedIOBase, host: str) -> bytes:
    """Reads one request and sets its Host header, by which Knative routes. A body must have a Content-Length."""
    head, length = [], 0
    while (line := stream.readline(_BLOCK_BYTES)).strip():
        name, _, value = line.lower().partition(b":")
        length = int(value) if name == b"content-length" else length
        head.append(f"Host: {host}\r\n".encode() if name == b"host" else line)
    return b"".join([*head, b"\r\n", stream.read(length)]) if head else b""
