"""The parts that build pods and predictor pods share: the `restricted` security profile, placement and scratch."""

import base64
import math
from collections.abc import Mapping
from typing import Any

from submission.settings.cluster import ClusterSettings
from submission.settings.placement import Placement
from targets.kubernetes.naming import Manifest

GIB = 2**30
PORT = 8080
# Knative refuses a volume at /tmp.
SCRATCH = "/scratch"
_UID = 1000


def pod(cluster: ClusterSettings, placement: Placement, account: str, main: Manifest, scratch_bytes: int) -> Manifest:
    security = {
        "runAsNonRoot": True,
        "runAsUser": _UID,
        "runAsGroup": _UID,
        "fsGroup": _UID,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    return without_empty(
        serviceAccountName=account,
        automountServiceAccountToken=False,
        # Each Service of the namespace would add variables, and one called vllm would set VLLM_PORT.
        enableServiceLinks=False,
        securityContext=security,
        imagePullSecrets=[{"name": name} for name in cluster.image_pull_secrets],
        nodeSelector=placement.node_selector,
        tolerations=[toleration.model_dump(exclude_none=True) for toleration in placement.tolerations],
        volumes=[{"name": "scratch", "emptyDir": {"sizeLimit": quantity(scratch_bytes)}}],
        containers=[main],
    )


def container(name: str, image: str, arguments: list[str], variables: Mapping[str, str]) -> Manifest:
    # USER is set because torch asks for the user's name, and the image need not have an account with our uid.
    variables = {"HOME": SCRATCH, "TMPDIR": SCRATCH, "USER": "slipway", "PYTHONUNBUFFERED": "1", **variables}
    return {
        "name": name,
        "image": image,
        "command": ["python"],
        "args": [_escape(argument) for argument in arguments],
        "env": [{"name": key, "value": _escape(value)} for key, value in variables.items()],
        "volumeMounts": [{"name": "scratch", "mountPath": SCRATCH}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "runAsNonRoot": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def probe(path: str, period: int, failures: int) -> Manifest:
    return {
        "httpGet": {"path": path, "port": PORT},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def spread(labels: dict[str, str]) -> list[Manifest]:
    """Spreads the pods with these labels over nodes and zones. One node or zone still suffices."""
    rule = {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {"matchLabels": labels}}
    return [{"topologyKey": key, **rule} for key in ("kubernetes.io/hostname", "topology.kubernetes.io/zone")]


def resources(cpus: float, memory_bytes: float, disk_bytes: int, devices: Mapping[str, int]) -> Manifest:
    """Returns requests and limits, written as the API server stores them so that a refresh finds no difference."""
    fixed = {"memory": quantity(memory_bytes), **{name: str(count) for name, count in devices.items() if count}}
    return {
        "requests": {"cpu": cpu_quantity(cpus), "ephemeral-storage": quantity(disk_bytes), **fixed},
        "limits": fixed,
    }


def cpu_quantity(cpus: float) -> str:
    millis = round(cpus * 1000)
    return f"{millis}m" if millis % 1000 else str(millis // 1000)


def quantity(size: float) -> str:
    count, unit = math.ceil(size / 2**20), 0
    while count % 1024 == 0 and unit < 2:
        count, unit = count // 1024, unit + 1
    return f"{count}{('Mi', 'Gi', 'Ti')[unit]}"


def deadline_seconds(base: int, per_gib: int, size: int) -> int:
    return base + math.ceil(per_gib * size / GIB)


def env_from_secret(variable: str, secret: str, optional: bool = False) -> Manifest:
    reference = {"name": secret, "key": variable, **({"optional": True} if optional else {})}
    return {"name": variable, "valueFrom": {"secretKeyRef": reference}}


def secret(metadata: Manifest, data: Any) -> Manifest:
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": "Opaque", "data": data}


def encode_secret_data(values: Mapping[str, str | None]) -> dict[str, str]:
    """Returns the values in base64, as a Secret's `data`. Empty values are left out."""
    return {key: base64.b64encode(value.encode()).decode() for key, value in values.items() if value}


def literal_json(text: str) -> str:
    """Returns the same JSON with `$` and `{{` escaped, so that nothing on the way to a pod expands it as a template."""
    return text.replace("$", r"\u0024").replace("{{", r"\u007b\u007b")


def without_empty(**fields: Any) -> Manifest:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


def _escape(text: str) -> str:
    """Escapes `$`, since the kubelet replaces `$(NAME)` with a variable's value, and `$$` with `$`."""
    return text.replace("$", "$$")
