"""`slipway doctor`: is everything in place that a deployment needs?"""

import os
import shutil
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import typer

from cli.options import JsonOption, PlatformOption, say, say_json
from submission.errors import SlipwayError

if TYPE_CHECKING:
    from cli.fleet import Fleet

_OLDEST_PULUMI = "3.125.0"
_LEAST_DISK = 2 * 2**30


def doctor(platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Check tools, credentials, buckets and, on a cluster, its permissions and KServe."""
    from cli.fleet import Fleet

    fleet = Fleet(platform)
    checks: dict[str, Callable[[Fleet], str]] = {"pulumi": _pulumi, "backend": _backend, "hub": _hub, "s3": _s3}
    if fleet.platform.target == "local":
        checks |= {"disk": _disk, "native kernels": _kernels}
    results = [_outcome(name, partial(check, fleet)) for name, check in checks.items()]
    if fleet.platform.target == "kubernetes":
        from targets.kubernetes.access import diagnose

        results += diagnose(fleet.platform)
    if as_json:
        say_json([{"check": name, "ok": ok, "detail": detail} for name, ok, detail in results])
    else:
        for name, ok, detail in results:
            say(f"{'ok  ' if ok else 'FAIL'}  {name}: {detail}")
    if not all(ok for _, ok, _ in results):
        raise typer.Exit(1)


def _outcome(name: str, check: Callable[[], str]) -> tuple[str, bool, str]:
    try:
        return name, True, check()
    except SlipwayError as error:
        return name, False, str(error)


def _pulumi(_: "Fleet") -> str:
    from cli.engine import pulumi_command

    version = pulumi_command().version
    if version is not None and version.compare(_OLDEST_PULUMI) < 0:
        raise SlipwayError(f"{shutil.which('pulumi')} is {version}. Upgrade it to {_OLDEST_PULUMI} or later.")
    return f"{version} at {shutil.which('pulumi')}"


def _backend(fleet: "Fleet") -> str:
    return f"{fleet.login.url.partition('?')[0]} holds {len(fleet.stacks())} submissions"


def _hub(_: "Fleet") -> str:
    import requests

    hub, token = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/"), os.environ.get("HF_TOKEN")
    headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
    try:
        reply = requests.get(f"{hub}/api/whoami-v2", headers=headers, timeout=15)
    except requests.RequestException as error:
        raise SlipwayError(
            f"{hub} does not answer ({type(error).__name__}). Check the network and HF_ENDPOINT."
        ) from None
    if token and not reply.ok:
        raise SlipwayError(f"{hub} does not accept HF_TOKEN (HTTP {reply.status_code}). Make a new token.")
    return f"{hub} answers; " + ("HF_TOKEN is accepted" if token else "no HF_TOKEN, so gated repos will be refused")


def _s3(fleet: "Fleet") -> str:
    from storage.s3 import S3Store
    from submission.names import PLATFORM_STACK
    from targets.local.s3_server import S3Server
    from targets.site import Site

    site = Site.of(fleet.platform, PLATFORM_STACK, backend="")
    buckets = dict.fromkeys((site.models_bucket, site.rewards_bucket))
    try:
        missing = [name for name in buckets if not S3Store(f"s3://{name}", site.access()).bucket_exists()]
    finally:
        if site.has_own_s3_server:
            S3Server(fleet.home).stop_if_unused()
    if missing and site.target == "kubernetes":
        raise SlipwayError(f"There is no bucket {' or '.join(missing)}. Run `slipway platform up`.")
    return f"{' and '.join(missing)} will be made on first use" if missing else f"{' and '.join(buckets)} can be read"


def _disk(fleet: "Fleet") -> str:
    free = shutil.disk_usage(fleet.home.make(fleet.home.root)).free
    if free < _LEAST_DISK:
        raise SlipwayError(
            f"Only {free / 2**30:.1f} GiB are free in {fleet.home.root}. Make room, or move SLIPWAY_HOME."
        )
    return f"{free / 2**30:.0f} GiB free in {fleet.home.root}"


def _kernels(_: "Fleet") -> str:
    missing = [package for package in ("quantize", "serving") if find_spec(f"{package}._kernels") is None]
    if missing:
        return f"not built for {' and '.join(missing)}, which only costs speed; reinstall with a C compiler on PATH"
    return "built"
