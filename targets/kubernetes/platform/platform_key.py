"""The API key that a platform's endpoints share. It is kept in one Secret, and never in the platform's state."""

import base64
import hashlib
import secrets
from dataclasses import dataclass, field

from submission.errors import SlipwayError
from submission.settings.serving import API_KEY_VARIABLE
from targets.kubernetes.client.api import Api, ApiError
from targets.kubernetes.manifests import pods
from targets.kubernetes.manifests.accounts import PLATFORM_LABELS
from targets.kubernetes.naming import Manifest

# No submission's object has a dot in its name.
SECRET_NAME = "slipway.api-key"
# This stands for the key in previews and rendered objects. No endpoint is ever given it.
PLACEHOLDER = "slipway_placeholder"

_PREFIX = "slipway_"
_RETIRED_ANNOTATION = "slipway/retired-keys"


@dataclass(frozen=True)
class PlatformKey:
    value: str = field(repr=False)
    # The digests of the keys that rotations have replaced.
    retired: tuple[str, ...]
    resource_version: str

    def has_replaced(self, key: str) -> bool:
        return _digest(key) in self.retired


def looks_generated(key: str | None) -> bool:
    """Returns whether the platform generated the key, rather than a user, without asking the cluster."""
    return key is not None and key.startswith(_PREFIX)


def manifest(namespace: str, data: dict[str, str]) -> Manifest:
    return pods.secret({"name": SECRET_NAME, "namespace": namespace, "labels": PLATFORM_LABELS}, data)


def read(api: Api) -> PlatformKey | None:
    found = api.get("Secret", SECRET_NAME)
    return _parse(found) if found else None


def ensure(api: Api) -> PlatformKey:
    """Returns the key, and generates it if there is none. Callers who race all get the same one."""
    if existing := read(api):
        return existing
    try:
        return _parse(api.create(manifest(api.namespace, _new_data())))
    except ApiError as error:
        if error.status == 404:
            raise SlipwayError(f"There is no namespace {api.namespace}. Run `slipway platform up`.") from None
        if error.status == 409 and (existing := read(api)):
            return existing
        raise


def rotate(api: Api) -> PlatformKey:
    """Replaces the key. The API server refuses the later of two rotations that began with the same key."""
    old = ensure(api)
    retired = ",".join([*old.retired, _digest(old.value)])
    metadata = {"resourceVersion": old.resource_version, "annotations": {_RETIRED_ANNOTATION: retired}}
    api.patch("Secret", SECRET_NAME, {"metadata": metadata, "data": _new_data()})
    return ensure(api)


def key_from_secret(secret: Manifest) -> str:
    """Returns the key in the platform's Secret or a revision's. It is empty if the Secret has none."""
    return base64.b64decode(secret.get("data", {}).get(API_KEY_VARIABLE, "")).decode(errors="replace").strip()


def _parse(secret: Manifest) -> PlatformKey:
    metadata = secret["metadata"]
    if not (value := key_from_secret(secret)):
        raise SlipwayError(
            f"The Secret {SECRET_NAME} in {metadata['namespace']} has no {API_KEY_VARIABLE}. "
            "Restore it, or delete it and run `slipway platform up` for a new key."
        )
    retired = metadata.get("annotations", {}).get(_RETIRED_ANNOTATION, "")
    return PlatformKey(value, tuple(filter(None, retired.split(","))), metadata["resourceVersion"])


def _new_data() -> dict[str, str]:
    return pods.encode_secret_data({API_KEY_VARIABLE: _PREFIX + secrets.token_hex(32)})


def _digest(key: str) -> str:
    return hashlib.sha256(key.strip().encode()).hexdigest()[:32]
