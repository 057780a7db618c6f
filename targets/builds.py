"""Reads a build's progress lines, and the artifact that it wrote."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from storage.manifest import read_manifest
from storage.store import Store
from submission.errors import SlipwayError


def parse_progress(line: str | bytes) -> tuple[str, float] | None:
    """Returns the text and the fraction in one of the quantizer's progress lines."""
    try:
        report = json.loads(line)
        return str(report["text"]), report["done"] / report["total"] if report["total"] else 1
    except (ValueError, KeyError, TypeError):
        return None


def worst_error_summary(store: Store) -> dict[str, Any]:
    """Returns the artifact's worst quantization error for the report, or nothing if it cannot be read."""
    with suppress(SlipwayError):
        if (manifest := read_manifest(store)) and manifest.worst_error:
            return {"uri": store.uri, "worst_error": manifest.worst_error.model_dump()}
    return {}


def artifact_fingerprint(store: Store) -> str:
    """Returns a hash that changes when any of an artifact's objects is removed, added or rewritten."""
    listing = [(entry.key, entry.size, entry.version) for entry in store.entries()]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]
