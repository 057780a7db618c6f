"""A real etcd, API server, controller manager and scheduler, on loopback, with RBAC on."""

import os
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import requests
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from targets.tools import find_tool
from tests.cluster.rig import kinds
from tests.cluster.rig.client import Client, Rejected
from tests.support.minio import free_port, wait_until

# Each user's groups.
USERS = {"admin": "system:masters", "deployer": "deployers", "viewer": "viewers", "stranger": "strangers"}
CONTROLLERS = "job,deployment,replicaset,garbagecollector,namespace,serviceaccount,resourcequota"
CONTROLLERS += ",disruption,horizontalpodautoscaling,ttl-after-finished"


class ControlPlane:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.server = f"https://127.0.0.1:{free_port()}"
        self.authority = self.folder / "certificates" / "apiserver.crt"
        self.tokens = {user: uuid.uuid4().hex for user in USERS}

    def client(self, user="admin"):
        return Client(self.server, self.authority, self.tokens[user])

    def kubeconfig(self, path, user="admin", context="test"):
        cluster = {"server": self.server, "certificate-authority": str(self.authority)}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": context,
            "contexts": [{"name": context, "context": {"cluster": context, "user": user}}],
            "clusters": [{"name": context, "cluster": cluster}],
            "users": [{"name": user, "user": {"token": self.tokens[user]}}],
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(yaml.safe_dump(document))
        return path

    @contextmanager
    def running(self):
        with ExitStack() as programs:
            store = f"http://127.0.0.1:{free_port()}"
            programs.enter_context(self.program(self._etcd(store)))
            programs.enter_context(self.program(self._api_server(store)))
            wait_until(self._is_ready, 300, f"the API server, whose log is in {self.folder}")
            kinds.install(self.client())
            # After the kinds, which the garbage collector would otherwise learn of only half a minute later.
            common = [
                f"--kubeconfig={self.kubeconfig(self.folder / 'admin')}",
                "--leader-elect=false",
                "--secure-port=0",
            ]
            manager = [_kubernetes("kube-controller-manager"), *common, f"--controllers={CONTROLLERS}"]
            manager.append("--horizontal-pod-autoscaler-sync-period=1s")
            programs.enter_context(self.program(manager))
            programs.enter_context(self.program([_kubernetes("kube-scheduler"), *common]))
            yield self

    def _etcd(self, address):
        peer = f"http://127.0.0.1:{free_port()}"
        return [
            find_tool("etcd", "etcd"),
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={address}",
            f"--advertise-client-urls={address}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        ]

    def _api_server(self, store):
        key, tokens = self.folder / "accounts.key", self.folder / "tokens.csv"
        form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        key.write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*form))
        tokens.write_text("".join(f"{self.tokens[user]},{user},{user},{group}\n" for user, group in USERS.items()))
        return [
            _kubernetes("kube-apiserver"),
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.server.rpartition(':')[2]}",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={self.authority.parent}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://127.0.0.1",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--kubelet-preferred-address-types=InternalIP",
            "--enable-priority-and-fairness=false",
            # There is no controller here to lift the taint that this puts on a new node.
            "--disable-admission-plugins=TaintNodesByCondition",
        ]

    def _is_ready(self):
        try:
            return self.authority.exists() and self.client().call("GET", "/readyz").ok
        except (requests.RequestException, Rejected):
            return False

    @contextmanager
    def program(self, command, **variables):
        log = (self.folder / f"{Path(command[0]).name}.log").open("wb")
        # Fewer collections: these programs share two cores with everything that is tested.
        environment = os.environ | {"GOGC": "400"} | variables
        with log, subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
            try:
                yield
            finally:
                process.kill()


def _kubernetes(program):
    return find_tool(program, "kubernetes-server 1.34.*")
