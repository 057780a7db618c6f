"""The commands that only a cluster needs: `slipway platform …` and `slipway render`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli.options import JsonOption, PlatformOption, explained, say, say_json, tell
from submission.errors import RefusedError

if TYPE_CHECKING:
    from cli.fleet import Fleet
    from cli.workspace import Workspace
    from submission.platform import Platform

platform_app = typer.Typer(no_args_is_help=True, help="Manage what a cluster's submissions share.")


def render(
    file: Annotated[Path, typer.Argument(metavar="FILE")], platform: PlatformOption = None, as_json: JsonOption = False
) -> None:
    """Print a submission's Kubernetes objects as YAML, with secrets masked. It asks the Hub, but no cluster."""
    from components.planning import Planner
    from components.record import next_api_key
    from submission.reading import read_platform, read_submission
    from submission.serving import API_KEY_VARIABLE
    from targets.backend import current_backend, fingerprint
    from targets.kubernetes.naming import Owner
    from targets.kubernetes.render import objects, to_yaml

    settings = _of_a_cluster(read_platform(platform))
    submission = read_submission(file, settings)
    identifier, token, key = submission.submission_id, os.environ.get("HF_TOKEN"), os.environ.get(API_KEY_VARIABLE)
    plan = Planner(settings, token=token).plan(submission.spec, identifier, next_api_key(key, None))
    for warning in (*submission.warnings, *plan.findings.warnings):
        tell(f"warning: {warning}")
    owner = Owner(identifier, settings.namespace, fingerprint(settings.backend or current_backend() or ""))
    manifests = objects(owner, plan, has_token=bool(token))
    if as_json:
        say_json({"apiVersion": "v1", "kind": "List", "items": manifests})
    else:
        say(to_yaml(manifests).rstrip("\n"))


@platform_app.command()
@explained
def up(platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Create or update the buckets, the namespace, the pods' accounts and the roles."""
    with _changing(_fleet(platform)) as workspace:
        before = workspace.prepare()
        try:
            workspace.up({"platform": platform}, refresh=bool(before.resources))
        finally:
            after = workspace.state()
            if after and not after.resources:
                workspace.destroy(patience=0)
    outputs = after.outputs if after else {}
    if as_json:
        say_json(outputs)
    else:
        say("\n  ".join(["The platform is up.", *(f"{name}: {value}" for name, value in outputs.items() if value)]))


@platform_app.command()
@explained
def preview(platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Show what `platform up` would change."""
    from submission.names import PLATFORM_STACK

    fleet = _fleet(platform)
    state = fleet.state(PLATFORM_STACK)
    with fleet.workspace(PLATFORM_STACK, scratch=state is None) as workspace:
        workspace.prepare(state)
        steps = workspace.preview({"platform": platform})
    changes = [{"op": op, "type": kind, "name": name} for op, kind, name in steps if not kind.endswith(":Guard")]
    if as_json:
        say_json(changes)
    else:
        say("\n".join("{op} {type} {name}".format(**change) for change in changes) or "Nothing would change.")


@platform_app.command()
@explained
def destroy(platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Remove the platform. It is refused while submissions exist."""
    from storage.s3 import S3Store

    fleet = _fleet(platform)
    with _changing(fleet) as workspace:
        existed = workspace.state() is not None
        if existed:
            workspace.destroy()
    kept = S3Store(f"s3://{fleet.platform.models_bucket}", workspace.site.access()).bucket_exists()
    if as_json:
        say_json({"status": "torndown" if existed else "absent", "buckets_kept": kept})
    elif existed:
        say("The platform is gone." + (" Its buckets are kept, and with them the journal." if kept else ""))
    else:
        say("This backend has no platform stack, so nothing was removed.")


def _of_a_cluster(platform: "Platform") -> "Platform":
    if platform.target != "kubernetes":
        raise RefusedError("This command is for a cluster. Give --platform a file that has `target: kubernetes`.")
    return platform


def _fleet(platform: Path | None) -> "Fleet":
    from cli.fleet import Fleet

    fleet = Fleet(platform)
    _of_a_cluster(fleet.platform)
    return fleet


@contextmanager
def _changing(fleet: "Fleet") -> Iterator["Workspace"]:
    from cli import interrupts
    from cli.display import open_display
    from submission.names import PLATFORM_STACK

    with (
        interrupts.deferred(),
        open_display() as display,
        fleet.exclusive(PLATFORM_STACK, lambda message: display.show("", message)) as workspace,
    ):
        yield workspace
