"""The Pulumi backend: which one is in use, and the mark by which its stacks know their things from all others."""

import hashlib
import json
import os
import socket
from contextlib import suppress
from pathlib import Path

from storage.journal import ORGANIZATION_MARK

# The Pulumi project of the `slipway` command's stacks.
PROJECT = "slipway"
PASSPHRASE, PASSPHRASE_FILE = "PULUMI_CONFIG_PASSPHRASE", "PULUMI_CONFIG_PASSPHRASE_FILE"


def current_backend(of_project: str | None = None) -> str | None:
    """The backend that the Pulumi CLI would choose. `of_project` is the one that Pulumi.yaml names."""
    if url := os.environ.get("PULUMI_BACKEND_URL") or of_project:
        return url
    folder = os.environ.get("PULUMI_CREDENTIALS_PATH") or os.environ.get("PULUMI_HOME") or Path.home() / ".pulumi"
    with suppress(OSError, ValueError):
        if url := json.loads(Path(folder, "credentials.json").read_bytes()).get("current"):
            return str(url)
    return "https://api.pulumi.com" if os.environ.get("PULUMI_ACCESS_TOKEN") else None


def folder_of(url: str) -> Path | None:
    """None for a backend that is not a folder."""
    return Path(url.removeprefix("file://").partition("?")[0]).expanduser() if url.startswith("file://") else None


def has_organizations(url: str) -> bool:
    """Whether the backend is Pulumi Cloud or a self-hosted copy of it."""
    return url.startswith(("https://", "http://"))


def fingerprint(url: str, organization: str | None = None) -> str:
    """The same for everyone who shares the backend's stacks, whatever their connection options."""
    place = url.partition("?")[0].rstrip("/")
    if folder := folder_of(place):
        place = f"{socket.gethostname()}:{folder.resolve()}"
    of_url = hashlib.sha256(place.encode()).hexdigest()[:12]
    if organization and has_organizations(url):
        return f"{of_url}{ORGANIZATION_MARK}{hashlib.sha256(organization.lower().encode()).hexdigest()[:8]}"
    return of_url


def mark(url: str, project: str, stack: str, submission_id: str, organization: str | None = None) -> str:
    """The backend's fingerprint. Where the id does not name the stack, it also says which stack is meant."""
    backend = fingerprint(url, organization)
    if (project, stack) == (PROJECT, submission_id):
        return backend
    return f"{backend}-{hashlib.sha256(f'{project}/{stack}'.encode()).hexdigest()[:8]}"


def backend_of(stack_mark: str) -> str:
    """The fingerprint in a mark."""
    return stack_mark.partition("-")[0]
