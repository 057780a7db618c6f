"""Checks that KServe is installed, that its controller runs, and that it can download a predictor's artifacts."""

import re

from submission.errors import SlipwayError
from submission.platform import Platform
from targets.kubernetes.client.api import Api, ApiError, if_permitted
from targets.kubernetes.manifests.accounts import KSERVE_CONTROLLER
from targets.kubernetes.naming import Manifest

# KServe 0.17's Helm charts have no storage container that can download two models.
MIN_KSERVE_VERSION = (0, 18)
_MIN_VERSION_TEXT = "{}.{}".format(*MIN_KSERVE_VERSION)
INSTALL_HINT = f"Install KServe {_MIN_VERSION_TEXT} or later."


def require_installed(api: Api) -> None:
    if not api.has_kind("InferenceService"):
        raise SlipwayError(f"The cluster has no InferenceService kind. {INSTALL_HINT}")


def find_controller(api: Api) -> Manifest | None:
    """Returns the controller's Deployment from any namespace, or None. A distribution may name it differently."""
    found = api.read("/apis/apps/v1/deployments", fieldSelector=f"metadata.name={KSERVE_CONTROLLER}") or {}
    return max(found.get("items") or [], key=_is_running, default=None)


def require_running(api: Api, service: Manifest | None = None) -> None:
    """Raises if the controller is down, or if its webhook fails a dry run of `service`."""
    with if_permitted():
        if (found := find_controller(api)) and not _is_running(found):
            raise _outage(f"{KSERVE_CONTROLLER} in the namespace {found['metadata']['namespace']} has no running pod")
    if service is None:
        return
    try:
        with if_permitted():
            api.dry_run(service)
    except ApiError as error:
        if "failed calling webhook" in error.reason and "kserve" in error.reason.partition('": ')[0]:
            raise _outage(f"its webhook does not answer ({error.reason.rpartition(': ')[2]})") from None
        if error.status in (400, 403, 422) and "uid" not in service["metadata"]:
            raise SlipwayError(f"The cluster would refuse the InferenceService: {error.reason}.") from None
        if not error.status:
            raise


def check_storage_container(api: Api, platform: Platform) -> str:
    """Checks the first ClusterStorageContainer that supports the models bucket. Without one, KServe uses its own."""
    require_installed(api)
    uri = f"s3://{platform.models_bucket}/submission/digest/"
    for found in api.find("ClusterStorageContainer"):
        name, spec = found["metadata"]["name"], found["spec"]
        if found.get("disabled") or spec.get("workloadType", "initContainer") != "initContainer":
            continue
        if not any(_supports(uri_format, uri) for uri_format in spec["supportedUriFormats"]):
            continue
        if not spec.get("supportsMultiModelDownload"):
            raise SlipwayError(
                f"KServe's ClusterStorageContainer {name} lacks supportsMultiModelDownload: true, so no predictor "
                f"could start. Set it there. KServe's charts do so from {_MIN_VERSION_TEXT}."
            )
        limit = spec["container"].get("resources", {}).get("limits", {}).get("memory")
        return f"the ClusterStorageContainer {name}, with {f'{limit} of memory' if limit else 'no memory limit'}"
    return "KServe's built-in one"


def _supports(uri_format: Manifest, uri: str) -> bool:
    if uri_format.get("prefix"):
        return uri.startswith(uri_format["prefix"])
    try:
        return bool(uri_format.get("regex") and re.search(uri_format["regex"], uri))
    except re.error:  # Go's syntax is not quite Python's
        return False


def _is_running(deployment: Manifest) -> bool:
    return bool(deployment.get("status", {}).get("availableReplicas"))


def _outage(cause: str) -> SlipwayError:
    return SlipwayError(
        f"KServe's controller is down: {cause}. Until it is back, no InferenceService can be made, changed or removed."
    )
