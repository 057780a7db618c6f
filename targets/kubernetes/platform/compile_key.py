"""The key with which a platform's engines sign what vLLM compiles. Only their pods are given it."""

import secrets

from submission.settings.engines import COMPILE_KEY_VARIABLE
from targets.kubernetes.client.api import Api
from targets.kubernetes.manifests import pods
from targets.kubernetes.manifests.accounts import PLATFORM_LABELS
from targets.kubernetes.naming import COMPILE_KEY_SECRET, Manifest


def manifest(namespace: str, data: dict[str, str]) -> Manifest:
    return pods.secret({"name": COMPILE_KEY_SECRET, "namespace": namespace, "labels": PLATFORM_LABELS}, data)


def exists(api: Api) -> bool:
    return api.get("Secret", COMPILE_KEY_SECRET) is not None


def ensure(api: Api) -> None:
    if not exists(api):
        api.create(manifest(api.namespace, pods.encode_secret_data({COMPILE_KEY_VARIABLE: secrets.token_hex(32)})))
