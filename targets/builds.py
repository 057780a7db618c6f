"""What both targets read from a build: its progress lines, and the objects that it left."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from storage.manifest import read_manifest
from storage.store import Store
from submission.errors import SlipwayError


def progress_in(line: str | bytes) -> tuple[str, float] | None:
    """The text and the fraction in one of the quantizer's progress lines."""
    try:
        report = json.loads(line)
        return str(report["text"]), report["done"] / report["total"] if report["total"] else 1
    except (ValueError, KeyError, TypeError):
        return None


def losses(store: Store) -> dict[str, Any]:
    """What quantizing cost, for the report, which does without it if need be."""
    with suppress(SlipwayError):
        if (manifest := read_manifest(store)) and manifest.worst_error:
            return {"uri": store.uri, "worst_error": manifest.worst_error.model_dump()}
    return {}


def fingerprint(store: Store) -> str:
    """Changes when any of an artifact's objects is removed, added or written with other bytes."""
    listing = [(entry.key, entry.size, entry.version) for entry in store.entries()]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]
