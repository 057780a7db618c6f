"""Prepares this machine for an update."""

import os
from pathlib import Path

from stack_state.backends import PASSPHRASE, PASSPHRASE_FILE
from stack_state.home import Home
from stack_state.site import Site
from storage.folder_store import FolderStore
from storage.store import Store
from submission.plan import Plan
from submission.platform import Platform
from submission.spec import Role
from targets.buckets import open_bucket

# By this time a running update has started a provider, whose file lock then shows that the update is alive.
MAX_SILENCE_SECONDS = 60
REQUIRES_API_KEY = False


def default_backend(home: Home) -> str:
    return home.backend


def pulumi_environment(platform: Platform, home: Home, backend: str) -> dict[str, str]:
    environment = {"PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true"}
    if backend == home.backend:
        home.make(home.state)
        environment["PULUMI_DIY_BACKEND_DISABLE_CHECKPOINT_BACKUPS"] = "true"
    if PASSPHRASE not in os.environ and PASSPHRASE_FILE not in os.environ:
        environment[PASSPHRASE_FILE] = str(home.secret("passphrase"))
    return environment


def locate(platform: Platform, submission_id: str, owner_id: str) -> Site:
    return Site.for_stack(platform, submission_id, owner_id)


def is_claimed(site: Site) -> bool:
    return site.folder.exists()


def validate(site: Site, plan: Plan, previous: Plan | None, active: bool, dry_run: bool) -> None:
    """Does nothing, since preflight has already checked this machine."""


def describe_cost(site: Site, plan: Plan, previous: Plan | None) -> str | None:
    return None


def local_folders(site: Site) -> list[Path]:
    return [site.local_home.stacks, site.local_home.journal]


def baseline_store(site: Site) -> Store:
    return FolderStore(site.local_home.make(site.local_home.root / "baselines"))


def prepare_bucket(site: Site, role: Role) -> None:
    site.local_home.make(site.folder)  # the built-in S3 server stays up while any stack has a folder
    open_bucket(site, site.bucket(role)).ensure_bucket()
