"""Checks the platform's namespace before it is created or deleted, and removes the platform's objects."""

from submission.errors import RefusedError
from targets.kubernetes.client.api import Api
from targets.kubernetes.client.ownership import remove_all, submission_ids
from targets.kubernetes.manifests.accounts import OPTIONAL_KINDS, PLATFORM_LABELS, cluster_role_name
from targets.kubernetes.naming import Manifest, selector
from targets.kubernetes.rollout import spares

_PLATFORM_KINDS = ("RoleBinding", "Role", "ServiceAccount", "Secret", "ConfigMap")


def require_no_submissions(api: Api) -> None:
    if present := submission_ids(api):
        more = f" and {len(present) - 10} more" if len(present) > 10 else ""
        raise RefusedError(
            f"The platform still holds {', '.join(present[:10])}{more}. Destroy each with `slipway destroy ID` first; "
            "`slipway gc` removes what no stack owns."
        )


def require_own_namespace(api: Api) -> None:
    """Raises if someone else created the namespace, since the platform stack would delete it in the end."""
    found = api.get("Namespace", api.namespace)
    if found and not PLATFORM_LABELS.items() <= found["metadata"].get("labels", {}).items():
        raise RefusedError(
            f"The namespace {api.namespace} exists, and Slipway did not make it. "
            "To use it as it is, set cluster.existing_namespace: true."
        )


def remove_platform_objects(api: Api, with_namespace: bool) -> None:
    """Removes the platform's own objects, whether or not state has recorded them."""
    for spare in spares.list_spares(api):
        spares.remove_spare(api, spare.name)
    labels = selector(PLATFORM_LABELS)
    named = dict.fromkeys(("ClusterRoleBinding", "ClusterRole"), cluster_role_name(api.namespace))
    named |= {"Namespace": api.namespace} if with_namespace else {}

    def remaining() -> list[Manifest]:
        found = [each for kind in _PLATFORM_KINDS for each in api.find(kind, labels)]
        # A user who may not list these kinds has not created any either.
        found += [each for kind in OPTIONAL_KINDS for each in api.find_if_permitted(kind, labels)]
        found += [each for kind, name in named.items() for each in api.find(kind, labels, f"metadata.name={name}")]
        return found

    remove_all(api, remaining)
