"""The Pulumi backend: which one is in use, a name for it that is safe on shared objects, and reading it."""

import hashlib
import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tenacity import Retrying, retry_if_exception_message, stop_after_attempt, wait_fixed

_Result = TypeVar("_Result")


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


def read_whole(read: Callable[[], _Result]) -> _Result:
    """Reads state, again if an update was just writing it: a folder backend rewrites attributes in place."""
    retrying = Retrying(
        retry=retry_if_exception_message(match=r"(?s).*\bEOF\b"),
        stop=stop_after_attempt(8),
        wait=wait_fixed(0.1),
        reraise=True,
    )
    return retrying(read)
