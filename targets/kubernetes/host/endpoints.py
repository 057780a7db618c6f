"""Inspects the endpoints that run on a cluster."""

from typing import TYPE_CHECKING

from stack_state.site import Site
from submission.errors import SlipwayError
from targets.kubernetes import diagnosis, endpoint, identity, reach, rollout
from targets.kubernetes import logs as pod_logs
from targets.kubernetes.naming import MANAGED, SUBMISSION, Owner

if TYPE_CHECKING:
    from targets.usage import Usage

_PROBE_SECONDS = 5

connect = reach.reach
logs = pod_logs.logs


def probe(site: Site, url: str, revision: str) -> str | None:
    return rollout.probe(site, url, revision, _PROBE_SECONDS)


def replicas(site: Site, revision: str) -> tuple[int, int] | None:
    return rollout.replicas(identity.connect(site), Owner.of(site), revision)


def submission_ids(site: Site) -> list[str]:
    services = identity.connect(site).find("InferenceService", f"{MANAGED}=slipway,{SUBMISSION}")
    return sorted({each["metadata"]["labels"][SUBMISSION] for each in services})


def usage(site: Site, revision: str) -> "dict[str, Usage]":
    from targets.usage import scrape

    api, found = identity.connect(site), {}
    for pod in filter(diagnosis.is_living, api.find("Pod", Owner.of(site).selector(part=revision))):
        if not diagnosis.is_ready(pod):
            raise SlipwayError("one of its pods is not ready")
        with reach.reach_pod(api, pod["metadata"]["name"], endpoint.PORT) as origin:
            found[pod["metadata"]["name"]] = scrape(origin)
    return found
