"""A real Traefik, which serves Ingresses and one Gateway, and the stand-in that tells it where the pods are."""

from contextlib import contextmanager

from targets.tools import find_tool
from tests.cluster.rig.client import path_to
from tests.cluster.rig.kinds import GATEWAY
from tests.cluster.rig.watching import Controller, owned
from tests.support.minio import free_port, wait_until

PUBLIC = {"name": "public", "namespace": "default"}
HOSTS = {"host": "{name}.{namespace}.test", "scheme": "http"}


class Traefik:
    def __init__(self, plane):
        self.plane, self.admin, self.port = plane, plane.client(), free_port()
        # For a Gateway with an address of its own. No Ingress is served there.
        self.other_port = free_port()

    @contextmanager
    def running(self):
        command = [
            find_tool("traefik", "traefik 3.7.*"),
            f"--entrypoints.web.address=127.0.0.1:{self.port}",
            "--entrypoints.web.asdefault",
            f"--entrypoints.other.address=127.0.0.1:{self.other_port}",
            "--providers.kubernetesingress",
            "--providers.kubernetesgateway",
            "--providers.providersthrottleduration=50ms",
            "--global.checknewversion=false",
            "--global.sendanonymoususage=false",
        ]
        kind = {"apiVersion": f"{GATEWAY}/v1", "kind": "GatewayClass", "metadata": {"name": "traefik"}}
        self.admin.apply(kind | {"spec": {"controllerName": "traefik.io/gateway-controller"}})
        kubeconfig = self.plane.kubeconfig(self.plane.folder / "traefik")
        with Endpoints(self.admin), self.plane.program(command, KUBECONFIG=str(kubeconfig)):
            self._add_gateway(PUBLIC["name"], {})
            yield self

    @contextmanager
    def another_gateway(self, **listener):
        made = self._add_gateway("another", listener)
        try:
            yield PUBLIC | {"name": "another"}
        finally:
            self.admin.delete(path_to(made), propagationPolicy="Background")

    def _add_gateway(self, name, listener):
        everyone = {"namespaces": {"from": "All"}}
        usual = {"name": "web", "port": self.port, "protocol": "HTTP", "hostname": "*.test", "allowedRoutes": everyone}
        spec = {"gatewayClassName": "traefik", "listeners": [usual | listener]}
        metadata = PUBLIC | {"name": name}
        made = self.admin.apply({"apiVersion": f"{GATEWAY}/v1", "kind": "Gateway", "metadata": metadata, "spec": spec})
        wait_until(lambda: self.admin.get(path_to(made)).get("status", {}).get("listeners"), what="Traefik")
        return made


class Endpoints(Controller):
    """In place of the EndpointSlice controller, which would not list a pod whose address is on loopback."""

    watched = (("v1", "Pod"), ("v1", "Service"))

    def changed(self, found, deleted):
        namespace, labels = found["metadata"]["namespace"], found["metadata"].get("labels", {})
        if labels.get("app.kubernetes.io/component") not in ("predictor", "router", "route"):
            return
        pods = self.client.items("v1", "Pod", namespace)
        for service in self.client.items("v1", "Service", namespace):
            name, spec = service["metadata"]["name"], service["spec"]
            if not spec.get("selector") or service["metadata"].get("deletionTimestamp"):
                continue
            chosen = [pod for pod in pods if spec["selector"].items() <= pod["metadata"].get("labels", {}).items()]
            piece = owned(service, "discovery.k8s.io/v1", "EndpointSlice", name, {"kubernetes.io/service-name": name})
            piece |= {
                "addressType": "FQDN",  # the only type that takes such an address
                "ports": [{"name": port.get("name", ""), "port": port["targetPort"]} for port in spec["ports"]],
                "endpoints": [_endpoint(pod) for pod in chosen if pod["status"].get("podIP")],
            }
            self.client.apply(piece)


def _endpoint(pod):
    serving = any(each["type"] == "Ready" and each["status"] == "True" for each in pod["status"]["conditions"])
    ending = "deletionTimestamp" in pod["metadata"]
    conditions = {"ready": serving and not ending, "serving": serving, "terminating": ending}
    return {"addresses": [pod["status"]["podIP"]], "conditions": conditions}
