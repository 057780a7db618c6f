"""The commands that only a cluster needs: `slipway platform …` and `slipway render`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.arguments import file_of
from cli.help import Command, Group
from cli.options import JsonOption, PlatformOption, explained, say, say_json, tell

if TYPE_CHECKING:
    from fleet.automation.workspace import Listener
    from fleet.core import Fleet

platform_app = typer.Typer(cls=Group, no_args_is_help=True, help="Manage what a cluster's submissions share.")


def render(
    file: Annotated[Path, typer.Argument(metavar="FILE")], platform: PlatformOption = None, as_json: JsonOption = False
) -> None:
    """Print a submission's or a channel's Kubernetes objects as YAML, with secrets masked. It asks no cluster."""
    from components.channels.members import validate_for_platform
    from components.planning.api_keys import choose_key
    from components.planning.planner import Planner
    from stack_state.backends import backend_fingerprint, current_backend
    from stack_state.site import Site
    from submission.channel import ChannelSpec
    from submission.reading import read_file, read_platform
    from targets.kubernetes.naming import Owner
    from targets.kubernetes.render import channel_objects, objects

    settings = read_platform(platform).require_cluster()
    submission = read_file(file_of(file, platform), settings)
    backend = backend_fingerprint(settings.backend or current_backend() or "")
    if isinstance(submission, ChannelSpec):
        validate_for_platform(submission, settings)
        _print(channel_objects(Owner(submission.channel, settings.namespace, backend), submission, settings), as_json)
        return
    identifier, token = submission.submission_id, os.environ.get("HF_TOKEN")
    key = choose_key(None, settings, Site.for_stack(settings, identifier, backend), None, mode="offline")
    plan = Planner(settings, token=token).plan(submission.spec, identifier, key)
    for warning in (*submission.warnings, *plan.findings.warnings):
        tell(f"warning: {warning}")
    owner = Owner(identifier, settings.namespace, backend)
    _print(objects(owner, plan, has_token=bool(token)), as_json)


@platform_app.command(cls=Command)
@explained
def up(platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Create or update the buckets, the namespace, the pods' accounts, the roles and the API key."""
    from fleet import platform as stack

    with _progress() as listener:
        outputs = stack.up(_fleet(platform), listener)
    if as_json:
        say_json(outputs)
    else:
        say("\n  ".join(["The platform is up.", *(f"{name}: {value}" for name, value in outputs.items() if value)]))
        say("`slipway platform key` prints the API key that its endpoints require.")


@platform_app.command(cls=Command)
@explained
def key(
    rotate: Annotated[bool, typer.Option("--rotate", help="Replace the key, and print the new one.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the API key that the platform's submissions and channels share."""
    from fleet import platform as stack

    value = stack.api_key(_fleet(platform), rotate=rotate)
    if as_json:
        say_json({"api_key": value})
    else:
        say(value)
    if rotate:
        tell("Each endpoint keeps the old key until its next `slipway up`. `slipway doctor` lists those that remain.")


@platform_app.command(cls=Command)
@explained
def preview(platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Show what `platform up` would change."""
    from fleet import platform as stack

    changes = [{"op": op, "type": kind, "name": name} for op, kind, name in stack.preview(_fleet(platform))]
    if as_json:
        say_json(changes)
    else:
        say("\n".join("{op} {type} {name}".format(**change) for change in changes) or "Nothing would change.")


@platform_app.command(cls=Command)
@explained
def destroy(platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Remove the platform. It is refused while submissions exist."""
    from fleet import platform as stack

    with _progress() as listener:
        done = stack.destroy(_fleet(platform), listener)
    if as_json:
        say_json({"status": "torndown" if done.existed else "absent", "buckets_kept": done.buckets_kept})
    elif done.existed:
        say(
            "The platform is gone." + (" Its buckets are kept, and with them the journal." if done.buckets_kept else "")
        )
    else:
        say("This backend has no platform stack, so nothing was removed.")


@platform_app.command("render", cls=Command)
@explained
def render_platform(platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Print the platform's Kubernetes objects as YAML, with secrets masked. It asks no cluster."""
    from submission.reading import read_platform
    from targets.kubernetes.render import platform_objects

    _print(platform_objects(read_platform(platform).require_cluster()), as_json)


def _print(manifests: list[dict[str, Any]], as_json: bool) -> None:
    from targets.kubernetes.render import to_yaml

    if as_json:
        say_json({"apiVersion": "v1", "kind": "List", "items": manifests})
    else:
        say(to_yaml(manifests).rstrip("\n"))


def _fleet(platform: Path | None) -> "Fleet":
    from fleet.core import Fleet

    fleet = Fleet(platform)
    fleet.platform.require_cluster()
    return fleet


@contextmanager
def _progress() -> Iterator["Listener"]:
    from cli.display import open_display
    from fleet.automation import interrupts

    with interrupts.deferred(), open_display() as display:
        yield lambda message: display.show("", message)
