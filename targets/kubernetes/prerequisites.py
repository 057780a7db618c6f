"""What a change needs of the cluster, checked before anything is changed. `doctor` runs the same checks.

Each raises the cause, or says what it found. What the user's roles hide is left to the change itself to find.
"""

import base64
from collections.abc import Callable

from stack_state.site import Site
from storage.store import S3Access
from submission.errors import SlipwayError
from submission.plan import Plan
from submission.platform import Platform
from targets.kubernetes import accounts, endpoint, entrance, isolation, kserve
from targets.kubernetes.api import KINDS, Api, if_permitted
from targets.kubernetes.build import KEY_VARIABLES
from targets.kubernetes.identity import connect, connect_to_remove
from targets.kubernetes.naming import BUILDER, PREDICTOR, Manifest, Owner, keys_name

Check = Callable[[Api, Platform], str]

PLATFORM_UP = "Run `slipway platform up`."
# Any other refusal may be a policy that admits only the cluster's own network.
_WRONG_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch")


def must_allow_update(site: Site, plan: Plan, previous: Plan | None, active: bool, dry_run: bool) -> None:
    """An update that leaves the endpoint as it is needs nothing, and so does a rollback to one that still runs."""
    api, owner, platform = connect(site), Owner.of(site), plan.platform
    live = {each["metadata"]["name"]: each for each in api.find("InferenceService", owner.selector())}
    if not active:
        _must_let_go(api, list(live.values()))
        return
    is_new = owner.endpoint_name(plan) not in live
    if (
        not is_new
        and previous
        and (previous.platform.cluster, previous.platform.route) == (platform.cluster, platform.route)
    ):
        return
    for check in (namespace, pod_accounts, *needed_by(platform).values()):
        with if_permitted():
            check(api, platform)
    kserve.must_be_running(api, endpoint.inference_service(owner, plan))
    if platform.route.host and (is_new or previous is None or previous.platform.route != platform.route):
        entrance.check(api, platform, knock=not dry_run)  # a preview may run where the hosts cannot be reached


def must_allow_removal(site: Site) -> None:
    if api := connect_to_remove(site):
        _must_let_go(api, api.find("InferenceService", Owner.of(site).selector()))


def _must_let_go(api: Api, services: list[Manifest]) -> None:
    if held := [each for each in services if each["metadata"].get("finalizers")]:
        kserve.must_be_running(api, held[0])


def needed_by(platform: Platform) -> dict[str, Check]:
    """Beyond the namespace and its accounts, by name."""
    cluster = platform.cluster
    checks: dict[str, tuple[object, Check]] = {
        "downloader": (True, _downloader),
        "Knative": (cluster.mode == "knative", _knative),
        "KEDA": (cluster.uses_keda, _keda),
        "roles": (platform.route.gateway, _roles),
        "isolation": (cluster.network_policy, _isolation),
    }
    return {name: check for name, (is_needed, check) in checks.items() if is_needed}


def namespace(api: Api, _platform: Platform) -> str:
    found = api.get("Namespace", api.namespace)
    if found is None:
        raise SlipwayError(f"There is no namespace {api.namespace}. {PLATFORM_UP}")
    if found["metadata"].get("deletionTimestamp"):
        raise SlipwayError(f"The namespace {api.namespace} is being deleted.")
    return api.namespace


def pod_accounts(api: Api, platform: Platform) -> str:
    by_role = bool(platform.cluster.oidc_provider_arn)
    for name in (BUILDER, PREDICTOR):
        account = api.get("ServiceAccount", name)
        if account is None:
            raise SlipwayError(f"There is no service account {name}. {PLATFORM_UP}")
        if by_role and accounts.ROLE_ANNOTATION not in account["metadata"].get("annotations", {}):
            raise SlipwayError(f"The service account {name} has no IAM role. {PLATFORM_UP}")
        if not by_role:
            _must_have_keys(api, platform, name)
    for name in platform.cluster.image_pull_secrets:
        if api.get("Secret", name) is None:
            raise SlipwayError(f"cluster.image_pull_secrets names {name}. Create that Secret in {api.namespace}.")
    return f"{BUILDER} and {PREDICTOR}, with {'IAM roles' if by_role else 'S3 keys'}"


def _must_have_keys(api: Api, platform: Platform, account: str) -> None:
    from storage.s3 import S3Store

    data = (api.get("Secret", keys_name(account)) or {}).get("data", {})
    if not set(KEY_VARIABLES) <= set(data):
        raise SlipwayError(f"The Secret {keys_name(account)} lacks the S3 keys of {account}. {PLATFORM_UP}")
    keys = [base64.b64decode(data[name]).decode(errors="replace") for name in KEY_VARIABLES]
    ours = Site.for_platform(platform).external_s3
    try:
        store = S3Store(f"s3://{platform.models_bucket}", S3Access(ours.endpoint, ours.region, *keys))
        next(store.entries(keys_name(account)), None)
    except SlipwayError as error:
        if code := next((code for code in _WRONG_KEYS if code in str(error)), None):
            raise SlipwayError(
                f"The store does not accept the S3 keys of {account} ({code}). "
                "Run `slipway platform up` with the right ones."
            ) from None


def _downloader(api: Api, platform: Platform) -> str:
    if not api.serves("InferenceService"):
        raise SlipwayError(f"The cluster has no InferenceService kind. {kserve.INSTALL}")
    return kserve.downloader(api, f"s3://{platform.models_bucket}/submission/digest/")


def _knative(api: Api, _platform: Platform) -> str:
    if not api.serves("Route"):
        raise SlipwayError("cluster.mode is knative, but Knative Serving is not installed.")
    return KINDS["Route"][0]


def _keda(api: Api, platform: Platform) -> str:
    if not api.serves("ScaledObject"):
        raise SlipwayError("cluster.replicas.metric is requests, but KEDA is not installed. Install it before KServe.")
    return f"installed; it is to ask {platform.cluster.monitoring.prometheus}"


def _roles(api: Api, _platform: Platform) -> str:
    if not accounts.is_upgraded(api):
        raise SlipwayError(f"An earlier Slipway made this platform, and its roles lack the newer kinds. {PLATFORM_UP}")
    return "they cover every kind"


def _isolation(api: Api, platform: Platform) -> str:
    _roles(api, platform)
    must_be_declared(api, isolation.policies(platform))
    return "declared; only a network plugin that supports NetworkPolicies enforces them"


def must_be_declared(api: Api, manifests: list[Manifest]) -> None:
    for manifest in manifests:
        kind, name = manifest["kind"], manifest["metadata"]["name"]
        if api.get(kind, name) is None:
            raise SlipwayError(f"The platform file asks for the {kind} {name}, which is not there. {PLATFORM_UP}")


def must_have_the_operator(api: Api) -> None:
    if not (api.serves("PodMonitor") and api.serves("PrometheusRule")):
        raise SlipwayError(
            "cluster.monitoring.operator is true, but the Prometheus Operator's kinds are not installed."
        )
