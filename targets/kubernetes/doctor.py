"""Whether a cluster is ready for submissions, and what to do where it is not."""

import re
from functools import partial

from submission.errors import SlipwayError
from submission.platform import Platform
from targets.host import Diagnosis, run_diagnosis
from targets.kubernetes import accounts, entrance, kserve, monitoring, nodes, platform_key, prerequisites, scaling
from targets.kubernetes.api import KINDS, Api, if_permitted
from targets.kubernetes.identity import api_of, identity_of
from targets.kubernetes.kserve import OLDEST_KSERVE
from targets.kubernetes.naming import COMPONENT, MANAGED, SUBMISSION, Manifest, selector
from targets.kubernetes.ownership import LATER_KINDS
from targets.kubernetes.prerequisites import PLATFORM_UP, Check

# From this release a Job has a pod failure policy, and its pods the label batch.kubernetes.io/job-name.
OLDEST_KUBERNETES = (1, 27)

_LATER = [KINDS[kind][1] for kind in (*LATER_KINDS, *accounts.OPTIONAL_KINDS)]


def diagnose(platform: Platform) -> list[Diagnosis]:
    api = api_of(platform)
    results = [run_diagnosis("cluster", partial(_cluster, api, platform))]
    if not results[0][1]:
        return results
    checks: dict[str, Check] = {
        "namespace": prerequisites.namespace,
        "accounts": prerequisites.pod_accounts,
        "permissions": _permissions,
        "API key": _api_key,
        "KServe": _kserve,
        **prerequisites.needed_by(platform),
        **({"route": entrance.check} if platform.route.host else {}),
        **({"monitoring": _monitoring} if platform.cluster.monitoring.operator else {}),
        "nodes": nodes.check,
    }
    return results + [run_diagnosis(name, partial(_if_visible, check, api, platform)) for name, check in checks.items()]


def _if_visible(check: Check, api: Api, platform: Platform) -> str:
    with if_permitted():
        return check(api, platform)
    return "not checked, since your roles do not show it"


def _cluster(api: Api, _platform: Platform) -> str:
    release = (api.read("/version") or {}).get("gitVersion", "")
    if (version := _version(release)) and version < OLDEST_KUBERNETES:
        raise SlipwayError(f"Kubernetes {release} is too old: upgrade to {_text(OLDEST_KUBERNETES)} or later.")
    return f"Kubernetes {release} at {api.configuration.host}, known to stacks as {identity_of(api)}"


def _permissions(api: Api, _platform: Platform) -> str:
    is_upgraded = accounts.is_upgraded(api)
    missing = [
        f"{verb} {resource}"
        for rule in accounts.DEPLOYER_RULES
        for resource in rule["resources"]
        for verb in rule["verbs"]
        if (is_upgraded or resource not in _LATER) and not _may(api, rule["apiGroups"][0], resource, verb)
    ]
    if missing:
        more = f" and {len(missing) - 6} more" if len(missing) > 6 else ""
        raise SlipwayError(
            f"In {api.namespace} you may not {', '.join(missing[:6])}{more}. "
            "Add a group of yours to cluster.deployers, and have an administrator run `slipway platform up`."
        )
    older = f", as an earlier Slipway made it, so without disruption budgets. {PLATFORM_UP}"
    return "those of slipway-deployer" + ("" if is_upgraded else older)


def _may(api: Api, group: str, resource: str, verb: str) -> bool:
    plural, _, part = resource.partition("/")
    asked = {"namespace": api.namespace, "group": group, "resource": plural, "subresource": part, "verb": verb}
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview"}
    answer = api.post(
        "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review | {"spec": {"resourceAttributes": asked}}
    )
    return bool(answer["status"]["allowed"])


def _api_key(api: Api, platform: Platform) -> str:
    """Fails for an endpoint that still takes a retired key, or that is published without one and not declared open."""
    current, predictors = platform_key.read(api), selector({MANAGED: "slipway", COMPONENT: "predictor"})
    keys = {each["metadata"]["name"]: platform_key.key_in(each) for each in api.find("Secret", predictors)}
    routes = (each for kind in ("Ingress", "HTTPRoute", "DomainMapping") for each in _routes(api, kind))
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


def _routes(api: Api, kind: str) -> list[Manifest]:
    with if_permitted():
        return api.find(kind, f"{MANAGED}=slipway,{SUBMISSION}")
    return []


def _kserve(api: Api, _platform: Platform) -> str:
    if not api.serves("InferenceService"):
        raise SlipwayError(f"The cluster has no InferenceService kind. {kserve.INSTALL}")
    controller = kserve.controller(api)
    if controller is None:
        name = accounts.KSERVE_CONTROLLER
        raise SlipwayError(f"The cluster has KServe's kinds, but no Deployment {name}. {kserve.INSTALL}")
    containers = controller["spec"]["template"]["spec"]["containers"]
    image = next((each for each in containers if each["name"] == "manager"), containers[0])["image"]
    version = _version(image.partition("@")[0].rpartition("/")[2].partition(":")[2])
    if version and version < OLDEST_KSERVE:
        raise SlipwayError(f"KServe {_text(version)} is too old. {kserve.INSTALL}")
    kserve.must_be_running(api)
    return f"KServe {_text(version)}" if version else f"running; {image} does not tell its version"


def _monitoring(api: Api, platform: Platform) -> str:
    prerequisites.must_have_the_operator(api)
    prerequisites.must_be_declared(api, monitoring.objects(platform))
    return "the PodMonitor, the alerts and the dashboard are declared"


def _version(text: str) -> tuple[int, int] | None:
    match = re.match(r"v?(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else None


def _text(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
