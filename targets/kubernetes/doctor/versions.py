"""The versions of a cluster's software."""

import re

from submission.errors import SlipwayError
from targets.kubernetes.client.api import Api

# The first release with sidecar containers, such as an engine's downloader.
MIN_KUBERNETES_VERSION = (1, 29)


def check_kubernetes(api: Api) -> str:
    release = (api.read("/version") or {}).get("gitVersion", "")
    if (version := parse(release)) and version < MIN_KUBERNETES_VERSION:
        raise SlipwayError(f"Kubernetes {release} is too old: upgrade to {dotted(MIN_KUBERNETES_VERSION)} or later.")
    return f"Kubernetes {release}"


def parse(text: str) -> tuple[int, int] | None:
    match = re.match(r"v?(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else None


def dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
