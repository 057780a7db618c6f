"""Whether KServe can do what a change needs of it. Each check raises the cause, or says what it found."""

import re

from submission.errors import SlipwayError
from targets.kubernetes.accounts import KSERVE_CONTROLLER
from targets.kubernetes.api import Api, ApiError, if_permitted
from targets.kubernetes.naming import Manifest

# The charts of 0.17 give no storage container that may download two models.
OLDEST_KSERVE = (0, 18)
INSTALL = "Install KServe {}.{} or later.".format(*OLDEST_KSERVE)


def controller(api: Api) -> Manifest | None:
    """Its Deployment, in whichever namespace. A distribution may call it something else."""
    found = api.read("/apis/apps/v1/deployments", fieldSelector=f"metadata.name={KSERVE_CONTROLLER}") or {}
    return max(found.get("items") or [], key=_is_running, default=None)


def must_be_running(api: Api, service: Manifest | None = None) -> None:
    """Its webhook, which is part of the controller, is also asked about `service`."""
    with if_permitted():
        if (found := controller(api)) and not _is_running(found):
            raise _down(f"{KSERVE_CONTROLLER} in the namespace {found['metadata']['namespace']} has no running pod")
    if service is None:
        return
    try:
        with if_permitted():
            api.try_out(service)
    except ApiError as error:
        if "failed calling webhook" in error.reason and "kserve" in error.reason.partition('": ')[0]:
            raise _down(f"its webhook does not answer ({error.reason.rpartition(': ')[2]})") from None
        if error.status in (400, 403, 422) and "uid" not in service["metadata"]:
            raise SlipwayError(f"The cluster would refuse the InferenceService: {error.reason}.") from None
        if not error.status:
            raise


def downloader(api: Api, uri: str) -> str:
    """KServe takes the first storage container that fits. With none it uses its own, which takes `storageUris`."""
    for found in api.find("ClusterStorageContainer"):
        name, spec = found["metadata"]["name"], found["spec"]
        if found.get("disabled") or spec.get("workloadType", "initContainer") != "initContainer":
            continue
        if not any(_fits(form, uri) for form in spec["supportedUriFormats"]):
            continue
        if not spec.get("supportsMultiModelDownload"):
            raise SlipwayError(
                f"KServe's ClusterStorageContainer {name} lacks supportsMultiModelDownload: true, so no predictor "
                f"could start. Set it there. KServe's charts do so from {OLDEST_KSERVE[0]}.{OLDEST_KSERVE[1]}."
            )
        limit = spec["container"].get("resources", {}).get("limits", {}).get("memory")
        return f"the ClusterStorageContainer {name}, with {f'{limit} of memory' if limit else 'no memory limit'}"
    return "KServe's built-in one"


def _fits(form: Manifest, uri: str) -> bool:
    if form.get("prefix"):
        return uri.startswith(form["prefix"])
    try:
        return bool(form.get("regex") and re.search(form["regex"], uri))
    except re.error:  # Go's syntax is not quite Python's
        return False


def _is_running(deployment: Manifest) -> bool:
    return bool(deployment.get("status", {}).get("availableReplicas"))


def _down(sign: str) -> SlipwayError:
    return SlipwayError(
        f"KServe's controller is down: {sign}. Until it is back, no InferenceService can be made, changed or removed."
    )
