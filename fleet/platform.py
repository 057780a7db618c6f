"""The platform's own stack: what a cluster's submissions share."""

from dataclasses import dataclass
from typing import Any

from fleet.core import Fleet
from fleet.workspace import Listener, ignore
from submission.names import PLATFORM_STACK
from targets.hosts import host_of
from targets.kubernetes import platform_key
from targets.kubernetes.identity import api_of


@dataclass(frozen=True)
class PlatformTeardown:
    existed: bool
    buckets_kept: bool


def up(fleet: Fleet, listener: Listener = ignore) -> dict[str, Any]:
    """Returns the stack's outputs."""
    with fleet.exclusive(PLATFORM_STACK, listener) as workspace:
        before = workspace.prepare()
        refresh = before.site is not None and fleet.site(PLATFORM_STACK).is_reached_as(before.site)
        try:
            workspace.up({"platform": fleet.platform_file}, refresh=refresh)
        finally:
            after = workspace.state(show_secrets=False)
            if after and not after.resources and workspace.is_new:
                workspace.destroy(patience=0)
    return after.outputs if after else {}


def api_key(fleet: Fleet, *, rotate: bool = False) -> str:
    """Returns the key that the endpoints share. It needs a deployer's role in the cluster, and no backend."""
    api = api_of(fleet.platform.of_a_cluster())
    return (platform_key.rotate(api) if rotate else platform_key.ensure(api)).value


def preview(fleet: Fleet) -> list[tuple[str, str, str]]:
    """The operation, type and name of each step."""
    state = fleet.state(PLATFORM_STACK)
    with fleet.workspace(PLATFORM_STACK, scratch=state is None) as workspace:
        workspace.prepare(state)
        return [step for step in workspace.preview({"platform": fleet.platform_file}) if not step[1].endswith(":Guard")]


def destroy(fleet: Fleet, listener: Listener = ignore) -> PlatformTeardown:
    """It is refused while submissions exist."""
    with fleet.exclusive(PLATFORM_STACK, listener) as workspace:
        if existed := workspace.state(show_secrets=False) is not None:
            host_of(workspace.site).must_allow_removal(workspace.site)
            workspace.destroy()
    return PlatformTeardown(existed, workspace.site.store(fleet.platform.models_bucket).bucket_exists())
