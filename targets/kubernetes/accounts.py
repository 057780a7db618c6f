"""The shared objects of the platform: its namespace, the accounts of its pods, and the permissions of its people."""

from typing import Any
from urllib.parse import urlsplit

from submission.platform import Platform
from targets.kubernetes import pods
from targets.kubernetes.api import KINDS, Api
from targets.kubernetes.build import pod_access
from targets.kubernetes.naming import MANAGED, PREDICTOR, Manifest, keys_name
from targets.kubernetes.ownership import MADE

LABELS = {MANAGED: "slipway", "app.kubernetes.io/component": "platform"}
ROLE_ANNOTATION = "eks.amazonaws.com/role-arn"
# On the predictor's account, which everyone may read: the roles cover `LATER_KINDS`.
_UPGRADED = {"slipway/platform-format": "2"}
KSERVE_CONTROLLER = "kserve-controller-manager"
KSERVE_CRD = "inferenceservices.serving.kserve.io"
# The platform's own, where its file asks for them.
OPTIONAL_KINDS = ("NetworkPolicy", "PodMonitor", "PrometheusRule")

_RBAC = "rbac.authorization.k8s.io"
_READ = ["get", "list", "watch"]
_WRITE = ["create", "patch", "update", "delete"]


def _rules(kinds: tuple[str, ...], verbs: list[str]) -> list[Manifest]:
    groups: dict[str, list[str]] = {}
    for version, plural in (KINDS[kind] for kind in kinds):
        groups.setdefault(version.rpartition("/")[0], []).append(plural)
    return [{"apiGroups": [group], "resources": plurals, "verbs": verbs} for group, plurals in groups.items()]


_OBSERVING = [
    *_rules(("Pod", "Event", "ServiceAccount", "EndpointSlice"), _READ),
    *_rules(OPTIONAL_KINDS, _READ),
    {"apiGroups": [""], "resources": ["pods/log"], "verbs": ["get"]},
]
VIEWER_RULES = [*_rules(tuple(kind for kind in MADE if kind != "Secret"), _READ), *_OBSERVING]
DEPLOYER_RULES = [
    *_rules(MADE, _READ + _WRITE),
    *_OBSERVING,
    *_rules(("Pod",), ["delete"]),
    {"apiGroups": [""], "resources": ["pods/portforward"], "verbs": ["get", "create"]},
]


def namespace(platform: Platform) -> Manifest:
    level = {"pod-security.kubernetes.io/enforce": platform.cluster.pod_security}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": platform.namespace, "labels": LABELS | level}}


def role_account(platform: Platform, name: str, role_arn: Any) -> Manifest:
    return _account(platform, name, {ROLE_ANNOTATION: role_arn, **_store_annotations(platform)})


def key_account(platform: Platform, name: str) -> Manifest:
    """KServe's downloader finds its keys through the account."""
    return _account(platform, name, {}) | {"secrets": [{"name": keys_name(name)}]}


def keys_secret(platform: Platform, account: str, data: Any) -> Manifest:
    return pods.secret(shared_metadata(platform, keys_name(account), _store_annotations(platform)), data)


def permissions(platform: Platform) -> list[Manifest]:
    """The roles, and their bindings to the groups that the platform file names."""
    cluster = platform.cluster
    gateway = platform.route.gateway
    # Which cluster this is, and what it offers.
    about_the_cluster = [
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
    everyone = tuple(dict.fromkeys(cluster.deployers + cluster.viewers))
    return [
        *_granted("Role", shared_metadata(platform, "slipway-deployer"), DEPLOYER_RULES, cluster.deployers),
        *_granted("Role", shared_metadata(platform, "slipway-viewer"), VIEWER_RULES, cluster.viewers),
        *_granted(
            "ClusterRole", {"name": cluster_role(platform.namespace), "labels": LABELS}, about_the_cluster, everyone
        ),
    ]


def cluster_role(namespace: str) -> str:
    return f"slipway-{namespace}"


def is_upgraded(api: Api) -> bool:
    """The same answer for everyone, so that what an administrator declares a deployer can remove."""
    account = api.get("ServiceAccount", PREDICTOR)
    return account is not None and _UPGRADED.items() <= account["metadata"].get("annotations", {}).items()


def _granted(kind: str, metadata: Manifest, rules: list[Manifest], groups: tuple[str, ...]) -> list[Manifest]:
    common = {"apiVersion": f"{_RBAC}/v1", "metadata": metadata}
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": metadata["name"]},
        "subjects": [{"apiGroup": _RBAC, "kind": "Group", "name": group} for group in groups],
    }
    bindings = [{**common, "kind": f"{kind}Binding", **binding}] if groups else []
    return [{**common, "kind": kind, "rules": rules}, *bindings]


def _account(platform: Platform, name: str, annotations: dict[str, Any]) -> Manifest:
    metadata = shared_metadata(platform, name, annotations | (_UPGRADED if name == PREDICTOR else {}))
    return {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata, "automountServiceAccountToken": False}


def shared_metadata(platform: Platform, name: str, annotations: dict[str, Any] | None = None) -> Manifest:
    return pods.without_empty(name=name, namespace=platform.namespace, labels=LABELS, annotations=annotations)


def _store_annotations(platform: Platform) -> dict[str, str]:
    access = pod_access(platform)
    values = {"s3-region": access.region}
    if access.endpoint:
        address = urlsplit(access.endpoint)
        values |= {
            "s3-endpoint": address.netloc,
            "s3-usehttps": "1" if address.scheme == "https" else "0",
            "s3-usevirtualbucket": "false",
        }
    return {f"serving.kserve.io/{key}": value for key, value in values.items() if value}
