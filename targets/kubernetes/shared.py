"""What the platform stack checks before it makes or removes shared things, and buckets in stores other than AWS."""

from typing import Any

from stack_state.site import Site
from storage.s3 import S3Store
from submission.errors import RefusedError
from targets.buckets import s3_access
from targets.kubernetes.accounts import LABELS, OPTIONAL_KINDS, cluster_role
from targets.kubernetes.api import Api, if_permitted
from targets.kubernetes.naming import Manifest, selector
from targets.kubernetes.ownership import remove_all, tenants

_SHARED = ("RoleBinding", "Role", "ServiceAccount", "Secret", "ConfigMap")
_UNSUPPORTED = ("MalformedXML", "NotImplemented", "InvalidArgument", "InvalidRequest")


def must_be_vacant(api: Api) -> None:
    if present := tenants(api):
        more = f" and {len(present) - 10} more" if len(present) > 10 else ""
        raise RefusedError(
            f"The platform still holds {', '.join(present[:10])}{more}. Destroy each with `slipway destroy ID` first; "
            "`slipway gc` removes what no stack owns."
        )


def must_not_be_foreign(api: Api) -> None:
    """The platform stack deletes its namespace in the end, so it must not adopt someone else's."""
    found = api.read(f"/api/v1/namespaces/{api.namespace}")
    if found and not LABELS.items() <= found["metadata"].get("labels", {}).items():
        raise RefusedError(
            f"The namespace {api.namespace} exists, and Slipway did not make it. "
            "To use it as it is, set cluster.existing_namespace: true."
        )


def sweep(api: Api, with_namespace: bool) -> None:
    """Removes the platform's own objects, whether or not state has recorded them."""
    labels = selector(LABELS)
    named = dict.fromkeys(("ClusterRoleBinding", "ClusterRole"), cluster_role(api.namespace))
    named |= {"Namespace": api.namespace} if with_namespace else {}

    def remaining() -> list[Manifest]:
        found = [each for kind in _SHARED for each in api.find(kind, labels)]
        for kind in OPTIONAL_KINDS:
            with if_permitted():  # whoever may not list them has not declared them either
                found += api.find(kind, labels)
        return found + [
            each for kind, name in named.items() for each in api.find(kind, labels, f"metadata.name={name}")
        ]

    remove_all(api, remaining)


def make_bucket(site: Site, name: str, rules: list[Any]) -> list[str]:
    """Keeps the lifecycle rules that others gave the bucket. Returns the ids of ours that the store does not take."""
    store = _store(site, name)
    store.ensure_bucket()
    ours = {rule["ID"] for rule in rules}
    others: list[Any] = []
    refused: list[str] = []
    with store.translate_errors("manage the bucket", "NoSuchLifecycleConfiguration", *_UNSUPPORTED):
        others = store.client.get_bucket_lifecycle_configuration(Bucket=name)["Rules"]
    taken = [rule for rule in others if rule.get("ID") not in ours]
    for rule in rules:
        with store.translate_errors("manage the bucket", *_UNSUPPORTED):
            store.client.put_bucket_lifecycle_configuration(
                Bucket=name, LifecycleConfiguration={"Rules": [*taken, rule]}
            )
            taken.append(rule)
            continue
        refused.append(rule["ID"])
    return refused


def bucket_exists(site: Site, name: str) -> bool:
    return _store(site, name).bucket_exists()


def remove_bucket(site: Site, name: str) -> None:
    store = _store(site, name)
    store.clear()
    with store.translate_errors("manage the bucket", "NoSuchBucket"):
        store.client.delete_bucket(Bucket=name)


def _store(site: Site, name: str) -> S3Store:
    return S3Store(f"s3://{name}", s3_access(site))
