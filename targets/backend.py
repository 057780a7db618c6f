"""Which Pulumi backend is in use, and a name for it that is safe to write on shared objects."""

import hashlib
import json
import os
import socket
from contextlib import suppress
from pathlib import Path


def current_backend() -> str | None:
    """The backend of the user's own login, as the Pulumi CLI would choose it."""
    if url := os.environ.get("PULUMI_BACKEND_URL"):
        return url
    folder = os.environ.get("PULUMI_CREDENTIALS_PATH") or os.environ.get("PULUMI_HOME") or Path.home() / ".pulumi"
    with suppress(OSError, ValueError):
        if url := json.loads(Path(folder, "credentials.json").read_bytes()).get("current"):
            return str(url)
    return "https://api.pulumi.com" if os.environ.get("PULUMI_ACCESS_TOKEN") else None


def fingerprint(url: str) -> str:
    """The same for everyone who shares the backend, whatever their connection options."""
    place = url.partition("?")[0].rstrip("/")
    if place.startswith("file://"):
        place = f"{socket.gethostname()}:{Path(place.removeprefix('file://')).expanduser().resolve()}"
    return hashlib.sha256(place.encode()).hexdigest()[:12]
