"""A stand-in for a container runtime: a container's declared command, variables, Secrets and mounts, as a process.

The end of an image's tag says what it holds. `real` is this checkout. `fake.<behaviour>` has the stand-in predictor in
place of the real one. `missing` cannot be pulled, `crash` ends at once, `refuse` does so with exit code 2, `idle` never
ends, and `oom` is killed as if for its memory.
"""

import base64
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from storage.folder_store import FolderStore
from tests.cluster.rig.client import path_of

ROOT = Path(__file__).parents[3]
_SCRIPTS = {
    "crash": "echo loading; echo 'RuntimeError: no kernel image for this device' >&2; exit 1",
    "refuse": """echo '{"done": 1, "total": 4, "text": "reading"}'; echo 'tensor lm_head is missing' >&2; exit 2""",
    "oom": "echo allocating; kill -9 $$",
    "idle": """echo '{"done": 1, "total": 4, "text": "1 of 4 shards"}'; exec sleep 3600""",
}


class CannotStart(Exception):
    """Its arguments are the reason and the message of a waiting container."""


def tag_of(container):
    return container["image"].rpartition(":")[2].rpartition("-")[2]


def expand(text, variables):
    """As the kubelet does."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


def start(client, pod, container, folder, address, log, proxy_port):
    tag = tag_of(container)
    if tag == "missing":
        raise CannotStart("ErrImagePull", f'failed to resolve reference "{container["image"]}": not found')
    mounts = {mount["mountPath"]: folder / mount["name"] for mount in container.get("volumeMounts", [])}
    for path in mounts.values():
        path.mkdir(parents=True, exist_ok=True)

    def local(text):
        inside = next((path for path in mounts if text == path or text.startswith(f"{path}/")), None)
        return (
            f"{mounts[inside]}{text.removeprefix(inside)}"
            if inside
            else address
            if text == "0.0.0.0"
            else _in_json(text, pod, folder)
        )

    write_volumes(client, pod, folder)
    variables = _variables(client, pod, container)
    words = [local(expand(word, variables)) for word in container["command"] + container.get("args", [])]
    assert words[0] == "python"
    command = [sys.executable, *words[1:]]
    if "serving.downloader" in words and tag != "real":
        command = ["sleep", "86400"]
    elif tag in _SCRIPTS:
        command = ["sh", "-c", _SCRIPTS[tag]]
    elif tag.startswith("fake.") and words[2] == "serving":
        behaviour = tag.removeprefix("fake.").replace(".", ":")
        command = [sys.executable, "-m", "tests.cluster.rig.fake_server", behaviour, address, words[-1]]
    # Nothing else of the tests' environment: a pod has only what it declares.
    environment = {"PATH": os.defpath, "AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment |= {"PYTHONPATH": str(Path(__file__).with_name("dns")), "STAND_IN_DOMAINS": ".svc"}
    environment |= {"STAND_IN_PROXY": str(proxy_port)}
    environment |= {name: local(value) for name, value in variables.items()}
    with log.open("wb") as output:
        return subprocess.Popen(
            command, env=environment, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )


def write_volumes(client, pod, folder):
    for volume in (each for each in pod["spec"].get("volumes", []) if "secret" in each):
        name = volume["secret"]["secretName"]
        if not (secret := client.get(path_of("v1", "Secret", pod["metadata"]["namespace"], name))):
            raise CannotStart("ContainerCreating", f'secret "{name}" not found')
        for key, value in secret["data"].items():
            FolderStore(folder / volume["name"]).put(key, base64.b64decode(value))
    for volume in (each for each in pod["spec"].get("volumes", []) if "configMap" in each):
        source = volume["configMap"]
        found = client.get(path_of("v1", "ConfigMap", pod["metadata"]["namespace"], source["name"])) or {}
        for item in source["items"]:
            if item["key"] not in found.get("data", {}):
                raise CannotStart("ContainerCreating", f'configmap "{source["name"]}" has no {item["key"]}')
            FolderStore(folder / volume["name"]).put(
                item["path"], _in_json(found["data"][item["key"]], pod, folder).encode()
            )


def _in_json(text, pod, folder):
    """Moves the paths within a JSON document to the folders that stand for the pod's volumes."""
    for mount in pod["spec"]["containers"][0].get("volumeMounts", []):
        text = text.replace(f'"{mount["mountPath"]}/', f'"{folder / mount["name"]}/')
    return text


def kill(process):
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _variables(client, pod, container):
    variables = {}
    for each in container.get("env", []):
        if "valueFrom" not in each:
            variables[each["name"]] = expand(each.get("value", ""), variables)
            continue
        reference = each["valueFrom"]["secretKeyRef"]
        secret = client.get(path_of("v1", "Secret", pod["metadata"]["namespace"], reference["name"])) or {}
        if value := secret.get("data", {}).get(reference["key"]):
            variables[each["name"]] = base64.b64decode(value).decode()
        elif not reference.get("optional"):
            raise CannotStart("CreateContainerConfigError", f'secret "{reference["name"]}" not found')
    return variables
