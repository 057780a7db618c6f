"""Runs a build's Job to completion, and replaces a Job that is outdated or was left by a killed `up`."""

from http import HTTPStatus

from storage.manifest import find_damage
from storage.store import Store
from submission.errors import SlipwayError
from targets.builds import artifact_fingerprint
from targets.kubernetes.client import conditions
from targets.kubernetes.client.api import Api, ApiError
from targets.kubernetes.client.ownership import remove_object
from targets.kubernetes.naming import COMPONENT, PART, Manifest, selector
from targets.kubernetes.rollout.workloads import Workload, wait_for_job
from targets.reporter import Reporter

# This annotation of a Job holds the fingerprint of the artifact that it built.
_BUILT_ANNOTATION = "slipway/built"


def finish_build(job: Workload, manifest: Manifest, store: Store, reporter: Reporter) -> str:
    """Waits for the Job, and reruns it if its artifact has changed since. Returns the artifact's fingerprint."""
    found = job.get()
    if found and _is_outdated(found, store):
        reporter.report("the artifact is not as it was built, so the Job runs again")
        remove_object(job.api, found)
        found = None
    if found is None:
        job.api.create(manifest)
    wait_for_job(job, reporter)
    if problem := find_damage(store):
        raise SlipwayError(
            f"The build {job.name} succeeded, but in {store.uri} {problem}. "
            "Check that cluster.s3_endpoint and s3.endpoint lead to the same store."
        )
    built = artifact_fingerprint(store)
    job.api.annotate("Job", job.name, {_BUILT_ANNOTATION: built})
    return built


def remove_conflicting_job(api: Api, job: Manifest) -> None:
    """Deletes an unfinished Job that a killed `up` left, if its immutable pod template differs from that of `job`."""
    found = api.get("Job", job["metadata"]["name"])
    if found is None or _BUILT_ANNOTATION in found["metadata"].get("annotations", {}):
        return
    try:
        api.patch("Job", job["metadata"]["name"], {"spec": job["spec"]}, dry_run=True)
    except ApiError as error:
        if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
            raise
        remove_object(api, found)


def remove_rival_jobs(api: Api, job: Manifest, uri: str) -> None:
    """Deletes other stacks' unfinished Jobs for a shared artifact. Nobody waits for them: the caller has the lock."""
    for found in api.find("Job", selector({COMPONENT: "build", PART: job["metadata"]["labels"][PART]})):
        is_rival = found["metadata"]["name"] != job["metadata"]["name"]
        is_unfinished = _BUILT_ANNOTATION not in found["metadata"].get("annotations", {})
        if is_rival and is_unfinished and uri in found["spec"]["template"]["spec"]["containers"][0]["args"]:
            remove_object(api, found)


def remove_failed_job(job: Workload) -> None:
    if (found := job.get()) and conditions.condition(found, "Failed").get("status") == "True":
        remove_object(job.api, found)


def _is_outdated(job: Manifest, store: Store) -> bool:
    if conditions.condition(job, "Complete").get("status") != "True":
        return False
    built = job["metadata"].get("annotations", {}).get(_BUILT_ANNOTATION)
    return built != artifact_fingerprint(store) if built else find_damage(store) is not None
