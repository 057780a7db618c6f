"""The checks of `slipway doctor` for a cluster and its buckets."""

import secrets
from collections.abc import Callable

from stack_state.site import Site
from submission.errors import SlipwayError
from submission.platform import Platform
from targets.buckets import missing_buckets
from targets.host import Diagnosis, run_diagnosis
from targets.kubernetes.doctor import cluster_checks
from targets.kubernetes.doctor.smoke_test import SmokeTest
from targets.kubernetes.host.updates import locate


def diagnose(platform: Platform) -> list[Diagnosis]:
    return [run_diagnosis("s3", lambda: _buckets(Site.for_platform(platform))), *cluster_checks.diagnose(platform)]


def diagnose_deep(platform: Platform, owner_id: str, log: Callable[[str], None]) -> list[Diagnosis]:
    return SmokeTest(platform, locate(platform, f"slipway-doctor-{secrets.token_hex(2)}", owner_id), log).run()


def _buckets(site: Site) -> str:
    if missing := missing_buckets(site):
        raise SlipwayError(f"There is no bucket {' or '.join(missing)}. Run `slipway platform up`.")
    return f"{' and '.join(site.buckets)} can be read"
