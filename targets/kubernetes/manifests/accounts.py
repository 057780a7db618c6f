"""Manifests for the platform's namespace, service accounts and RBAC roles."""

from typing import Any
from urllib.parse import urlsplit

from submission.platform import Platform
from targets.buckets import pod_s3_access
from targets.kubernetes.client.api import KINDS, Api
from targets.kubernetes.client.ownership import OWNED_KINDS
from targets.kubernetes.manifests import pods
from targets.kubernetes.naming import PART_OF, PREDICTOR, Manifest, s3_secret_name

PLATFORM_LABELS = {PART_OF: "slipway", "app.kubernetes.io/component": "platform"}
ROLE_ANNOTATION = "eks.amazonaws.com/role-arn"
# These annotate the predictor's account, which everyone may read. The second says that the roles cover Deployments, and
# the first that they cover the rest of `ownership.NEWER_KINDS`. An earlier release requires the first as it is.
_FORMAT, _ROUTERS = {"slipway/platform-format": "2"}, {"slipway/routers": "true"}
KSERVE_CONTROLLER = "kserve-controller-manager"
KSERVE_CRD = "inferenceservices.serving.kserve.io"
# The platform stack creates these only if the platform file asks for them.
OPTIONAL_KINDS = ("NetworkPolicy", "PodMonitor", "PrometheusRule")

_RBAC = "rbac.authorization.k8s.io"
_READ = ["get", "list", "watch"]
_WRITE = ["create", "patch", "update", "delete"]


def _rules(kinds: tuple[str, ...], verbs: list[str]) -> list[Manifest]:
    groups: dict[str, list[str]] = {}
    for version, plural in (KINDS[kind] for kind in kinds):
        groups.setdefault(version.rpartition("/")[0], []).append(plural)
    return [{"apiGroups": [group], "resources": plurals, "verbs": verbs} for group, plurals in groups.items()]


_READ_ONLY_RULES = [
    *_rules(("Pod", "Event", "ServiceAccount", "EndpointSlice"), _READ),
    *_rules(OPTIONAL_KINDS, _READ),
    {"apiGroups": [""], "resources": ["pods/log"], "verbs": ["get"]},
]
VIEWER_RULES = [*_rules(tuple(kind for kind in OWNED_KINDS if kind != "Secret"), _READ), *_READ_ONLY_RULES]
DEPLOYER_RULES = [
    *_rules(OWNED_KINDS, _READ + _WRITE),
    *_READ_ONLY_RULES,
    # A change of a pod's annotations makes the kubelet update its Secrets and ConfigMaps at once.
    *_rules(("Pod",), ["delete", "patch"]),
    {"apiGroups": [""], "resources": ["pods/portforward"], "verbs": ["get", "create"]},
]


def namespace(platform: Platform) -> Manifest:
    labels = PLATFORM_LABELS | {"pod-security.kubernetes.io/enforce": platform.cluster.pod_security}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": platform.namespace, "labels": labels}}


def iam_role_account(platform: Platform, name: str, role_arn: Any) -> Manifest:
    return _account(platform, name, {ROLE_ANNOTATION: role_arn, **_s3_annotations(platform)})


def s3_key_account(platform: Platform, name: str) -> Manifest:
    """Returns a ServiceAccount that names its S3 Secret, which is how KServe's storage initializer finds it."""
    return _account(platform, name, {}) | {"secrets": [{"name": s3_secret_name(name)}]}


def s3_keys_secret(platform: Platform, account: str, data: Any) -> Manifest:
    return pods.secret(platform_metadata(platform, s3_secret_name(account), _s3_annotations(platform)), data)


def rbac_objects(platform: Platform) -> list[Manifest]:
    """Returns the roles, and their bindings to the groups that the platform file names."""
    cluster = platform.cluster
    gateway = platform.route.gateway
    # These rules let users identify the cluster and see what is installed in it.
    cluster_rules = [
        pods.without_empty(apiGroups=[group], resources=[plural], resourceNames=names, verbs=verbs)
        for group, plural, names, verbs in (
            ("", "namespaces", ["kube-system", platform.namespace], ["get"]),
            ("apiextensions.k8s.io", "customresourcedefinitions", [KSERVE_CRD], ["get"]),
            ("apps", "deployments", [KSERVE_CONTROLLER], ["list"]),
            ("serving.kserve.io", "clusterstoragecontainers", None, ["list"]),
            ("networking.k8s.io", "ingressclasses", None, ["list"]),
            ("", "nodes", None, ["list"]),
            *([("gateway.networking.k8s.io", "gateways", [gateway.name], ["get"])] if gateway else []),
        )
    ]
    cluster_metadata = {"name": cluster_role_name(platform.namespace), "labels": PLATFORM_LABELS}
    everyone = tuple(dict.fromkeys(cluster.deployers + cluster.viewers))
    return [
        *_role_with_binding("Role", platform_metadata(platform, "slipway-deployer"), DEPLOYER_RULES, cluster.deployers),
        *_role_with_binding("Role", platform_metadata(platform, "slipway-viewer"), VIEWER_RULES, cluster.viewers),
        *_role_with_binding("ClusterRole", cluster_metadata, cluster_rules, everyone),
    ]


def cluster_role_name(namespace: str) -> str:
    return f"slipway-{namespace}"


def covers(api: Api, kind: str) -> bool:
    """Returns whether the roles cover one of `NEWER_KINDS`. Administrators and deployers get the same answer."""
    # That way a deployer can remove whatever an administrator declares.
    account = api.get("ServiceAccount", PREDICTOR) or {"metadata": {}}
    annotations: dict[str, str] = account["metadata"].get("annotations", {})
    return (_ROUTERS if kind == "Deployment" else _FORMAT).items() <= annotations.items()


def _role_with_binding(kind: str, metadata: Manifest, rules: list[Manifest], groups: tuple[str, ...]) -> list[Manifest]:
    common = {"apiVersion": f"{_RBAC}/v1", "metadata": metadata}
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": metadata["name"]},
        "subjects": [{"apiGroup": _RBAC, "kind": "Group", "name": group} for group in groups],
    }
    bindings = [{**common, "kind": f"{kind}Binding", **binding}] if groups else []
    return [{**common, "kind": kind, "rules": rules}, *bindings]


def _account(platform: Platform, name: str, annotations: dict[str, Any]) -> Manifest:
    metadata = platform_metadata(platform, name, annotations | (_FORMAT | _ROUTERS if name == PREDICTOR else {}))
    return {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata, "automountServiceAccountToken": False}


def platform_metadata(platform: Platform, name: str, annotations: dict[str, Any] | None = None) -> Manifest:
    return pods.without_empty(name=name, namespace=platform.namespace, labels=PLATFORM_LABELS, annotations=annotations)


def _s3_annotations(platform: Platform) -> dict[str, str]:
    access = pod_s3_access(platform)
    values = {"s3-region": access.region}
    if access.endpoint:
        address = urlsplit(access.endpoint)
        values |= {
            "s3-endpoint": address.netloc,
            "s3-usehttps": "1" if address.scheme == "https" else "0",
            "s3-usevirtualbucket": "false",
        }
    return {f"serving.kserve.io/{key}": value for key, value in values.items() if value}
