"""What both targets read from a build: its progress lines, and the objects that it left."""

import hashlib
import json

from storage.store import Store


def progress_in(line: str | bytes) -> tuple[str, float] | None:
    """The text and the fraction in one of the quantizer's progress lines."""
    try:
        report = json.loads(line)
        return str(report["text"]), report["done"] / report["total"] if report["total"] else 1
    except (ValueError, KeyError, TypeError):
        return None


def fingerprint(store: Store) -> str:
    """Changes when any of an artifact's objects is removed, added or written with other bytes."""
    listing = [(entry.key, entry.size, entry.version) for entry in store.entries()]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]
