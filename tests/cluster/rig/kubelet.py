"""A stand-in for one node's kubelet. It runs the pods that the real scheduler binds, and writes their status."""

import itertools
import random
import shutil
import subprocess
import threading
from contextlib import suppress
from datetime import UTC, datetime

import requests

from tests.cluster.rig import containers
from tests.cluster.rig.client import Rejected, path_to
from tests.cluster.rig.watching import Controller

NODE = "stand-in"
_BACK_OFF = 30


class Kubelet(Controller):
    watched = (("v1", "Pod"),)

    def __init__(self, client, folder):
        super().__init__(client)
        self.folder, self.pods = folder, {}
        # Each pod has a loopback address of its own, so that all can listen on the port that they declare.
        block = random.SystemRandom().randrange(1, 250)
        self._addresses = (f"127.{block}.{n // 250}.{n % 250 + 1}" for n in itertools.count())

    def register(self, port, gpus):
        room = {"cpu": "256", "memory": "2Ti", "ephemeral-storage": "8Ti", "pods": "100", "nvidia.com/gpu": str(gpus)}
        status = {
            "capacity": room,
            "allocatable": room,
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        node = self.client.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}})
        self.client.merge(path_to(node) + "/status", {"status": status})

    def changed(self, found, deleted):
        metadata = found["metadata"]
        pod = self.pods.get(metadata["uid"])
        if pod is None and found["spec"].get("nodeName") == NODE and not deleted:
            pod = self.pods[metadata["uid"]] = Pod(
                self.client, found, self.folder / metadata["uid"], next(self._addresses), self.proxy_port
            )
            pod.start()
        if pod and (deleted or metadata.get("deletionTimestamp")):
            pod.ending.set()
        elif pod and pod.annotations != metadata.get("annotations"):  # a real one also does this every minute or so
            pod.annotations = metadata.get("annotations")
            with suppress(containers.CannotStart):
                containers.write_volumes(self.client, found, pod.folder)

    def find(self, namespace, name):
        return next(
            (pod for pod in list(self.pods.values()) if pod.place == (namespace, name) and pod.is_alive()), None
        )

    def __exit__(self, *details):
        super().__exit__(*details)
        for pod in list(self.pods.values()):
            pod.ending.set()
            pod.kill()


class Pod(threading.Thread):
    def __init__(self, client, manifest, folder, address, proxy_port):
        super().__init__(daemon=True)
        self.proxy_port = proxy_port
        self.client, self.manifest, self.folder, self.address = client, manifest, folder, address
        self.spec, self.labels = manifest["spec"], manifest["metadata"].get("labels", {})
        self.place = manifest["metadata"]["namespace"], manifest["metadata"]["name"]
        self.ending, self.processes, self.ready = threading.Event(), {}, False
        self.annotations, self._reporting = manifest["metadata"].get("annotations"), threading.Lock()
        self.containers = self.spec.get("initContainers", []) + self.spec["containers"]
        self.statuses = {each["name"]: _unstarted(each) for each in self.containers}

    @property
    def process(self):
        return self.processes.get(self.spec["containers"][0]["name"])

    def kill(self):
        for process in list(self.processes.values()):
            containers.kill(process)

    def log(self, container, previous=False):
        status = self.statuses[container]
        # While a container waits for its restart, its last run is also the previous one.
        number = status["restartCount"] - (previous and "waiting" not in status["state"])
        return self.folder / f"{container}.{number}.log"

    def run(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        sidecars = [each for each in self.containers if "restartPolicy" in each or each in self.spec["containers"][1:]]
        for sidecar in sidecars:
            threading.Thread(target=self._run_sidecar, args=(sidecar,), daemon=True).start()
        with suppress(Rejected, requests.RequestException):  # the pod, or the whole cluster, is gone
            succeeded = all(self._keep_running(container) for container in self.containers if container not in sidecars)
            self._report("Succeeded" if succeeded else "Failed")
            self.ending.wait()
            self.client.delete(
                path_to(self.manifest),
                gracePeriodSeconds=0,
                propagationPolicy="Background",
                preconditions={"uid": self.manifest["metadata"]["uid"]},
            )
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _run_sidecar(self, container):
        with suppress(Rejected, requests.RequestException, OSError):
            self._keep_running(container)

    def _keep_running(self, container):
        """Until it has succeeded, where success ends it."""
        status, is_main = self.statuses[container["name"]], container in self.spec["containers"]
        is_main |= "restartPolicy" in container
        restarts = self.spec["restartPolicy"] == "Always"
        while self._start(container, status):
            code = self._supervise(container, status)
            if self.ending.is_set() or not restarts or (code == 0 and not is_main):
                return code == 0
            status["lastState"] = status["state"]
            if status["restartCount"]:
                status["state"] = {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off restarting"}}
                self._report()
                if self.ending.wait(_BACK_OFF):
                    break
            status["restartCount"] += 1
        return False

    def _start(self, container, status):
        while not self.ending.is_set():
            try:
                log = self.folder / f"{container['name']}.{status['restartCount']}.log"
                self.processes[container["name"]] = containers.start(
                    self.client, self.manifest, container, self.folder, self.address, log, self.proxy_port
                )
            except containers.CannotStart as error:
                status["state"] = {"waiting": dict(zip(("reason", "message"), error.args, strict=True))}
                self._report()
                self.ending.wait(2)
            else:
                status["state"] = {"running": {"startedAt": _now()}}
                self._report()
                return True
        return False

    def _supervise(self, container, status):
        process, is_first = self.processes[container["name"]], container == self.spec["containers"][0]
        status["ready"] = not is_first
        while process.poll() is None and not self.ending.wait(0.2):
            if is_first and not self.ready and self._passes_probes(container):
                self.ready = status["ready"] = True
                self._report()
        if process.poll() is None:
            self._terminate(container, process)
        self.ready, status["ready"] = self.ready and not is_first, False
        code = process.wait()
        code = 128 - code if code < 0 else code
        reason = "OOMKilled" if containers.tag_of(container) == "oom" else "Error" if code else "Completed"
        ended = {"exitCode": code, "reason": reason, "finishedAt": _now()}
        if code and container.get("terminationMessagePolicy") == "FallbackToLogsOnError":
            ended["message"] = self.log(container["name"]).read_text(errors="replace")[-2048:]
        status["state"] = {"terminated": ended}
        return code

    def _terminate(self, container, process):
        hook = container.get("lifecycle", {}).get("preStop")
        if hook and self.ready:
            subprocess.run(hook["exec"]["command"], check=True)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(self.spec["terminationGracePeriodSeconds"])
        containers.kill(process)

    def _passes_probes(self, container):
        probes = [container[name]["httpGet"] for name in ("startupProbe", "readinessProbe") if name in container]
        with suppress(requests.RequestException), requests.Session() as session:
            session.trust_env = False
            return all(session.get(f"http://{self.address}:{p['port']}{p['path']}", timeout=5).ok for p in probes)
        return False

    def _report(self, phase=None):
        with self._reporting:
            self._write_status(phase)

    def _write_status(self, phase):
        mains = [self.statuses[each["name"]] for each in self.spec["containers"]]
        began = any("waiting" not in each["state"] or each.get("lastState") for each in mains)
        status = {
            "phase": phase or ("Running" if began else "Pending"),
            "podIP": self.address,
            "conditions": [
                {"type": "PodScheduled", "status": "True"},
                {"type": "Ready", "status": str(self.ready), "lastTransitionTime": _now()},
            ],
            "initContainerStatuses": [self.statuses[each["name"]] for each in self.spec.get("initContainers", [])],
            "containerStatuses": mains,
        }
        self.client.merge(path_to(self.manifest) + "/status", {"status": status})


def _unstarted(container):
    waiting = {"waiting": {"reason": "PodInitializing"}}
    names = {"name": container["name"], "image": container["image"], "imageID": ""}
    return {**names, "ready": False, "restartCount": 0, "state": waiting}


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
