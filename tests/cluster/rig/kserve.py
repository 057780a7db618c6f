"""A stand-in for the controllers of KServe and Knative, after KServe 0.20's source.

An InferenceService becomes a Deployment and a Service, so the real controller manager makes its pods, the real
admission judges them and the real scheduler places them. In Knative mode it can be put to sleep, and the gateway
wakes it.
"""

import copy

from tests.cluster.rig.client import path_of, path_to
from tests.cluster.rig.watching import Controller

VERSION = "serving.kserve.io/v1beta1"
LABEL = "serving.kserve.io/inferenceservice"
ASLEEP = "tests/asleep"
GATEWAY = "gateway.knative-stand-in.svc.cluster.local"
_NOT_OF_THE_POD = ("minReplicas", "maxReplicas", "scaleMetric", "scaleTarget", "timeout", "storageUris")
# Knative's webhook refuses these whatever its feature flags.
_NOT_FOR_KNATIVE = ("terminationGracePeriodSeconds", "lifecycle")


class KServe(Controller):
    watched = ((VERSION, "InferenceService"), ("apps/v1", "Deployment"), ("serving.knative.dev/v1", "Route"))

    def __init__(self, client):
        super().__init__(client)
        # Namespaces in which it plays a controller that is not running.
        self.ignored = set()

    def changed(self, found, deleted):
        metadata = found["metadata"]
        if found["kind"] == "Route":
            if not deleted and not metadata.get("deletionTimestamp"):
                self.client.apply(_owned(found, "v1", "Service", metadata["name"], _alias()), "knative")
            return
        name = metadata["name"] if found["kind"] == "InferenceService" else metadata.get("labels", {}).get(LABEL)
        service = name and self.client.get(path_of(VERSION, "InferenceService", metadata["namespace"], name))
        if service and metadata["namespace"] not in self.ignored and not service["metadata"].get("deletionTimestamp"):
            self._reconcile(service)

    def _reconcile(self, service):
        metadata, predictor = service["metadata"], service["spec"]["predictor"]
        name, annotations = f"{metadata['name']}-predictor", metadata["annotations"]
        knative = annotations["serving.kserve.io/deploymentMode"] == "Knative"
        assert not knative or not any(key in predictor or key in predictor["containers"][0] for key in _NOT_FOR_KNATIVE)
        if annotations.get("serving.kserve.io/stop") == "true":
            path = path_of("apps/v1", "Deployment", metadata["namespace"], name)
            if self.client.get(path):
                self.client.delete(path, propagationPolicy="Background")
            self._report(service, False, "Stopped")
            return
        asleep = annotations.get(ASLEEP) == "true"
        selected = {"app": f"isvc.{name}"}
        labels = metadata["labels"] | selected | {LABEL: metadata["name"], "component": "predictor"}
        spec = {
            "replicas": 0 if asleep else max(1, predictor["minReplicas"]),
            "selector": {"matchLabels": selected},
            "template": {"metadata": {"labels": labels}, "spec": self._pod(service)},
        }
        deployment = self.client.apply(_owned(service, "apps/v1", "Deployment", name, spec, labels), "kserve")
        direct = {"selector": selected, "ports": [{"port": 80, "targetPort": 8080}]}
        self.client.apply(_owned(service, "v1", "Service", name, _alias() if knative else direct, labels), "kserve")
        available = asleep or bool(deployment["status"].get("availableReplicas"))
        self._report(service, available, "" if available else "MinimumReplicasUnavailable")

    def _report(self, service, ready, reason):
        conditions = [{"type": kind, "status": str(ready), "reason": reason} for kind in ("PredictorReady", "Ready")]
        if service.get("status", {}).get("conditions") != conditions:
            self.client.merge(path_to(service) + "/status", {"status": {"conditions": conditions}})

    def _pod(self, service):
        predictor = copy.deepcopy(service["spec"]["predictor"])
        pod = {key: value for key, value in predictor.items() if key not in _NOT_OF_THE_POD}
        paths = [each["mountPath"] for each in predictor["storageUris"]]
        mount = {"name": "mnt-models", "mountPath": paths[0] if len(paths) == 1 else paths[0].rpartition("/")[0]}
        pod["containers"][0]["resources"]["limits"].setdefault("cpu", "1")
        pod["volumes"].append({"name": "mnt-models", "emptyDir": {}})
        pod["containers"][0]["volumeMounts"].append(mount | {"readOnly": True})
        pod["initContainers"] = [
            {
                "name": "storage-initializer",
                "image": "kserve/storage-initializer:v0.20.0",
                "command": ["python", "-m", "tests.cluster.rig.downloader"],
                "args": [word for each in predictor["storageUris"] for word in (each["uri"], each["mountPath"])],
                "env": self._credentials(service["metadata"]["namespace"], pod["serviceAccountName"]),
                "volumeMounts": [mount],
                "resources": {"limits": {"memory": "1Gi"}},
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


def _owned(parent, version, kind, name, spec, labels=None):
    metadata = parent["metadata"]
    reference = {key: parent[key] for key in ("apiVersion", "kind")} | {key: metadata[key] for key in ("name", "uid")}
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {
            "name": name,
            "namespace": metadata["namespace"],
            "labels": labels or metadata["labels"],
            "ownerReferences": [reference | {"controller": True, "blockOwnerDeletion": True}],
        },
        "spec": spec,
    }
