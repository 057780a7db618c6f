"""Identifies the Pulumi backend in use, and derives owner ids: the labels that say which stack a resource is from."""

import hashlib
import json
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

# The Pulumi project of the `slipway` command's stacks.
PROJECT = "slipway"
PASSPHRASE, PASSPHRASE_FILE = "PULUMI_CONFIG_PASSPHRASE", "PULUMI_CONFIG_PASSPHRASE_FILE"
# In the fingerprint of Pulumi Cloud, this comes before a hash of the organization.
_ORGANIZATION = "org"


def current_backend(project_backend: str | None = None) -> str | None:
    """Returns the backend that the Pulumi CLI would choose. `project_backend` is the one that Pulumi.yaml names."""
    if url := os.environ.get("PULUMI_BACKEND_URL") or project_backend:
        return url
    folder = os.environ.get("PULUMI_CREDENTIALS_PATH") or os.environ.get("PULUMI_HOME") or Path.home() / ".pulumi"
    with suppress(OSError, ValueError):
        if url := json.loads(Path(folder, "credentials.json").read_bytes()).get("current"):
            return str(url)
    return "https://api.pulumi.com" if os.environ.get("PULUMI_ACCESS_TOKEN") else None


def backend_folder(url: str) -> Path | None:
    """Returns the folder of a `file://` backend, and None for any other."""
    return Path(url.removeprefix("file://").partition("?")[0]).expanduser() if url.startswith("file://") else None


def has_organizations(url: str) -> bool:
    """Returns True for Pulumi Cloud or a self-hosted copy of it."""
    return url.startswith(("https://", "http://"))


def backend_fingerprint(url: str, organization: str | None = None) -> str:
    """Returns a hash that is the same for everyone who shares the backend, whatever their connection options."""
    location = url.partition("?")[0].rstrip("/")
    if folder := backend_folder(location):
        location = f"{socket.gethostname()}:{folder.resolve()}"
    url_hash = hashlib.sha256(location.encode()).hexdigest()[:12]
    if organization and has_organizations(url):
        return f"{url_hash}{_ORGANIZATION}{hashlib.sha256(organization.lower().encode()).hexdigest()[:8]}"
    return url_hash


def make_owner_id(url: str, project: str, stack: str, submission_id: str, organization: str | None = None) -> str:
    """Returns the backend's fingerprint, plus a hash of the stack's name if a user's own program declares it."""
    backend = backend_fingerprint(url, organization)
    if (project, stack) == (PROJECT, submission_id):
        return backend
    return f"{backend}-{hashlib.sha256(f'{project}/{stack}'.encode()).hexdigest()[:8]}"


def fingerprint_from_owner_id(owner_id: str) -> str:
    return owner_id.partition("-")[0]


def without_organization(owner_id: str) -> str:
    """Returns the owner id that the same stack had in releases that left the organization out."""
    return re.sub(f"{_ORGANIZATION}[0-9a-f]+", "", owner_id)
