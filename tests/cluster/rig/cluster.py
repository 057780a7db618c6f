"""The whole test cluster, and a user of it."""

import os
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import requests

from storage.store import open_store
from submission.platform import Platform
from submission.settings.engines import COMPILE_KEY_VARIABLE
from targets.kubernetes.manifests import accounts, network_policies, pods
from targets.kubernetes.naming import BUILDER, PREDICTOR, ROUTER
from targets.kubernetes.platform import compile_key, platform_key
from tests.cluster.rig import kinds, kserve, plugin
from tests.cluster.rig.client import Rejected, path_of, path_to
from tests.cluster.rig.control_plane import ControlPlane
from tests.cluster.rig.kubelet import NODE, Kubelet
from tests.cluster.rig.network import GATEWAY_NAMESPACE, Network
from tests.cluster.rig.traefik import Traefik
from tests.support.minio import wait_until
from tests.support.slipway import CONVERSATION, Slipway

GPUS = 8
EVERYTHING = {
    "v1": ("Pod", "Service", "Secret", "ConfigMap"),
    "batch/v1": ("Job",),
    "apps/v1": ("Deployment", "ReplicaSet"),
    "autoscaling/v2": ("HorizontalPodAutoscaler",),
    "policy/v1": ("PodDisruptionBudget",),
    "networking.k8s.io/v1": ("Ingress",),
    "gateway.networking.k8s.io/v1": ("HTTPRoute",),
    "serving.knative.dev/v1": ("Route",),
    "serving.knative.dev/v1beta1": ("DomainMapping",),
    kserve.VERSION: ("InferenceService",),
}


def description():
    real = plugin.real_plugin()
    used = f"the real plugin at {real}" if real else "a stand-in for the Kubernetes plugin"
    return f"cluster tests ran with {used}, and the full CRDs of {', '.join(kinds.in_full()) or 'no kind'}"


@contextmanager
def running_cluster(folder, store):
    with ExitStack() as parts:
        plane = parts.enter_context(ControlPlane(folder).running())
        kubelet = parts.enter_context(Kubelet(plane.client(), folder / "pods"))
        traefik = parts.enter_context(Traefik(plane).running())
        network = parts.enter_context(Network(plane.client(), kubelet, plane.authority, traefik.port))
        kubelet.proxy_port = network.proxy_port
        kubelet.register(network.kubelet_port, GPUS)
        yield Cluster(plane, kubelet, network, parts.enter_context(kserve.KServe(plane.client())), traefik, store)


class Cluster:
    def __init__(self, plane, kubelet, network, controller, traefik, store):
        self.plane, self.kubelet, self.network, self.kserve, self.store = plane, kubelet, network, controller, store
        self.admin, self.traefik = plane.client(), traefik
        self._keys = {}
        self.plugins = plugin.install(plane.folder / "plugins")
        self._install_gateway()

    def settings(self, **cluster):
        """A platform file's content, for a new namespace and new buckets."""
        name = f"t{uuid.uuid4().hex[:6]}"
        return {
            "target": "kubernetes",
            "namespace": name,
            "image": "serve:fake.healthy",
            "build_image": "build:real",
            "models_bucket": f"{name}-models",
            "rewards_bucket": f"{name}-rewards",
            "s3": {"endpoint": self.store.endpoint},
            "serving": {"engine": "embedded"},
            "serving_classes": [{"name": "cpu", "gpus": 0}],
            "cluster": {
                "deployers": ["deployers"],
                "viewers": ["viewers"],
                "deadlines": {"drain": 1},
                **cluster,
            },
        }

    def prepare(self, settings):
        """What `platform up` makes, without Pulumi."""
        platform = Platform.model_validate(settings)
        keys = pods.encode_secret_data(
            {"AWS_ACCESS_KEY_ID": self.store.access_key, "AWS_SECRET_ACCESS_KEY": self.store.secret_key}
        )
        manifests = [
            accounts.namespace(platform),
            *accounts.rbac_objects(platform),
            *network_policies.policies(platform),
        ]
        for account in (BUILDER, PREDICTOR, ROUTER):
            manifests += [accounts.s3_keys_secret(platform, account, keys), accounts.s3_key_account(platform, account)]
        manifests.append(
            compile_key.manifest(platform.namespace, pods.encode_secret_data({COMPILE_KEY_VARIABLE: "key"}))
        )
        for manifest in manifests:
            self.admin.apply(manifest)
        wait_until(lambda: self._has_roles(platform), what="the API server to learn of the roles")
        for bucket in (platform.models_bucket, platform.rewards_bucket):
            open_store(f"s3://{bucket}", self.store).ensure_bucket()
        return platform

    def contents(self, namespace, labels="slipway/submission"):
        """The kind and name of every object with such a label, also those that controllers made."""
        return sorted(
            (kind, found["metadata"]["name"])
            for version, kinds in EVERYTHING.items()
            for kind in kinds
            for found in self.admin.items(version, kind, namespace, labelSelector=labels)
        )

    def services(self, namespace):
        """The submissions' own InferenceServices."""
        return self.admin.items(kserve.VERSION, "InferenceService", namespace, labelSelector="slipway/submission")

    def engines(self, namespace):
        selector = "app.kubernetes.io/component=engine"
        return self.admin.items(kserve.VERSION, "InferenceService", namespace, labelSelector=selector)

    def remove(self, found):
        self.admin.delete(path_to(found))
        wait_until(lambda: not self.admin.get(path_to(found)), what="a deletion")

    def ask(self, url, session=None, body=None, **headers):
        """As a client would that is inside the cluster, or in front of its ingress, and has the platform's key.

        `Authorization=None` sends no key.
        """
        _, _, host, path = url.split("/", 3)
        if "Authorization" not in headers:
            headers |= self.authorization(host.split(".")[1])
        session = session or requests.Session()
        session.trust_env = False
        address = f"http://127.0.0.1:{self.network.proxy_port}/{path}"
        return session.post(
            address, json=body or {"instances": [CONVERSATION]}, headers={"Host": host, **headers}, timeout=300
        )

    def authorization(self, namespace):
        """The header with the platform's key, as it was when first asked for. Empty while there is no key."""
        if namespace not in self._keys:
            if not (secret := self.admin.get(path_of("v1", "Secret", namespace, platform_key.SECRET_NAME))):
                return {}
            self._keys[namespace] = platform_key.key_from_secret(secret)
        return {"Authorization": f"Bearer {self._keys[namespace]}"}

    def _has_roles(self, platform):
        asked = [
            (user, path)
            for user in ("deployer", "viewer")
            for path in (path_of("v1", "Namespace", name=platform.namespace), path_of("v1", "Pod", platform.namespace))
            if f"{user}s" in platform.cluster.deployers + platform.cluster.viewers
        ]
        with suppress(Rejected):
            return all(self.plane.client(user).get(path) for user, path in asked)
        return False

    def _install_gateway(self):
        """Where Knative's Services lead. Its pod runs nothing: the stand-in proxy takes what is forwarded to it."""
        metadata = {"name": "gateway", "namespace": GATEWAY_NAMESPACE, "labels": {"app": "gateway"}}
        self.admin.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": GATEWAY_NAMESPACE}})
        wait_until(lambda: self.admin.get(path_of("v1", "ServiceAccount", GATEWAY_NAMESPACE, "default")))
        proxy = {"name": "proxy", "image": "gateway:idle", "command": ["python"]}
        proxy["ports"] = [{"name": "local", "containerPort": 8081}]
        service = {"selector": metadata["labels"], "ports": [{"port": 80, "targetPort": "local"}]}
        for kind, spec in (("Pod", {"nodeName": NODE, "containers": [proxy]}), ("Service", service)):
            self.admin.apply({"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec})


class Operator(Slipway):
    """Someone on a laptop, with a home, a kubeconfig and S3 keys of their own. The state is in S3."""

    def __init__(self, folder, cluster, settings, hub, user="deployer", context="test"):
        folder.mkdir(exist_ok=True)
        self.cluster, self.namespace = cluster, settings["namespace"]
        store = cluster.store
        state = open_store(f"s3://{self.namespace}-state", store)
        state.ensure_bucket()
        options = f"endpoint={store.endpoint.removeprefix('http://')}&disableSSL=true&s3ForcePathStyle=true"
        self.settings = {**settings, "backend": f"{state.uri.rstrip('/')}?{options}&region=us-east-1"}
        self.settings["cluster"] = {"build": {"env": {"HF_ENDPOINT": hub.url}}, **settings["cluster"]}
        self.kubeconfig = cluster.plane.kubeconfig(folder / "kube" / "config", user, context)
        super().__init__(
            folder,
            KUBECONFIG=str(self.kubeconfig),
            PATH=f"{cluster.plugins}{os.pathsep}{os.environ['PATH']}",
            PULUMI_HOME=str(folder / "pulumi"),
            PULUMI_CONFIG_PASSPHRASE="the team's passphrase",
            HF_ENDPOINT=hub.url,
            AWS_ACCESS_KEY_ID=store.access_key,
            AWS_SECRET_ACCESS_KEY=store.secret_key,
            PYTHONPATH=str(Path(__file__).with_name("dns")),
            STAND_IN_DOMAINS=".test",
            STAND_IN_PROXY=str(cluster.network.proxy_port),
        )

    def platform(self, cluster=(), **changes):
        """Writes the platform file: the first settings, with these changes."""
        super().platform(**{**self.settings, **changes, "cluster": {**self.settings["cluster"], **dict(cluster)}})

    def stack(self, name, file):
        """Makes a stack for plain `pulumi`, and selects it."""
        self.pulumi("stack", "init", name)
        self.pulumi("config", "set-all", f"--plaintext=submission={file}", f"--plaintext=platform={self.platform_file}")

    def give_pod_keys(self):
        """For `platform up`. The test store has one pair of keys."""
        for account in ("BUILDER", "READER", "ROUTER"):
            self.environment[f"SLIPWAY_{account}_AWS_ACCESS_KEY_ID"] = self.cluster.store.access_key
            self.environment[f"SLIPWAY_{account}_AWS_SECRET_ACCESS_KEY"] = self.cluster.store.secret_key

    def objects(self, role="models"):
        return open_store(f"s3://{self.settings[f'{role}_bucket']}", self.cluster.store)

    def assert_only_the_journal_is_left(self):
        assert self.cluster.contents(self.namespace) == self.cluster.contents(self.namespace, "slipway/engine") == []
        assert [pod.place for pod in self.cluster.kubelet.pods.values() if self._runs(pod)] == []
        for store in (self.objects("models"), self.objects("rewards")):
            assert [
                entry.key for entry in store.entries() if not entry.key.startswith(("_history/", "_compiled/"))
            ] == []
            assert store.uploads() == []

    def _runs(self, pod):
        return pod.place[0] == self.namespace and pod.process and pod.process.poll() is None
