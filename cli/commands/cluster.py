"""The commands that only a cluster needs: `slipway platform …` and `slipway render`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.arguments import resolve_file
from cli.options import FileArgument, JsonOption, PlatformOption
from cli.output.console import echo_result, log
from stack_state.backends import backend_fingerprint, current_backend
from stack_state.site import Site
from submission.channel import ChannelSpec
from submission.reading import read_file, read_platform

if TYPE_CHECKING:
    from fleet.automation.workspace import Listener
    from fleet.core import Fleet


def render(file: FileArgument, platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Print a submission's or a channel's Kubernetes objects as YAML, with secrets masked. It needs no cluster."""
    from components.planning.api_keys import choose_key
    from components.planning.planner import Planner
    from targets.kubernetes.naming import Owner
    from targets.kubernetes.render import channel_objects, objects

    settings = read_platform(platform).require_cluster()
    submission = read_file(resolve_file(file, platform), settings)
    owner_id = backend_fingerprint(settings.backend or current_backend() or "")
    if isinstance(submission, ChannelSpec):
        owner = Owner(submission.channel, settings.namespace, owner_id)
        _print_manifests(channel_objects(owner, submission, settings), as_json)
        return
    identifier, token = submission.submission_id, os.environ.get("HF_TOKEN")
    key = choose_key(None, settings, Site.for_stack(settings, identifier, owner_id), None, mode="offline")
    plan = Planner(settings, token=token).plan(submission.spec, identifier, key)
    for warning in (*submission.warnings, *plan.findings.warnings):
        log(f"warning: {warning}")
    owner = Owner(identifier, settings.namespace, owner_id)
    _print_manifests(objects(owner, plan, has_token=bool(token)), as_json)


def up(platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Create or update the buckets, the namespace, the service accounts, the roles and the API key."""
    from fleet import platform as platform_stack

    with _progress_listener() as listener:
        outputs = platform_stack.up(_cluster_fleet(platform), listener)
    text = "\n  ".join(["The platform is up.", *(f"{name}: {value}" for name, value in outputs.items() if value)])
    echo_result(outputs, f"{text}\n`slipway platform key` prints the API key that its endpoints require.", as_json)


def key(
    rotate: Annotated[bool, typer.Option("--rotate", help="Replace the key, and print the new one.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the API key that the platform's submissions and channels share."""
    from fleet import platform as platform_stack

    value = platform_stack.api_key(_cluster_fleet(platform), rotate=rotate)
    echo_result({"api_key": value}, value, as_json)
    if rotate:
        log("Each endpoint keeps the old key until its next `slipway up`. `slipway doctor` lists those endpoints.")


def preview(platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Show what `platform up` would change."""
    from fleet import platform as platform_stack

    steps = platform_stack.preview(_cluster_fleet(platform))
    changes = [{"op": op, "type": kind, "name": name} for op, kind, name in steps]
    echo_result(changes, "\n".join(map(" ".join, steps)) or "Nothing would change.", as_json)


def destroy(platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Remove the platform. Refused while any submission exists."""
    from fleet import platform as platform_stack

    with _progress_listener() as listener:
        result = platform_stack.destroy(_cluster_fleet(platform), listener)
    if result.existed:
        kept = " Its buckets are kept, and with them the journal." if result.buckets_kept else ""
        status, text = "torndown", f"The platform is gone.{kept}"
    else:
        status, text = "absent", "This backend has no platform stack, so nothing was removed."
    echo_result({"status": status, "buckets_kept": result.buckets_kept}, text, as_json)


def render_platform(platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Print the platform's Kubernetes objects as YAML, with secrets masked. It needs no cluster."""
    from targets.kubernetes.render import platform_objects

    _print_manifests(platform_objects(read_platform(platform).require_cluster()), as_json)


def _print_manifests(manifests: list[dict[str, Any]], as_json: bool) -> None:
    from targets.kubernetes.render import to_yaml

    echo_result({"apiVersion": "v1", "kind": "List", "items": manifests}, to_yaml(manifests).rstrip("\n"), as_json)


def _cluster_fleet(platform: Path | None) -> "Fleet":
    from fleet.core import Fleet

    fleet = Fleet(platform)
    fleet.platform.require_cluster()
    return fleet


@contextmanager
def _progress_listener() -> Iterator["Listener"]:
    from cli.output.progress import open_display
    from fleet.automation import interrupts

    with interrupts.deferred(), open_display() as display:
        yield lambda message: display.show("", message)
