"""Checks that the cluster has what an update or a destroy needs, before anything changes. `doctor` runs them too.

Each check returns what it found, or raises. A check that RBAC forbids is skipped.
"""

import base64
from collections.abc import Callable

from arena.events import EVENTS_PREFIX
from stack_state.site import Site
from storage.store import S3Access
from submission.errors import RefusedError, SlipwayError
from submission.plan import Plan
from submission.platform import Platform
from targets.kubernetes.client.api import KINDS, Api, if_permitted
from targets.kubernetes.client.connection import connect, connect_unless_gone
from targets.kubernetes.doctor import ingress, kserve, versions
from targets.kubernetes.manifests import accounts, endpoint, network_policies
from targets.kubernetes.manifests.build import KEY_VARIABLES
from targets.kubernetes.naming import BUILDER, PREDICTOR, ROUTER, Manifest, Owner, s3_secret_name

Check = Callable[[Api, Platform], str]

UP_HINT = "Run `slipway platform up`."
# Any other S3 error may come from a policy that admits only the cluster's own network.
_WRONG_KEY_CODES = ("InvalidAccessKeyId", "SignatureDoesNotMatch")


def validate_update(site: Site, plan: Plan, previous: Plan | None, active: bool, dry_run: bool) -> None:
    """Raises if the cluster cannot carry out the update. Keeping or returning to a live endpoint needs no check."""
    api, owner, platform = connect(site), Owner.from_site(site), plan.platform
    live = {each["metadata"]["name"]: each for each in api.find("InferenceService", owner.selector())}
    if not active:
        _require_finalizers_can_run(api, list(live.values()))
        return
    is_new = owner.endpoint_name(plan) not in live
    settings = (platform.cluster, platform.route)
    if not is_new and previous and (previous.platform.cluster, previous.platform.route) == settings:
        return
    if plan.engine:
        versions.check_kubernetes(api)
    for check in (check_namespace, check_service_accounts, *checks_for(platform).values()):
        with if_permitted():
            check(api, platform)
    kserve.require_running(api, endpoint.inference_service(owner, plan))
    if platform.route.host and (is_new or previous is None or previous.platform.route != platform.route):
        ingress.check(api, platform, send_request=not dry_run)  # a preview may be unable to reach the hosts


def validate_removal(site: Site) -> None:
    if api := connect_unless_gone(site):
        _require_finalizers_can_run(api, api.find("InferenceService", Owner.from_site(site).selector()))


def _require_finalizers_can_run(api: Api, services: list[Manifest]) -> None:
    if with_finalizers := [each for each in services if each["metadata"].get("finalizers")]:
        kserve.require_running(api, with_finalizers[0])


def checks_for(platform: Platform) -> dict[str, Check]:
    """Returns, by name, the checks that these settings need besides those of the namespace and service accounts."""
    cluster = platform.cluster
    checks: dict[str, tuple[object, Check]] = {
        "downloader": (True, kserve.check_storage_container),
        "Knative": (cluster.mode == "knative", _check_knative),
        "KEDA": (cluster.uses_keda, _check_keda),
        "roles": (platform.route.gateway, _check_roles),
        "isolation": (cluster.network_policy, _check_network_policies),
    }
    return {name: check for name, (is_needed, check) in checks.items() if is_needed}


def check_namespace(api: Api, _platform: Platform) -> str:
    found = api.get("Namespace", api.namespace)
    if found is None:
        raise SlipwayError(f"There is no namespace {api.namespace}. {UP_HINT}")
    if found["metadata"].get("deletionTimestamp"):
        raise SlipwayError(f"The namespace {api.namespace} is being deleted.")
    return api.namespace


def check_service_accounts(api: Api, platform: Platform) -> str:
    by_role = bool(platform.cluster.oidc_provider_arn)
    for name in (BUILDER, PREDICTOR):
        account = api.get("ServiceAccount", name)
        if account is None:
            raise SlipwayError(f"There is no service account {name}. {UP_HINT}")
        if by_role and accounts.ROLE_ANNOTATION not in account["metadata"].get("annotations", {}):
            raise SlipwayError(f"The service account {name} has no IAM role. {UP_HINT}")
        if not by_role:
            _require_s3_keys(api, Site.for_platform(platform), name)
    for name in platform.cluster.image_pull_secrets:
        if api.get("Secret", name) is None:
            raise SlipwayError(f"cluster.image_pull_secrets names {name}. Create that Secret in {api.namespace}.")
    return f"{BUILDER} and {PREDICTOR}, with {'IAM roles' if by_role else 'S3 keys'}"


def require_router_account(api: Api, site: Site, has_keys: bool) -> None:
    """Raises unless an arena's router can be given access to S3."""
    if api.get("ServiceAccount", ROUTER) is None:
        variables = " and ".join(f"SLIPWAY_ROUTER_{name}" for name in KEY_VARIABLES)
        keys = f", with keys for {EVENTS_PREFIX} of {site.models_bucket} in {variables}" if has_keys else ""
        raise RefusedError(
            f"An arena's router stores its events as the service account {ROUTER}, which this platform lacks. "
            f"Have an administrator run `slipway platform up`{keys}."
        )
    if has_keys:
        _require_s3_keys(api, site, ROUTER)


def _require_s3_keys(api: Api, site: Site, account: str) -> None:
    from storage.s3 import S3Store

    data = (api.get("Secret", s3_secret_name(account)) or {}).get("data", {})
    if not set(KEY_VARIABLES) <= set(data):
        raise SlipwayError(f"The Secret {s3_secret_name(account)} lacks the S3 keys of {account}. {UP_HINT}")
    keys = [base64.b64decode(data[name]).decode(errors="replace") for name in KEY_VARIABLES]
    access = site.external_s3
    try:
        store = S3Store(f"s3://{site.models_bucket}", S3Access(access.endpoint, access.region, *keys))
        next(store.entries(s3_secret_name(account)), None)
    except SlipwayError as error:
        if code := next((code for code in _WRONG_KEY_CODES if code in str(error)), None):
            raise SlipwayError(
                f"The store does not accept the S3 keys of {account} ({code}). "
                "Run `slipway platform up` with the right ones."
            ) from None


def _check_knative(api: Api, _platform: Platform) -> str:
    if not api.has_kind("Route"):
        raise SlipwayError("cluster.mode is knative, but Knative Serving is not installed.")
    return KINDS["Route"][0]


def _check_keda(api: Api, platform: Platform) -> str:
    if not api.has_kind("ScaledObject"):
        raise SlipwayError("cluster.replicas.metric is requests, but KEDA is not installed. Install it before KServe.")
    return f"installed; it will query {platform.cluster.monitoring.prometheus}"


def _check_roles(api: Api, _platform: Platform) -> str:
    if not accounts.covers(api, "HTTPRoute"):
        raise SlipwayError(f"An earlier Slipway made this platform, and its roles lack the newer kinds. {UP_HINT}")
    return "they cover every kind"


def _check_network_policies(api: Api, platform: Platform) -> str:
    _check_roles(api, platform)
    require_objects(api, network_policies.policies(platform))
    return "declared; only a network plugin that supports NetworkPolicies enforces them"


def require_objects(api: Api, manifests: list[Manifest]) -> None:
    for manifest in manifests:
        kind, name = manifest["kind"], manifest["metadata"]["name"]
        if api.get(kind, name) is None:
            raise SlipwayError(f"The platform file asks for the {kind} {name}, which is not there. {UP_HINT}")


def require_prometheus_operator(api: Api) -> None:
    if not (api.has_kind("PodMonitor") and api.has_kind("PrometheusRule")):
        raise SlipwayError(
            "cluster.monitoring.operator is true, but the Prometheus Operator's kinds are not installed."
        )
