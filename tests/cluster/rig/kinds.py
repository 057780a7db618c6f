"""The custom kinds of the test cluster. Their makers' CRDs are large and not ours to ship, so each has a minimal one.

`KSERVE_CRD` and `OTHER_CRDS` name files of real CRDs, or folders of them, which take the place of those.
"""

import os
from functools import cache
from pathlib import Path

import yaml

from tests.cluster.rig.client import CLUSTER_WIDE, path_to, plural_of
from tests.support.minio import wait_until

KSERVE = {"serving.kserve.io/v1beta1": ["InferenceService"], "serving.kserve.io/v1alpha1": ["ClusterStorageContainer"]}
GATEWAY = "gateway.networking.k8s.io"
EVERY_KIND = KSERVE | {
    "serving.knative.dev/v1": ["Route"],
    "serving.knative.dev/v1beta1": ["DomainMapping"],
    "keda.sh/v1alpha1": ["ScaledObject"],
    "monitoring.coreos.com/v1": ["PodMonitor", "PrometheusRule"],
    # Traefik waits for all of these.
    f"{GATEWAY}/v1": ["GatewayClass", "Gateway", "HTTPRoute", "GRPCRoute", "TLSRoute", "BackendTLSPolicy"],
    f"{GATEWAY}/v1beta1": ["ReferenceGrant"],
}


@cache
def in_full():
    """The real CRDs that were given, by kind."""
    places = [
        Path(each) for name in ("KSERVE_CRD", "OTHER_CRDS") for each in os.getenv(name, "").split(os.pathsep) if each
    ]
    files = [file for place in places for file in (sorted(place.glob("*.yaml")) if place.is_dir() else [place])]
    documents = [each for file in files for each in yaml.load_all(file.read_bytes(), yaml.CSafeLoader) if each]
    wanted = {kind for names in EVERY_KIND.values() for kind in names}
    found = {each["spec"]["names"]["kind"]: each for each in documents if each["kind"] == "CustomResourceDefinition"}
    return {kind: definition for kind, definition in found.items() if kind in wanted}


def install(admin, kinds=EVERY_KIND):
    definitions = [in_full().get(kind) or _minimal(version, kind) for version, names in kinds.items() for kind in names]
    for definition in definitions:
        admin.apply(definition)
    wait_until(lambda: all(_is_established(admin.get(path_to(each))) for each in definitions), what="the custom kinds")


def _is_established(definition):
    conditions = definition.get("status", {}).get("conditions") or []
    return any(each["type"] == "Established" and each["status"] == "True" for each in conditions)


def _minimal(version, kind):
    group, _, release = version.partition("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": release, "served": True, "storage": True, "schema": schema, "subresources": {"status": {}}}
    # The API server asks for this of every group under k8s.io.
    annotations = {"api-approved.kubernetes.io": "unapproved, a stand-in for tests"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural_of(kind)}.{group}", "annotations": annotations},
        "spec": {
            "group": group,
            "scope": "Cluster" if kind in CLUSTER_WIDE else "Namespaced",
            "names": {"kind": kind, "plural": plural_of(kind)},
            "versions": [served],
        },
    }
