"""A Kubernetes API client for one namespace. Objects are dictionaries; the official client supplies login and TLS."""

import copy
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import urllib3

from submission.errors import SlipwayError
from targets.kubernetes.naming import Manifest

# Maps each namespaced kind to its apiVersion and its plural.
KINDS = {
    "ConfigMap": ("v1", "configmaps"),
    "Deployment": ("apps/v1", "deployments"),
    "DomainMapping": ("serving.knative.dev/v1beta1", "domainmappings"),
    "EndpointSlice": ("discovery.k8s.io/v1", "endpointslices"),
    "Event": ("v1", "events"),
    "HTTPRoute": ("gateway.networking.k8s.io/v1", "httproutes"),
    "InferenceService": ("serving.kserve.io/v1beta1", "inferenceservices"),
    "Ingress": ("networking.k8s.io/v1", "ingresses"),
    "Job": ("batch/v1", "jobs"),
    "NetworkPolicy": ("networking.k8s.io/v1", "networkpolicies"),
    "Pod": ("v1", "pods"),
    "PodDisruptionBudget": ("policy/v1", "poddisruptionbudgets"),
    "PodMonitor": ("monitoring.coreos.com/v1", "podmonitors"),
    "PrometheusRule": ("monitoring.coreos.com/v1", "prometheusrules"),
    "Role": ("rbac.authorization.k8s.io/v1", "roles"),
    "RoleBinding": ("rbac.authorization.k8s.io/v1", "rolebindings"),
    "Route": ("serving.knative.dev/v1", "routes"),
    "ScaledObject": ("keda.sh/v1alpha1", "scaledobjects"),
    "Secret": ("v1", "secrets"),
    "Service": ("v1", "services"),
    "ServiceAccount": ("v1", "serviceaccounts"),
}
_CLUSTER_SCOPED = {
    "ClusterRole": ("rbac.authorization.k8s.io/v1", "clusterroles"),
    "ClusterRoleBinding": ("rbac.authorization.k8s.io/v1", "clusterrolebindings"),
    "ClusterStorageContainer": ("serving.kserve.io/v1alpha1", "clusterstoragecontainers"),
    "IngressClass": ("networking.k8s.io/v1", "ingressclasses"),
    "Namespace": ("v1", "namespaces"),
    "Node": ("v1", "nodes"),
}

_TIMEOUT = urllib3.Timeout(connect=10, read=60)
_RETRIES = urllib3.Retry(
    total=4, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503, 504), allowed_methods=None, raise_on_status=False
)


class ApiError(SlipwayError):
    """A failed API call. `status` is the HTTP status, or 0 if the cluster did not answer."""

    def __init__(self, cause: str, status: int = 0, reason: str = "", *, hint: str = "") -> None:
        super().__init__(cause, hint=hint)
        self.status, self.reason = status, reason

    @property
    def is_forbidden(self) -> bool:
        """Returns whether RBAC refused the call. An admission webhook also answers 403."""
        return self.status == 403 and " cannot " in self.reason and "denied" not in self.reason

    @property
    def is_transient(self) -> bool:
        return self.status in (0, 429) or self.status >= 500


class NoClusterError(ApiError):
    """There is no kubeconfig, or nothing listens at its address. With any other error, Pulumi may still connect."""


@contextmanager
def if_permitted() -> Iterator[None]:
    """Skips the rest of the block if RBAC forbids a call in it."""
    try:
        yield
    except ApiError as error:
        if not error.is_forbidden:
            raise


def make_manifest(kind: str, metadata: Manifest, spec: Manifest) -> Manifest:
    return {"apiVersion": KINDS[kind][0], "kind": kind, "metadata": metadata, "spec": spec}


class Api:
    def __init__(self, namespace: str, context: str | None = None) -> None:
        self.namespace = namespace
        self.context = context
        self._kubeconfig = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube" / "config")

    @property
    def is_in_cluster(self) -> bool:
        """Returns whether this process is a pod of the cluster. A pod with a kubeconfig may be using another one."""
        return "KUBERNETES_SERVICE_HOST" in os.environ and not self._has_kubeconfig

    @property
    def _has_kubeconfig(self) -> bool:
        return any(Path(path).expanduser().is_file() for path in self._kubeconfig.split(os.pathsep))

    @cached_property
    def configuration(self) -> Any:
        from kubernetes import client, config

        loaded = client.Configuration()
        try:
            if self.is_in_cluster:
                config.load_incluster_config(client_configuration=loaded)
            else:
                config.load_kube_config(self._kubeconfig, self.context, loaded, persist_config=False)
        except Exception as error:  # a damaged file fails as whatever the loader tripped over
            # YAML's errors quote the line, which may hold a token.
            reason = str(error) if isinstance(error, config.ConfigException) else "it is damaged."
            raise (ApiError if self._has_kubeconfig else NoClusterError)(
                f"Cannot use the kubeconfig {self._kubeconfig}: {reason.rstrip('.')}. "
                "Set KUBECONFIG, or cluster.context in the platform file."
            ) from None
        return loaded

    def in_namespace(self, namespace: str) -> "Api":
        other = copy.copy(self)
        other.namespace = namespace
        return other

    def headers(self) -> dict[str, str]:
        """Returns the authentication headers. Call it for each request, since an exec plugin's tokens expire."""
        return {each["key"]: each["value"] for each in self.configuration.auth_settings().values() if each["value"]}

    def path(self, kind: str, name: str = "") -> str:
        version, plural = KINDS.get(kind) or _CLUSTER_SCOPED[kind]
        root = "/api" if version == "v1" else "/apis"
        scope = f"/namespaces/{self.namespace}" if kind in KINDS else ""
        return f"{root}/{version}{scope}/{plural}/{name}".rstrip("/")

    def has_kind(self, kind: str) -> bool:
        """Returns whether a custom resource is installed. This needs no permission."""
        version, plural = KINDS[kind]
        return any(each["name"] == plural for each in (self.read(f"/apis/{version}") or {}).get("resources", []))

    def read(self, path: str, **query: str) -> Manifest | None:
        """Returns None if the object or its kind does not exist."""
        response = self._request("GET", path, query, tolerated=(404,))
        return None if response.status == 404 else self._parse_json(response)

    def get(self, kind: str, name: str) -> Manifest | None:
        return self.read(self.path(kind, name))

    def find(self, kind: str, labels: str = "", fields: str = "") -> list[Manifest]:
        found = self.read(self.path(kind), labelSelector=labels, fieldSelector=fields) or {}
        return [{"kind": kind, **item} for item in found.get("items") or []]

    def find_if_permitted(self, kind: str, labels: str = "") -> list[Manifest]:
        with if_permitted():
            return self.find(kind, labels)
        return []

    def post(self, path: str, body: Manifest) -> Manifest:
        return self._parse_json(self._request("POST", path, {"fieldValidation": "Strict"}, body))

    def create(self, manifest: Manifest) -> Manifest:
        return self.post(self.path(manifest["kind"]), manifest)

    def replace(self, manifest: Manifest) -> None:
        """Replaces an object. It fails with 409 if the object has changed since its `resourceVersion` was read."""
        path = self.path(manifest["kind"], manifest["metadata"]["name"])
        self._request("PUT", path, {"fieldValidation": "Strict"}, manifest)

    def dry_run(self, manifest: Manifest) -> None:
        """Sends the object through admission without storing it: as an update if it has a uid, else as a create."""
        kind, metadata, dry = manifest["kind"], manifest["metadata"], {"dryRun": "All"}
        if "uid" in metadata:
            self._request("PATCH", self.path(kind, metadata["name"]), dry, {"kind": kind}, (404,), retries=False)
        else:
            self._request("POST", self.path(kind), dry, manifest, (409,), retries=False)

    def patch(self, kind: str, name: str, changes: Manifest, dry_run: bool = False) -> None:
        self._request("PATCH", self.path(kind, name), {"dryRun": "All" if dry_run else ""}, changes, (404,))

    def annotate(self, kind: str, name: str, annotations: Mapping[str, str | None]) -> None:
        """Sets annotations, and removes those whose value is None."""
        self.patch(kind, name, {"metadata": {"annotations": annotations}})

    def delete(self, found: Manifest) -> None:
        """Starts deleting the object and its dependents. A newer object of the same name is left alone."""
        options = {"propagationPolicy": "Foreground", "preconditions": {"uid": found["metadata"]["uid"]}}
        self._request("DELETE", self.path(found["kind"], found["metadata"]["name"]), {}, options, (404, 409))

    def log(self, pod: str, container: str, lines: int, previous: bool = False) -> str:
        """Returns the last lines of a container's log, or "" if it has none or its node is gone."""
        query = {"container": container, "tailLines": str(lines), "previous": str(previous).lower()}
        response = self._request("GET", self.path("Pod", f"{pod}/log"), query, tolerated=(400, 404, 500), retries=False)
        return response.data.decode(errors="replace") if response.status == 200 else ""

    def follow_log(self, pod: str, container: str, lines: int) -> Iterator[str]:
        query = {"container": container, "tailLines": str(lines), "follow": "true"}
        timeout = urllib3.Timeout(connect=10, read=None)
        response = self._request("GET", self.path("Pod", f"{pod}/log"), query, preload_content=False, timeout=timeout)
        try:
            yield from (line.decode(errors="replace").rstrip("\n") for line in response)
        except urllib3.exceptions.HTTPError:
            return
        finally:
            response.close()

    @cached_property
    def _pool(self) -> Any:
        from kubernetes.client.rest import RESTClientObject

        return RESTClientObject(self.configuration).pool_manager

    def _request(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        body: Manifest | None = None,
        tolerated: tuple[int, ...] = (),
        **options: Any,
    ) -> Any:
        host = self.configuration.host
        url = f"{host}{path}?{urlencode({key: value for key, value in query.items() if value})}"
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": content_type, "User-Agent": "slipway", **self.headers()}
        options = {"timeout": _TIMEOUT, "retries": _RETRIES, **options}
        try:
            response = self._pool.request(method, url, body=body and json.dumps(body), headers=headers, **options)
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            kind = NoClusterError if isinstance(cause, urllib3.exceptions.ConnectTimeoutError) else ApiError
            raise kind(f"Cannot reach the cluster at {host}: {cause}") from None
        if response.status >= 400 and response.status not in tolerated:
            reason = _reason(response.data).rstrip(".")
            remedy = " Log in to the cluster again." if response.status == 401 else ""
            hint = " `slipway doctor` lists the permissions that are missing." if response.status == 403 else ""
            text = f"The cluster at {host} answered {response.status}: {reason}.{remedy}"
            raise ApiError(text, response.status, reason, hint=hint)
        return response

    def _parse_json(self, response: Any) -> Manifest:
        try:
            return dict(json.loads(response.data))
        except (ValueError, TypeError):
            raise ApiError(f"{self.configuration.host} does not answer as a Kubernetes API server does.") from None


def _reason(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return body.decode(errors="replace")[:200].strip()
