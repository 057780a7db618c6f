"""A submission's objects in a namespace of the test cluster, without Pulumi, whose every run costs seconds."""

import time

from storage.store import open_store
from submission.facts import ModelFacts, PreflightFindings
from submission.plan import POD_FORMAT, ArtifactPlan, Plan, build_digest, stack_prefix
from submission.spec import Spec
from targets.hosts import host_for
from targets.kubernetes.client.connection import connect
from targets.kubernetes.manifests import build, endpoint, route
from targets.kubernetes.naming import Owner
from targets.kubernetes.rollout.workloads import Workload
from tests.cluster.rig import kserve
from tests.cluster.rig.client import path_to

BASICS = {
    "target": "kubernetes",
    "namespace": "models",
    "image": "registry.example/slipway:1",
    "models_bucket": "the-models",
    "rewards_bucket": "the-rewards",
}


def make_plan(platform, identifier="m_v1", size=2**20, serving_class=None, key=None, **fields):
    """A plan whose facts are made up."""
    spec = Spec.model_validate({"model_repo": "acme/tiny", **fields})
    facts = ModelFacts(
        commit="c" * 40, architecture="llama", parameters=size, source_bytes=2 * size, artifact_bytes=size
    )

    def artifact(role, source, bucket):
        digest = build_digest(facts.commit, spec.profile, role)
        place = {"bucket": bucket, "prefix": f"{stack_prefix(identifier, role)}{digest}/", "digest": digest}
        return ArtifactPlan(role=role, source=source, profile=spec.profile, facts=facts, **place)

    return Plan(
        submission_id=identifier,
        spec=spec,
        platform=platform,
        model=artifact("model", spec.model_repo, platform.models_bucket),
        reward=spec.reward_repo and artifact("reward", spec.reward_repo, platform.rewards_bucket),
        findings=PreflightFindings(memory_bytes=size, serving_class=serving_class or platform.serving_classes[0].name),
        key_fingerprint=key,
        pod_format=POD_FORMAT,
    )


class Notes:
    """A reporter that keeps what it is told, and calls `then` with each line."""

    def __init__(self, then=lambda text: None):
        self.lines, self.then = [], then
        self._deadline = time.monotonic() + 180

    def report(self, text, fraction=None):
        self.lines.append(text if fraction is None else (text, fraction))
        self.then(text)

    def pause(self, seconds):
        assert time.monotonic() < self._deadline, f"still waiting, after {self.lines}"
        time.sleep(seconds)


class Bench:
    def __init__(self, cluster, /, **settings):
        self.cluster = cluster
        self.platform = cluster.prepare(cluster.settings(**settings.pop("cluster", {})) | settings)
        self.namespace, self.plan = self.platform.namespace, make_plan(self.platform)
        self.site = host_for(self.platform).updates.locate(self.platform, self.plan.submission_id, "ourbackend")
        self.owner, self.api = Owner.from_site(self.site), connect(self.site)

    def start_job(self):
        job = self.cluster.admin.apply(build.job(self.owner, self.platform, self.plan.model))
        return Workload(self.api, "Job", job["metadata"]["name"])

    def start_endpoint(self, plan=None, with_artifact=True):
        if with_artifact:
            self.put_artifact()
        service = self.cluster.admin.apply(endpoint.inference_service(self.owner, plan or self.plan))
        return Workload(self.api, "InferenceService", service["metadata"]["name"])

    def put_artifact(self):
        open_store(self.plan.model.uri, self.cluster.store).put("config.json", b"{}")

    def publish(self, plan=None):
        for manifest in route.route_objects(self.owner, plan or self.plan):
            self.cluster.admin.apply(manifest)
        return route.route_url(self.owner, plan or self.plan)

    def clear(self):
        """Stops what runs, and frees its GPUs."""
        self.cluster.kserve.resume()
        for version, kind in (("batch/v1", "Job"), (kserve.VERSION, "InferenceService")):
            for found in self.cluster.admin.items(version, kind, self.namespace):
                self.cluster.admin.delete(path_to(found), propagationPolicy="Background")
