"""The checks of `slipway doctor` for a cluster. Each returns what it found, or raises an error with the remedy."""

from functools import partial

from submission.errors import SlipwayError
from submission.platform import Platform
from targets.host import Diagnosis, run_diagnosis
from targets.kubernetes.client.api import KINDS, Api, if_permitted
from targets.kubernetes.client.connection import platform_api, read_cluster_uid
from targets.kubernetes.client.ownership import NEWER_KINDS
from targets.kubernetes.doctor import ingress, kserve, nodes, prerequisites, versions
from targets.kubernetes.doctor.prerequisites import UP_HINT, Check
from targets.kubernetes.manifests import accounts, monitoring, scaling
from targets.kubernetes.naming import ANY_SUBMISSION, COMPONENT, PART_OF, SUBMISSION, selector
from targets.kubernetes.platform import platform_key


def diagnose(platform: Platform) -> list[Diagnosis]:
    api = platform_api(platform)
    results = [run_diagnosis("cluster", partial(_check_cluster, api))]
    if not results[0].passed:
        return results
    checks: dict[str, Check] = {
        "namespace": prerequisites.check_namespace,
        "accounts": prerequisites.check_service_accounts,
        "permissions": _check_permissions,
        "API key": _check_api_key,
        "KServe": _check_kserve,
        **prerequisites.checks_for(platform),
        **({"route": ingress.check} if platform.route.host else {}),
        **({"monitoring": _check_monitoring} if platform.cluster.monitoring.operator else {}),
        "nodes": nodes.check,
    }
    return results + [run_diagnosis(name, partial(_try_check, check, api, platform)) for name, check in checks.items()]


def _try_check(check: Check, api: Api, platform: Platform) -> str:
    with if_permitted():
        return check(api, platform)
    return "not checked, since your roles may not read it"


def _check_cluster(api: Api) -> str:
    return f"{versions.check_kubernetes(api)} at {api.configuration.host}, known to stacks as {read_cluster_uid(api)}"


def _check_permissions(api: Api, _platform: Platform) -> str:
    lacking = [kind for kind in NEWER_KINDS if not accounts.covers(api, kind)]
    excused = [KINDS[kind][1] for kind in (*lacking, *(accounts.OPTIONAL_KINDS if "HTTPRoute" in lacking else ()))]
    missing = [
        f"{verb} {resource}"
        for rule in accounts.DEPLOYER_RULES
        for resource in rule["resources"]
        for verb in rule["verbs"]
        if resource not in excused
        and not (lacking and (verb, resource) == ("patch", "pods"))
        and not _is_allowed(api, rule["apiGroups"][0], resource, verb)
    ]
    if missing:
        more = f" and {len(missing) - 6} more" if len(missing) > 6 else ""
        raise SlipwayError(
            f"In {api.namespace} you may not {', '.join(missing[:6])}{more}. "
            "Add a group of yours to cluster.deployers, and have an administrator run `slipway platform up`."
        )
    features = "disruption budgets or channels" if "PodDisruptionBudget" in lacking else "channels"
    older = f", as an earlier Slipway made it, so without {features}. {UP_HINT}"
    return "those of slipway-deployer" + (older if lacking else "")


def _is_allowed(api: Api, group: str, resource: str, verb: str) -> bool:
    plural, _, part = resource.partition("/")
    attributes = {"namespace": api.namespace, "group": group, "resource": plural, "subresource": part, "verb": verb}
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview"}
    answer = api.post(
        "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review | {"spec": {"resourceAttributes": attributes}}
    )
    return bool(answer["status"]["allowed"])


def _check_api_key(api: Api, platform: Platform) -> str:
    """Raises if an endpoint still accepts a retired key, or is published without a key and not declared open."""
    current, predictors = platform_key.read(api), selector({PART_OF: "slipway", COMPONENT: "predictor"})
    keys = {each["metadata"]["name"]: platform_key.key_from_secret(each) for each in api.find("Secret", predictors)}
    kinds = ("Ingress", "HTTPRoute", "DomainMapping")
    routes = (each for kind in kinds for each in api.find_if_permitted(kind, ANY_SUBMISSION))
    published = {each["metadata"]["labels"][SUBMISSION] for each in routes}
    keyless, retired = set(), set()
    for service in api.find("InferenceService", predictors):
        labels, key = service["metadata"]["labels"], keys.get(service["metadata"]["name"])
        if not key and not platform.cluster.is_open(labels[SUBMISSION]):
            keyless.add(labels[SUBMISSION])
        if key and current and current.has_replaced(key):
            retired.add(labels[SUBMISSION])
        # Knative gives a service that lacks this label a public address of its own.
        if scaling.is_knative(service) and "networking.knative.dev/visibility" not in labels:
            published.add(labels[SUBMISSION])
    problems = []
    if exposed := sorted(keyless & published):
        problems.append(f"Published with no API key: {', '.join(exposed)}. `slipway up` on each says what to do.")
    if retired:
        problems.append(f"Still on a retired API key: {', '.join(sorted(retired))}. Run `slipway up` on each.")
    if problems:
        raise SlipwayError(" ".join(problems))
    found = "`slipway platform key` prints it" if current else "the next `slipway platform up` generates it"
    return found + (f"; open inside the cluster: {', '.join(sorted(keyless))}" if keyless else "")


def _check_kserve(api: Api, _platform: Platform) -> str:
    kserve.require_installed(api)
    controller = kserve.find_controller(api)
    if controller is None:
        name = accounts.KSERVE_CONTROLLER
        raise SlipwayError(f"The cluster has KServe's kinds, but no Deployment {name}. {kserve.INSTALL_HINT}")
    containers = controller["spec"]["template"]["spec"]["containers"]
    image = next((each for each in containers if each["name"] == "manager"), containers[0])["image"]
    version = versions.parse(image.partition("@")[0].rpartition("/")[2].partition(":")[2])
    if version and version < kserve.MIN_KSERVE_VERSION:
        raise SlipwayError(f"KServe {versions.dotted(version)} is too old. {kserve.INSTALL_HINT}")
    kserve.require_running(api)
    return f"KServe {versions.dotted(version)}" if version else f"running; {image} does not tell its version"


def _check_monitoring(api: Api, platform: Platform) -> str:
    prerequisites.require_prometheus_operator(api)
    prerequisites.require_objects(api, monitoring.objects(platform))
    return "the PodMonitor, the alerts and the dashboard are declared"
