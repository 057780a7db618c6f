"""Inspects the endpoints that run on a cluster."""

from stack_state.site import Site
from submission.errors import SlipwayError
from targets.channels import Published, RouteMember
from targets.kubernetes.client import conditions, connection, port_forward
from targets.kubernetes.manifests import pods, route
from targets.kubernetes.naming import ANY_SUBMISSION, BACKEND, COMPONENT, SUBMISSION, Owner
from targets.kubernetes.rollout import pod_logs, revisions, route_probes

connect = port_forward.reachable_url
logs = pod_logs.logs


def probe(site: Site, url: str, revision: str) -> str | None:
    return route_probes.probe(site, url, revision, timeout=5)


def replicas(site: Site, revision: str) -> tuple[int, int] | None:
    return revisions.replica_counts(connection.connect(site), Owner.from_site(site), revision)


def submission_ids(site: Site) -> list[str]:
    services = connection.connect(site).find("InferenceService", ANY_SUBMISSION)
    return sorted({each["metadata"]["labels"][SUBMISSION] for each in services})


def published(site: Site) -> dict[str, Published]:
    api, found = connection.connect(site), {}
    for kind in ("Service", "Route"):
        for each in api.find(kind, f"{ANY_SUBMISSION},{COMPONENT}=route"):
            if revision := route.revision_of(each):
                labels = each["metadata"]["labels"]
                member = RouteMember(share=0, backend=labels[BACKEND], is_knative=kind == "Route")
                found[labels[SUBMISSION]] = Published(member=member, revision=revision)
    return found


def last_requests(site: Site, revision: str) -> list[float | None]:
    from targets.usage import last_request_time

    api, found = connection.connect(site), []
    for pod in filter(conditions.is_active, api.find("Pod", Owner.from_site(site).selector(part=revision))):
        if not conditions.is_ready(pod):
            raise SlipwayError("one of its pods is not ready")
        with port_forward.forward_to_pod(api, pod["metadata"]["name"], pods.PORT) as origin:
            found.append(last_request_time(origin))
    return found
