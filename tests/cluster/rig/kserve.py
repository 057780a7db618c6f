"""A stand-in for the controllers of KServe, KEDA and Knative, after KServe 0.20's source.

An InferenceService becomes a Deployment, a Service and an HPA, so the real controller manager makes its pods, the real
admission judges them and the real scheduler places them. The downloader is KServe's own. No metric is ever read. In
Knative mode it can be put to sleep, and the gateway wakes it.
"""

import copy
from contextlib import contextmanager

from tests.cluster.rig.client import Rejected, path_of, path_to
from tests.cluster.rig.watching import Controller, owned
from tests.support.minio import free_port, wait_until

VERSION = "serving.kserve.io/v1beta1"
LABEL = "serving.kserve.io/inferenceservice"
ASLEEP = "tests/asleep"
GATEWAY = "gateway.knative-stand-in.svc.cluster.local"
STORAGE = path_of("serving.kserve.io/v1alpha1", "ClusterStorageContainer", name="default")
CONTROLLER = path_of("apps/v1", "Deployment", "default", "kserve-controller-manager")
NOT_OF_THE_POD = ("minReplicas", "maxReplicas", "scaleMetric", "scaleTarget", "autoScaling", "timeout", "storageUris")
_FINALIZER = "inferenceservice.finalizers"
# Knative's webhook refuses these unless they are switched on, and the first two even then.
_NOT_FOR_KNATIVE = ("terminationGracePeriodSeconds", "lifecycle", "topologySpreadConstraints")
_DOWNLOAD = """
import sys
from kserve_storage import Storage
try:
    Storage.download_files(sys.argv[1::2], sys.argv[2::2])
except Exception as error:
    sys.exit(f"Storage initialization failed: {error}")
print("Copied", *sys.argv[1::2])
"""


class KServe(Controller):
    watched = ((VERSION, "InferenceService"), ("apps/v1", "Deployment"), ("serving.knative.dev/v1", "Route"))

    def __init__(self, client, downloader="kserve/storage-initializer:v0.20.0"):
        """`downloader` is an image whose `python` has kserve-storage."""
        super().__init__(client)
        self.downloader = downloader
        # Namespaces that it does not watch.
        self.ignored = set()
        self._is_down = False

    def __enter__(self):
        """Its Deployment runs nothing, and is there to be looked at."""
        labels = {"app": "kserve"}
        idle = {
            "name": "manager",
            "image": self.downloader,
            "command": ["python", "-c", "import time; time.sleep(1e6)"],
        }
        template = {"metadata": {"labels": labels}, "spec": {"containers": [idle], "terminationGracePeriodSeconds": 0}}
        spec = {"selector": {"matchLabels": labels}, "strategy": {"type": "Recreate"}, "template": template}
        metadata = {"name": "kserve-controller-manager", "namespace": "default"}
        self.client.apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})
        container = {
            "name": "storage-initializer",
            "image": self.downloader,
            "resources": {"limits": {"memory": "1Gi"}},
        }
        spec = {
            "container": container,
            "supportedUriFormats": [{"prefix": "s3://"}],
            "supportsMultiModelDownload": True,
        }
        storage = {"apiVersion": "serving.kserve.io/v1alpha1", "kind": "ClusterStorageContainer"}
        self.client.apply(storage | {"metadata": {"name": "default"}, "spec": spec})
        self.scale(1)
        return super().__enter__()

    def scale(self, replicas):
        self.client.merge(CONTROLLER, {"spec": {"replicas": replicas}})
        wait_until(lambda: self.client.get(CONTROLLER)["status"].get("availableReplicas", 0) == replicas)

    @contextmanager
    def down(self, seen_in_deployment=True):
        """Nothing is reconciled, and the API server finds no one behind the webhook."""
        rule = {"apiGroups": ["serving.kserve.io"], "apiVersions": ["v1beta1"], "resources": ["inferenceservices"]}
        hook = {
            "name": "inferenceservice.kserve-webhook-server.defaulter",
            "clientConfig": {"url": f"https://127.0.0.1:{free_port()}/mutate"},
            "rules": [rule | {"operations": ["CREATE", "UPDATE"]}],
            "sideEffects": "None",
            "admissionReviewVersions": ["v1beta1"],
        }
        kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
        hooks = self.client.apply(kind | {"metadata": {"name": "kserve"}, "webhooks": [hook]})
        self._is_down = True
        try:
            self.scale(int(not seen_in_deployment))
            wait_until(self._webhook_fails)
            yield
        finally:
            self.client.delete(path_to(hooks), propagationPolicy="Background")
            wait_until(lambda: not self._webhook_fails())
            self.scale(1)
            self.resume()

    def resume(self):
        self._is_down = False
        self.ignored.clear()
        for service in self.client.items(VERSION, "InferenceService"):
            self.note(service)

    def _webhook_fails(self):
        empty = {"apiVersion": VERSION, "kind": "InferenceService", "metadata": {"name": "a", "namespace": "default"}}
        try:
            self.client.apply(empty | {"spec": {"predictor": {}}}, dryRun="All")
        except Rejected as error:
            return "failed calling webhook" in str(error)
        return False

    def changed(self, found, deleted):
        metadata = found["metadata"]
        if found["kind"] == "Route":
            if not deleted and not metadata.get("deletionTimestamp"):
                self.client.apply(owned(found, "v1", "Service", metadata["name"], spec=_alias()), "knative")
            return
        name = metadata["name"] if found["kind"] == "InferenceService" else metadata.get("labels", {}).get(LABEL)
        service = name and self.client.get(path_of(VERSION, "InferenceService", metadata["namespace"], name))
        if service and not self._is_down and metadata["namespace"] not in self.ignored:
            is_wanted = not service["metadata"].get("deletionTimestamp")
            self._hold(service, is_wanted)
            if is_wanted:
                self._reconcile(service)

    def _hold(self, service, is_wanted):
        held = service["metadata"].get("finalizers", [])
        if (_FINALIZER in held) != is_wanted:
            finalizers = [*held, _FINALIZER] if is_wanted else [each for each in held if each != _FINALIZER]
            unchanged = {"resourceVersion": service["metadata"]["resourceVersion"]}
            self.client.merge(path_to(service), {"metadata": {"finalizers": finalizers, **unchanged}})

    def _reconcile(self, service):
        metadata, predictor = service["metadata"], service["spec"]["predictor"]
        name, annotations = f"{metadata['name']}-predictor", dict(metadata["annotations"])
        knative = annotations["serving.kserve.io/deploymentMode"] == "Knative"
        assert not knative or not any(key in predictor or key in predictor["containers"][0] for key in _NOT_FOR_KNATIVE)
        if annotations.get("serving.kserve.io/stop") == "true":
            path = path_of("apps/v1", "Deployment", metadata["namespace"], name)
            if self.client.get(path):
                self.client.delete(path, propagationPolicy="Background")
            self._report(service, False, "Stopped")
            return
        storage = self.client.get(STORAGE)["spec"]
        if not storage.get("supportsMultiModelDownload"):
            self._report(service, False, "ReconcileFailed")
            return
        asleep = annotations.pop(ASLEEP, None) == "true"
        selected = {"app": f"isvc.{name}"}
        labels = metadata["labels"] | selected | {LABEL: metadata["name"], "component": "predictor"}
        template = {"metadata": {"labels": labels, "annotations": annotations}, "spec": self._pod(service, storage)}
        spec = {"selector": {"matchLabels": selected}, "template": template}

        def make(version, kind, spec):
            return self.client.apply(owned(service, version, kind, name, labels, spec=spec), "kserve")

        if knative:
            initial = int(annotations.get("autoscaling.knative.dev/initial-scale", 1))
            spec["replicas"] = 0 if asleep else max(initial, predictor["minReplicas"])
        deployment = make("apps/v1", "Deployment", spec)
        make(
            "v1",
            "Service",
            _alias() if knative else {"selector": selected, "ports": [{"port": 80, "targetPort": 8080}]},
        )
        if not knative:  # a raised minimum reaches the Deployment only through this
            target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": name}
            bounds = {key: predictor[key] for key in ("minReplicas", "maxReplicas")}
            make("autoscaling/v2", "HorizontalPodAutoscaler", {"scaleTargetRef": target, **bounds})
        available = asleep or bool(deployment["status"].get("availableReplicas"))
        self._report(service, available, "" if available else "MinimumReplicasUnavailable")

    def _report(self, service, ready, reason):
        conditions = [{"type": kind, "status": str(ready), "reason": reason} for kind in ("PredictorReady", "Ready")]
        if service.get("status", {}).get("conditions") != conditions:
            self.client.merge(path_to(service) + "/status", {"status": {"conditions": conditions}})

    def _pod(self, service, storage):
        predictor = copy.deepcopy(service["spec"]["predictor"])
        pod = {key: value for key, value in predictor.items() if key not in NOT_OF_THE_POD}
        pod["containers"][0]["resources"]["limits"].setdefault("cpu", "1")
        if not (paths := [each["mountPath"] for each in predictor.get("storageUris", [])]):
            return pod
        mount = {"name": "mnt-models", "mountPath": paths[0] if len(paths) == 1 else paths[0].rpartition("/")[0]}
        pod["volumes"].append({"name": "mnt-models", "emptyDir": {}})
        pod["containers"][0]["volumeMounts"].append(mount | {"readOnly": True})
        pod["initContainers"] = [
            {
                **storage["container"],
                "command": ["python", "-c", _DOWNLOAD],
                "args": [word for each in predictor["storageUris"] for word in (each["uri"], each["mountPath"])],
                "env": self._credentials(service["metadata"]["namespace"], pod["serviceAccountName"]),
                "volumeMounts": [mount],
                "terminationMessagePolicy": "FallbackToLogsOnError",
                # As KServe's Helm chart sets it.
                "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            }
        ]
        return pod

    def _credentials(self, namespace, account):
        found = self.client.get(path_of("v1", "ServiceAccount", namespace, account)) or {}
        variables = []
        for listed in found.get("secrets", []):
            secret = self.client.get(path_of("v1", "Secret", namespace, listed["name"]))
            hints = {key.rpartition("/")[2]: value for key, value in secret["metadata"]["annotations"].items()}
            scheme = "http" if hints["s3-usehttps"] == "0" else "https"
            variables += [
                {"name": "AWS_ENDPOINT_URL", "value": f"{scheme}://{hints['s3-endpoint']}"},
                {"name": "AWS_DEFAULT_REGION", "value": hints["s3-region"]},
                *(
                    {"name": key, "valueFrom": {"secretKeyRef": {"name": listed["name"], "key": key}}}
                    for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
                ),
            ]
        return variables


def _alias():
    return {"type": "ExternalName", "externalName": GATEWAY}
