"""Deploys and destroys the platform stack, which holds what a cluster's submissions share."""

from dataclasses import dataclass
from typing import Any

from fleet.automation.workspace import Listener, ignore_progress
from fleet.core import Fleet
from submission.names import PLATFORM_STACK
from targets.buckets import open_bucket
from targets.hosts import host_for
from targets.kubernetes.client.connection import platform_api
from targets.kubernetes.platform import platform_key


@dataclass(frozen=True)
class PlatformTeardown:
    existed: bool
    buckets_kept: bool


def up(fleet: Fleet, listener: Listener = ignore_progress) -> dict[str, Any]:
    """Creates or updates the platform stack, and returns its outputs."""
    with fleet.locked_workspace(PLATFORM_STACK, listener) as workspace:
        before = workspace.prepare()
        try:
            workspace.up({"platform": fleet.platform_file}, refresh=fleet.can_refresh(PLATFORM_STACK, before))
        finally:
            after = workspace.state(show_secrets=False)
            if after and not after.resources and workspace.is_new:
                workspace.destroy(wait_seconds=0)
    return after.outputs if after else {}


def api_key(fleet: Fleet, *, rotate: bool = False) -> str:
    """Returns the API key that the endpoints share, and creates it if need be. It uses the cluster, not Pulumi."""
    api = platform_api(fleet.platform.require_cluster())
    return (platform_key.rotate(api) if rotate else platform_key.ensure(api)).value


def preview(fleet: Fleet) -> list[tuple[str, str, str]]:
    """Returns the operation, type and name of each step that `up` would take."""
    state = fleet.state(PLATFORM_STACK)
    with fleet.workspace(PLATFORM_STACK, scratch=state is None) as workspace:
        workspace.prepare(state)
        return [step for step in workspace.preview({"platform": fleet.platform_file}) if not step[1].endswith(":Guard")]


def destroy(fleet: Fleet, listener: Listener = ignore_progress) -> PlatformTeardown:
    """Destroys the platform stack, and refuses while submissions exist."""
    with fleet.locked_workspace(PLATFORM_STACK, listener) as workspace:
        if existed := workspace.state(show_secrets=False) is not None:
            host_for(workspace.site).cleanup.validate_removal(workspace.site)
            workspace.destroy()
    return PlatformTeardown(existed, open_bucket(workspace.site, fleet.platform.models_bucket).bucket_exists())
