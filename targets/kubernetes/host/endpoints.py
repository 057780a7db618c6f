"""Inspects the endpoints that run on a cluster."""

from typing import TYPE_CHECKING

from stack_state.site import Site
from submission.errors import SlipwayError
from targets.kubernetes.client import conditions, connection, port_forward
from targets.kubernetes.manifests import inference_service
from targets.kubernetes.naming import ANY_SUBMISSION, SUBMISSION, Owner
from targets.kubernetes.rollout import pod_logs, revisions, route_probes

if TYPE_CHECKING:
    from targets.usage import Usage

connect = port_forward.reachable_url
logs = pod_logs.logs


def probe(site: Site, url: str, revision: str) -> str | None:
    return route_probes.probe(site, url, revision, timeout=5)


def replicas(site: Site, revision: str) -> tuple[int, int] | None:
    return revisions.replica_counts(connection.connect(site), Owner.from_site(site), revision)


def submission_ids(site: Site) -> list[str]:
    services = connection.connect(site).find("InferenceService", ANY_SUBMISSION)
    return sorted({each["metadata"]["labels"][SUBMISSION] for each in services})


def usage(site: Site, revision: str) -> "dict[str, Usage]":
    from targets.usage import scrape

    api, found = connection.connect(site), {}
    for pod in filter(conditions.is_active, api.find("Pod", Owner.from_site(site).selector(part=revision))):
        if not conditions.is_ready(pod):
            raise SlipwayError("one of its pods is not ready")
        with port_forward.forward_to_pod(api, pod["metadata"]["name"], inference_service.PORT) as origin:
            found[pod["metadata"]["name"]] = scrape(origin)
    return found
