"""A small client of the API server, for tests and stand-ins."""

import json
import re
from pathlib import Path

import requests
import yaml

CLUSTER_WIDE = (
    *("Namespace", "Node", "ClusterRole", "ClusterRoleBinding", "CustomResourceDefinition"),
    *("ClusterStorageContainer", "GatewayClass", "IngressClass", "MutatingWebhookConfiguration"),
)


def plural_of(kind):
    return re.sub(r"(?<=s)$", "e", re.sub(r"(?<=c)y$", "ie", kind.lower())) + "s"


def path_of(version, kind, namespace=None, name=""):
    root = "/api" if version == "v1" else "/apis"
    scope = f"/namespaces/{namespace}" if namespace and kind not in CLUSTER_WIDE else ""
    return f"{root}/{version}{scope}/{plural_of(kind)}/{name}".rstrip("/")


def path_to(manifest):
    metadata = manifest["metadata"]
    return path_of(manifest["apiVersion"], manifest["kind"], metadata.get("namespace"), metadata["name"])


class Rejected(Exception):
    def __init__(self, response):
        super().__init__(f"{response.status_code}: {response.text[:2000]}")
        self.status = response.status_code


class Client:
    """Independent of the product's client. Every write is validated strictly."""

    def __init__(self, server, authority, token):
        self.server, self.authority, self.token = server, str(authority), token
        self.session = requests.Session()
        self.session.trust_env = False
        self.session.headers["Authorization"] = f"Bearer {token}"

    @classmethod
    def of_kubeconfig(cls, file, context=None):
        """For a user with a token."""
        config = yaml.safe_load(Path(file).read_text())

        def named(kind, name):
            return next(each[kind] for each in config[f"{kind}s"] if each["name"] == name)

        chosen = named("context", context or config["current-context"])
        cluster, user = named("cluster", chosen["cluster"]), named("user", chosen["user"])
        return cls(cluster["server"], cluster["certificate-authority"], user["token"])

    def call(self, method, path, body=None, content_type="application/json", stream=False, **query):
        if method in ("POST", "PATCH"):
            query["fieldValidation"] = "Strict"
        response = self.session.request(
            method,
            self.server + path,
            data=body and json.dumps(body),
            params=query,
            headers={"Content-Type": content_type},
            verify=self.authority,
            stream=stream,
            timeout=None if stream else 120,
        )
        if not response.ok:
            raise Rejected(response)
        return response

    def get(self, path, **query):
        try:
            return self.call("GET", path, **query).json()
        except Rejected as error:
            if error.status != 404:
                raise
            return None

    def items(self, version, kind, namespace=None, **query):
        found = self.get(path_of(version, kind, namespace), **query) or {}
        return [{"apiVersion": version, "kind": kind, **item} for item in found.get("items") or []]

    def apply(self, manifest, manager="tests", **query):
        query = {"fieldManager": manager, "force": "true", **query}
        return self.call("PATCH", path_to(manifest), manifest, "application/apply-patch+yaml", **query).json()

    def merge(self, path, patch):
        return self.call("PATCH", path, patch, "application/merge-patch+json").json()

    def delete(self, path, **options):
        try:
            self.call("DELETE", path, {"propagationPolicy": "Foreground", **options})
        except Rejected as error:
            if error.status != 404:
                raise
