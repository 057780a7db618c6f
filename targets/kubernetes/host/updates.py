"""Checks that a cluster and the user's Pulumi login are ready for an update."""

import os
from contextlib import suppress
from pathlib import Path

from stack_state.backends import PASSPHRASE, PASSPHRASE_FILE, has_organizations
from stack_state.home import Home
from stack_state.site import Site
from storage.store import Store
from submission.errors import RefusedError, SlipwayError
from submission.plan import Plan
from submission.platform import Platform
from submission.spec import Role
from targets.buckets import open_bucket
from targets.kubernetes.client import ownership
from targets.kubernetes.client.connection import connect, platform_api, read_cluster_uid
from targets.kubernetes.doctor import prerequisites
from targets.kubernetes.manifests import endpoint, engine, scaling
from targets.kubernetes.naming import Owner
from targets.kubernetes.rollout import channel_replicas, revisions

# An update may run on another machine, and this is longer than any build.
MAX_SILENCE_SECONDS = 6 * 3600
REQUIRES_API_KEY = True

validate = prerequisites.validate_update


def default_backend(home: Home) -> str:
    raise RefusedError(
        "A cluster's state needs a backend that your team shares. "
        "Set `backend` in the platform file (such as s3://bucket/state), or run `pulumi login`."
    )


def pulumi_environment(platform: Platform, home: Home, backend: str) -> dict[str, str]:
    file = os.environ.get(PASSPHRASE_FILE)
    has_passphrase = PASSPHRASE in os.environ or (file and not file.startswith(f"{home.root}/secrets/"))
    default_provider = "default" if has_organizations(backend) else "passphrase"
    if (platform.secrets_provider or default_provider) == "passphrase" and not has_passphrase:
        raise RefusedError(
            "A cluster's state needs a secrets provider that your team shares. "
            f"Set `secrets_provider` in the platform file (such as awskms://alias/slipway), or {PASSPHRASE}."
        )
    return {}


def locate(platform: Platform, submission_id: str, owner_id: str) -> Site:
    return Site.for_stack(platform, submission_id, owner_id, read_cluster_uid(platform_api(platform)))


def is_claimed(site: Site) -> bool:
    return ownership.is_reserved(connect(site), Owner.from_site(site))


def describe_cost(site: Site, plan: Plan, previous: Plan | None) -> str | None:
    if previous is None or previous.revision == plan.revision:
        return None
    with suppress(SlipwayError):
        plan = scaling.with_bounds(plan, channel_replicas.replica_bounds(connect(site), Owner.from_site(site)))
    replicas, serving = plan.platform.cluster.replicas, None
    if replicas.effective_max > replicas.initial_count:
        with suppress(SlipwayError):
            api = connect(site)
            serving = revisions.most_ready_replicas(api, revisions.weight_holders(api, site, plan.revision))
    old = (
        engine.inference_service(previous)
        if previous.engine
        else endpoint.inference_service(Owner.from_site(site), previous)
    )
    return scaling.describe_cost(plan, [old], serving)


def local_folders(site: Site) -> list[Path]:
    return []


def baseline_store(site: Site) -> Store:
    # This is outside the journal's prefix, where a lifecycle rule deletes old objects.
    return open_bucket(site, site.models_bucket, "_baselines/")


def prepare_bucket(site: Site, role: Role) -> None:
    """Does nothing, since the platform stack creates the buckets."""
