"""The checks of `slipway doctor` for this machine."""

import shutil
from collections.abc import Callable
from importlib.util import find_spec

from stack_state.home import Home
from stack_state.site import Site
from submission.errors import SlipwayError
from submission.platform import Platform
from targets.buckets import missing_buckets
from targets.host import Diagnosis, run_diagnosis
from targets.local.host.cleanup import stop_idle_s3_server

_MIN_FREE_BYTES = 2 * 2**30


def diagnose(platform: Platform) -> list[Diagnosis]:
    site = Site.for_platform(platform)
    checks = {"s3": lambda: _buckets(site), "disk": lambda: _disk(site.local_home), "native kernels": _kernels}
    try:
        return [run_diagnosis(name, check) for name, check in checks.items()]
    finally:
        stop_idle_s3_server(site)


def diagnose_deep(platform: Platform, owner_id: str, log: Callable[[str], None]) -> list[Diagnosis]:
    """Has nothing to add, since builds and predictors run with the same rights and network as `diagnose`."""
    return []


def _buckets(site: Site) -> str:
    if missing := missing_buckets(site):
        return f"{' and '.join(missing)} will be made on first use"
    return f"{' and '.join(site.buckets)} can be read"


def _disk(home: Home) -> str:
    free = shutil.disk_usage(home.make(home.root)).free
    if free < _MIN_FREE_BYTES:
        raise SlipwayError(f"Only {free / 2**30:.1f} GiB are free in {home.root}. Make room, or move SLIPWAY_HOME.")
    return f"{free / 2**30:.0f} GiB free in {home.root}"


def _kernels() -> str:
    missing = [package for package in ("quantize", "serving") if find_spec(f"{package}._kernels") is None]
    if missing:
        return f"not built for {' and '.join(missing)}, which only costs speed; reinstall with a C compiler on PATH"
    return "built"
