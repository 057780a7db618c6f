"""`slipway doctor`: checks the prerequisites of a deployment."""

import os
import shutil
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from cli.options import JsonOption, PlatformOption
from cli.output.console import echo_result, log
from submission.errors import SlipwayError
from submission.names import PLATFORM_STACK

if TYPE_CHECKING:
    from fleet.core import Fleet

_MIN_PULUMI_VERSION = "3.125.0"


def doctor(
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    deep: Annotated[
        bool, typer.Option("--deep", help="On a cluster, also test each image in a pod, and a route.")
    ] = False,
) -> None:
    """Check tools, credentials, buckets and, on a cluster, its permissions and KServe."""
    from fleet.core import Fleet
    from fleet.engines import check_engines
    from targets.host import run_diagnosis
    from targets.hosts import host_for

    fleet = Fleet(platform)
    results = [
        run_diagnosis("pulumi", _check_pulumi),
        run_diagnosis("backend", partial(_check_backend, fleet)),
        run_diagnosis("hub", _check_hub),
    ]
    results += host_for(fleet.platform).doctor.diagnose(fleet.platform)
    if all(ok for name, ok, _ in results if name != "hub"):  # the engines check needs everything but the Hub
        results.append(run_diagnosis("engines", partial(check_engines, fleet)))
    if deep and all(ok for _, ok, _ in results):
        results += host_for(fleet.platform).doctor.diagnose_deep(fleet.platform, fleet.backend_fingerprint, log)
    elif deep:
        log("The checks of --deep run only after these pass.")
    lines = (f"{'ok  ' if ok else 'FAIL'}  {name}: {detail}" for name, ok, detail in results)
    documents = [{"check": name, "ok": ok, "detail": detail} for name, ok, detail in results]
    echo_result(documents, "\n".join(lines), as_json)
    if not all(ok for _, ok, _ in results):
        raise typer.Exit(1)


def _check_pulumi() -> str:
    from fleet.automation.pulumi_cli import pulumi_command

    version = pulumi_command().version
    if version is not None and version.compare(_MIN_PULUMI_VERSION) < 0:
        raise SlipwayError(f"{shutil.which('pulumi')} is {version}. Upgrade it to {_MIN_PULUMI_VERSION} or later.")
    return f"{version} at {shutil.which('pulumi')}"


def _check_backend(fleet: "Fleet") -> str:
    stacks = fleet.backend.summaries().keys() - {PLATFORM_STACK}
    return f"{fleet.login.url.partition('?')[0]} holds {len(stacks)} submissions"


def _check_hub() -> str:
    """Asks the Hub who owns HF_TOKEN. It does not use `storage`'s transport, which would retry a 429 or a 5xx."""
    import requests

    hub, token = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/"), os.environ.get("HF_TOKEN")
    headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
    try:
        reply = requests.get(f"{hub}/api/whoami-v2", headers=headers, timeout=15)
    except requests.RequestException as error:
        raise SlipwayError(
            f"{hub} does not answer ({type(error).__name__}). Check the network and HF_ENDPOINT."
        ) from None
    if token and reply.status_code in (401, 403):
        raise SlipwayError(f"{hub} does not accept HF_TOKEN (HTTP {reply.status_code}). Make a new token.")
    if reply.status_code >= 500 or (token and not reply.ok):
        raise SlipwayError(f"{hub} answers HTTP {reply.status_code}. Try again later, or check HF_ENDPOINT.")
    return f"{hub} answers; " + ("HF_TOKEN is accepted" if token else "no HF_TOKEN, so gated repos will be refused")
