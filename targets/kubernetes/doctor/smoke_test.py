"""The smoke test of `doctor --deep`: it builds, serves and publishes a submission, with scripts in place of a model."""

from base64 import b64encode
from collections.abc import Callable

from stack_state.site import Site
from submission.errors import SlipwayError
from submission.facts import ModelFacts, PreflightFindings
from submission.plan import POD_FORMAT, ArtifactPlan, Plan, stack_prefix
from submission.platform import Platform
from submission.settings.engines import NO_ADAPTERS, EngineConfig
from submission.settings.serving import REVISION_HEADER
from submission.spec import Role, Spec
from targets import s3_prefixes
from targets.buckets import open_bucket
from targets.host import Diagnosis, run_diagnosis
from targets.kubernetes.client import ownership
from targets.kubernetes.client.connection import connect
from targets.kubernetes.manifests import build, endpoint, engine, pods, route
from targets.kubernetes.naming import Manifest, Owner
from targets.kubernetes.rollout import route_probes
from targets.kubernetes.rollout.workloads import Workload, wait_for_endpoint, wait_for_job
from targets.reporter import PlainReporter

# Exit code 2 keeps Kubernetes from trying again.
_BUILD_SCRIPT = """
import os, sys, requests, quantize.build
from storage.store import open_store
hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
try:
    for uri in sys.argv[1:]:
        open_store(uri).put("proof", b"proof")
    requests.get(hub + "/api/whoami-v2", timeout=20)
except requests.RequestException as error:
    print(f"A build's pod cannot reach the Hub at {hub} ({type(error).__name__}).")
    sys.exit(2)
except Exception as error:
    print(f"In a build's pod: {error}")
    sys.exit(2)
"""
_DOWNLOAD_SCRIPT = """
import pathlib, signal, sys, time
try:
    import serving.downloader
    from storage.store import open_store
    for uri, folder in zip(sys.argv[1::2], map(pathlib.Path, sys.argv[2::2])):
        folder.mkdir(exist_ok=True)
        open_store(uri).download("proof", folder / "proof")
except Exception as error:
    print(f"In an engine's downloader: {error}")
    sys.exit(2)
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
time.sleep(86400)
"""
_SERVE_SCRIPT = """
import http.server, os, signal, sys, time, urllib.request
module, header, revision, engine, host, port, *folders = sys.argv[1:]
def fail(text):
    print(text)
    sys.exit(2)
try:
    __import__(module)
except ImportError as error:
    fail(f"The image is of an earlier release, or lacks a package ({error}). Build it again.")
deadline = time.time() + 120
while not all(os.path.exists(folder + "/proof") for folder in folders):
    time.sleep(0.2) if time.time() < deadline else fail("The downloader has not left the artifacts where they belong.")
try:
    engine == "-" or urllib.request.build_opener(urllib.request.ProxyHandler({})).open(engine, timeout=60)
except OSError as error:
    fail(f"A predictor's pod cannot reach its engine at {engine} ({error}).")
class Ready(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header(header, revision)
        self.end_headers()
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
http.server.ThreadingHTTPServer((host, int(port)), Ready).serve_forever()
"""


class SmokeTest:
    """One run of the test. Its objects carry the labels of `site`, so `gc` finds them if the run is killed."""

    def __init__(self, platform: Platform, site: Site, log: Callable[[str], None]) -> None:
        self.site, self.owner, self.api = site, Owner.from_site(site), connect(site)
        self.plan, self.reporter = _plan(platform, site), PlainReporter(log)

    def run(self) -> list[Diagnosis]:
        results = []
        try:
            pods = {"build pod": self._build, "engine pod": self._start_engine, "predictor pod": self._start_predictor}
            for name, step in (*pods.items(), ("url", self._publish)):
                self.reporter.report(f"trying the {name}")
                results.append(run_diagnosis(name, step))
                if not results[-1].passed:
                    break
        finally:
            results.append(run_diagnosis("clean-up", self._clean_up))
        return results

    def _build(self) -> str:
        ownership.reserve(self.api, self.owner)
        for artifact in self.plan.artifacts:
            s3_prefixes.claim(self.site, artifact.role)
        job = build.job(self.owner, self.plan.platform, self.plan.model)
        (container,) = job["spec"]["template"]["spec"]["containers"]
        container["args"] = ["-c", _BUILD_SCRIPT, *(artifact.uri for artifact in self.plan.artifacts)]
        wait_for_job(Workload(self.api, "Job", self.api.create(job)["metadata"]["name"]), self.reporter)
        if open_bucket(self.site, self.plan.model.bucket, self.plan.model.prefix).get("proof") is None:
            raise SlipwayError("cluster.s3_endpoint and s3.endpoint lead to different stores.")
        return f"{container['image']} runs, writes to both buckets and reaches the Hub"

    def _start_engine(self) -> str:
        assert self.plan.engine
        name, unused = self.plan.engine.name, b64encode(b"unused").decode()
        secrets = [each(self.owner.namespace, name, unused) for each in (engine.token_secret, engine.assignment_secret)]
        service = engine.inference_service(self.plan)
        for manifest in (*secrets, service):  # nothing shares this engine, so it goes with the test's other objects
            manifest["metadata"]["labels"] |= self.owner.labels
        for secret in secrets:
            self.api.create(secret)
        pod, folders = (
            service["spec"]["predictor"],
            {each.uri: f"{engine.MODELS}/{each.role}" for each in self.plan.artifacts},
        )
        downloader = [*pod["containers"], *pod.get("initContainers", [])][-1]
        downloader["args"] = ["-c", _DOWNLOAD_SCRIPT, *(word for pair in folders.items() for word in pair)]
        image = self._serve(service, "serving.engine_server.lifecycle", list(folders.values()))
        return f"{image} runs, and its pod downloads from both buckets"

    def _start_predictor(self) -> str:
        assert self.plan.engine
        url = endpoint.engine_url(self.owner.namespace, self.plan.engine.name)
        service, folder = endpoint.inference_service(self.owner, self.plan), "/mnt/models/adapter"
        service["spec"]["predictor"]["storageUris"] = [
            {"uri": self.plan.model.uri, "mountPath": folder}
        ]  # as for a LoRA
        image = self._serve(service, "serving.predictor.engine_client", [folder], url)
        return f"{image} runs and reaches the engine, and KServe downloads for it"

    def _serve(self, service: Manifest, module: str, folders: list[str], engine_url: str = "-") -> str:
        """Runs the script in place of a server, until it is ready. Returns the image."""
        container = service["spec"]["predictor"]["containers"][0]
        arguments = [module, REVISION_HEADER, self.plan.revision, engine_url, "0.0.0.0", str(pods.PORT)]
        container["args"] = ["-c", _SERVE_SCRIPT, *arguments, *folders]
        workload = Workload(self.api, "InferenceService", self.api.create(service)["metadata"]["name"])
        wait_for_endpoint(workload, self.plan.platform.cluster.deadlines.controller, self.reporter)
        return str(container["image"])

    def _publish(self) -> str:
        platform, url = self.plan.platform, route.route_url(self.owner, self.plan)
        for manifest in route.route_objects(self.owner, self.plan):
            self.api.create(manifest)
        if platform.route.gateway:
            timeout = platform.cluster.deadlines.controller
            route_probes.wait_until_accepted(self.api, self.owner.name, timeout, self.reporter)
        route_probes.wait_for_revision(self.site, url, self.plan.revision, platform.route.probe_seconds, self.reporter)
        caveat = ", but cluster.reach: port-forward bypasses the host" if self.site.reach == "port-forward" else ""
        return f"{url.partition('/v1/')[0]} answered{caveat if platform.route.host else ''}"

    def _clean_up(self) -> str:
        ownership.remove_stack_objects(self.site)
        for artifact in self.plan.artifacts:
            s3_prefixes.release(self.site, artifact.role)
        return "nothing is left"


def _plan(platform: Platform, site: Site) -> Plan:
    """Returns a plan for one small pod of each kind, placed like the real ones but without a GPU."""
    small, cluster = {"cpus": 0.25, "memory_gib": 1}, platform.cluster
    serving_class = platform.serving_classes[0].model_copy(update={"gpus": 0, **small})
    changes = {
        "build": cluster.build.model_copy(update={"retries": 0, **small}),
        "replicas": cluster.replicas.model_copy(update={"min": 1, "max": 1}),
    }
    digest = "0" * 24
    facts = ModelFacts(commit="", architecture="", parameters=0, source_bytes=0, artifact_bytes=0)

    def artifact(role: Role) -> ArtifactPlan:
        location = {"bucket": site.bucket(role), "prefix": f"{stack_prefix(site.submission_id, role)}{digest}/"}
        return ArtifactPlan(role=role, source="", profile="none", digest=digest, facts=facts, **location)

    return Plan(
        submission_id=site.submission_id,
        spec=Spec(model_repo="slipway/doctor"),
        platform=platform.model_copy(
            update={"serving_classes": (serving_class,), "cluster": cluster.model_copy(update=changes)}
        ),
        model=artifact("model"),
        reward=artifact("reward"),
        findings=PreflightFindings(memory_bytes=0, serving_class=serving_class.name),
        pod_format=POD_FORMAT,
    ).with_engine(EngineConfig(sharing=NO_ADAPTERS))
