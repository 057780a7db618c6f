"""Whether a cluster is ready for submissions, and what to do where it is not."""

import re
from functools import partial

from submission.errors import SlipwayError
from submission.platform import Platform
from targets.host import Diagnosis, outcome
from targets.kubernetes import accounts
from targets.kubernetes.api import KINDS, Api
from targets.kubernetes.build import KEY_VARIABLES
from targets.kubernetes.identity import api_of, identity_of
from targets.kubernetes.naming import BUILDER, PREDICTOR, keys_name

# From this release a Job has a pod failure policy, and its pods the label batch.kubernetes.io/job-name.
OLDEST_KUBERNETES = (1, 27)
OLDEST_KSERVE = (0, 17)

_PLATFORM_UP = "Run `slipway platform up`."
_KNATIVE = KINDS["Route"][0]


def diagnose(platform: Platform) -> list[Diagnosis]:
    api = api_of(platform)
    results = [outcome("cluster", partial(_cluster, api, platform))]
    if not results[0][1]:
        return results
    checks = {"namespace": _namespace, "accounts": _accounts, "permissions": _permissions, "KServe": _kserve}
    if platform.cluster.mode == "knative":
        checks["Knative"] = _knative
    return results + [outcome(name, partial(check, api, platform)) for name, check in checks.items()]


def _cluster(api: Api, _platform: Platform) -> str:
    release = (api.read("/version") or {}).get("gitVersion", "")
    if (version := _version(release)) and version < OLDEST_KUBERNETES:
        raise SlipwayError(f"Kubernetes {release} is too old: upgrade to {_text(OLDEST_KUBERNETES)} or later.")
    return f"Kubernetes {release} at {api.configuration.host}, known to stacks as {identity_of(api)}"


def _namespace(api: Api, _platform: Platform) -> str:
    found = api.read(f"/api/v1/namespaces/{api.namespace}")
    if found is None:
        raise SlipwayError(f"There is no namespace {api.namespace}. {_PLATFORM_UP}")
    if found["metadata"].get("deletionTimestamp"):
        raise SlipwayError(f"The namespace {api.namespace} is being deleted.")
    return api.namespace


def _accounts(api: Api, platform: Platform) -> str:
    by_role = bool(platform.cluster.oidc_provider_arn)
    for name in (BUILDER, PREDICTOR):
        account = api.get("ServiceAccount", name)
        if account is None:
            raise SlipwayError(f"There is no service account {name}. {_PLATFORM_UP}")
        if by_role and accounts.ROLE_ANNOTATION not in account["metadata"].get("annotations", {}):
            raise SlipwayError(f"The service account {name} has no IAM role. {_PLATFORM_UP}")
        if not by_role and not set(KEY_VARIABLES) <= set((api.get("Secret", keys_name(name)) or {}).get("data", {})):
            raise SlipwayError(f"The Secret {keys_name(name)} lacks the S3 keys of {name}. {_PLATFORM_UP}")
    for name in platform.cluster.image_pull_secrets:
        if api.get("Secret", name) is None:
            raise SlipwayError(f"cluster.image_pull_secrets names {name}. Create that Secret in {api.namespace}.")
    return f"{BUILDER} and {PREDICTOR}, with {'IAM roles' if by_role else 'S3 keys'}"


def _permissions(api: Api, _platform: Platform) -> str:
    missing = [
        f"{verb} {resource}"
        for rule in accounts.DEPLOYER_RULES
        for resource in rule["resources"]
        for verb in rule["verbs"]
        if not _may(api, rule["apiGroups"][0], resource, verb)
    ]
    if missing:
        more = f" and {len(missing) - 6} more" if len(missing) > 6 else ""
        raise SlipwayError(
            f"In {api.namespace} you may not {', '.join(missing[:6])}{more}. "
            "Add a group of yours to cluster.deployers, and have an administrator run `slipway platform up`."
        )
    return "those of slipway-deployer"


def _may(api: Api, group: str, resource: str, verb: str) -> bool:
    plural, _, part = resource.partition("/")
    asked = {"namespace": api.namespace, "group": group, "resource": plural, "subresource": part, "verb": verb}
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview"}
    answer = api.post(
        "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review | {"spec": {"resourceAttributes": asked}}
    )
    return bool(answer["status"]["allowed"])


def _kserve(api: Api, _platform: Platform) -> str:
    remedy = f"Install KServe {_text(OLDEST_KSERVE)} or later."
    if api.read(f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{accounts.KSERVE_CRD}") is None:
        raise SlipwayError(f"The cluster has no InferenceService kind. {remedy}")
    found = api.read("/apis/apps/v1/deployments", fieldSelector=f"metadata.name={accounts.KSERVE_CONTROLLER}") or {}
    if not found.get("items"):
        raise SlipwayError(f"The cluster has KServe's kinds, but no Deployment {accounts.KSERVE_CONTROLLER}. {remedy}")
    controller = found["items"][0]
    containers = controller["spec"]["template"]["spec"]["containers"]
    image = next((each for each in containers if each["name"] == "manager"), containers[0])["image"]
    version = _version(image.partition("@")[0].rpartition("/")[2].partition(":")[2])
    if version and version < OLDEST_KSERVE:
        raise SlipwayError(f"KServe {_text(version)} is too old. {remedy}")
    if not controller.get("status", {}).get("availableReplicas"):
        place = controller["metadata"]["namespace"]
        raise SlipwayError(f"{accounts.KSERVE_CONTROLLER} in the namespace {place} has no running pod.")
    return f"KServe {_text(version)}" if version else f"running; {image} does not tell its version"


def _knative(api: Api, _platform: Platform) -> str:
    if api.read(f"/apis/{_KNATIVE}") is None:
        raise SlipwayError("cluster.mode is knative, but Knative Serving is not installed.")
    return _KNATIVE


def _version(text: str) -> tuple[int, int] | None:
    match = re.match(r"v?(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else None


def _text(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
