"""Keeps objects as their manifests declare them, where Pulumi cannot be used."""

import hashlib
import json
from typing import Any

from targets.kubernetes.client.api import Api, ApiError
from targets.kubernetes.naming import Manifest

# A digest of the manifest, and the keys of its annotations. They show what a later manifest no longer declares.
_DIGEST, _KEYS = "slipway/declared", "slipway/annotations"


def is_as_declared(live: Manifest | None, manifest: Manifest) -> bool:
    """Ignores the fields that the API server and controllers add."""
    return live is not None and _contains(live, _stamped(manifest))


def apply(api: Api, manifest: Manifest, dropped_annotations: tuple[str, ...] = ()) -> None:
    """Creates the object, or replaces its spec. Others' annotations and finalizers stay."""
    kind, metadata = manifest["kind"], _stamped(manifest)["metadata"]
    while not is_as_declared(live := api.get(kind, metadata["name"]), manifest):
        if live is None:
            api.create(_stamped(manifest))
            return
        annotations = live["metadata"].get("annotations", {})
        dropped = {*annotations.get(_KEYS, "").split(), *dropped_annotations}
        kept = {key: value for key, value in annotations.items() if key not in dropped}
        labels = live["metadata"].get("labels", {}) | metadata["labels"]
        merged = live["metadata"] | {"labels": labels, "annotations": kept | metadata["annotations"]}
        try:
            api.replace(live | {"metadata": merged, "spec": manifest["spec"]})
            return
        except ApiError as error:
            if error.status != 409:  # a controller has written its status meanwhile
                raise


def _stamped(manifest: Manifest) -> Manifest:
    annotations = manifest["metadata"].get("annotations", {})
    digest = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()[:16]
    stamps = {_DIGEST: digest, _KEYS: " ".join(sorted(annotations))}
    return manifest | {"metadata": manifest["metadata"] | {"annotations": annotations | stamps}}


def _contains(live: Any, declared: Any) -> bool:
    if isinstance(declared, dict):
        return isinstance(live, dict) and all(_contains(live.get(key), value) for key, value in declared.items())
    if isinstance(declared, list):
        return isinstance(live, list) and len(live) == len(declared) and all(map(_contains, live, declared))
    return bool(live == declared or (live is None and not declared))
