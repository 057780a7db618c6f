"""What the rest of the platform has to say to a submission's update: its channels, its expiry, and the caps."""

import hashlib
from functools import partial
from pathlib import PurePosixPath

import pulumi

from components import api_keys
from components.planning import as_deployed
from components.record import Recorded, read_record
from components.runtime import outputs_if_any
from submission.errors import ExpiredError
from submission.platform import Platform
from submission.sources import is_folder
from submission.spec import Spec
from targets import capacity
from targets.channels import must_be_free
from targets.hosts import host_of
from targets.site import Site


def own_digest(spec: Spec, identifier: str, platform: Platform) -> str:
    """Of what the submission's file says: the same in any clone, and whatever the platform adds."""
    spec, default = as_deployed(spec, identifier, platform), platform.default_reward
    is_platforms = default is not None and spec.reward_repo == default.repo
    added = {"reward_repo", "reward_revision", *(["reward_formatter"] if default and default.formatter else [])}
    text = in_any_clone(spec).model_dump_json(exclude_defaults=True, exclude=added if is_platforms else None)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def in_any_clone(spec: Spec) -> Spec:
    return spec.model_copy(update={key: PurePosixPath(at).name for key, at in spec.sources.items() if is_folder(at)})


def stays_expired(previous: Recorded, spec: Spec, platform: Platform) -> bool:
    """Whether an update from a file with `spec` leaves it without an endpoint."""
    plan = previous.plan
    digests = own_digest(plan.spec, plan.submission_id, plan.platform), own_digest(spec, plan.submission_id, platform)
    return previous.expired and digests[0] == digests[1]


def expired_text(identifier: str) -> str:
    return f"{identifier} has expired, and stays so until its file changes or `slipway redeploy {identifier}` is run."


def must_be_admitted(recorded: Recorded, previous: Recorded | None) -> None:
    site, plan = recorded.site, recorded.plan
    if previous and previous.active:
        _must_suit_its_channels(recorded, previous)
    elif recorded.active and plan.platform.capacity.is_limited:
        capacity.check(site, plan.platform.capacity, plan.spec.developer_uid or "", partial(_developer, site))


def reserve_place(recorded: Recorded, previous: Recorded | None) -> None:
    """Takes one of a capped platform's places. It comes after every refusal, so that a refused update holds none."""
    site, caps = recorded.site, recorded.plan.platform.capacity
    developer = recorded.plan.spec.developer_uid or ""
    if pulumi.runtime.is_dry_run() or not (recorded.active and caps.is_limited):
        return
    if previous and previous.active:
        capacity.register(site, developer)
    else:
        capacity.reserve(site, caps, developer, partial(_developer, site))


def must_not_have_expired(site: Site, spec: Spec, platform: Platform) -> None:
    """Refuses a submission that was destroyed as expired, unless its file has changed since."""
    if own_digest(spec, site.submission_id, platform) in site.journal().expired_as(site.submission_id):
        raise ExpiredError(expired_text(site.submission_id))


def _must_suit_its_channels(recorded: Recorded, previous: Recorded) -> None:
    site, plan = recorded.site, recorded.plan
    is_rekeyed = recorded.api_key != previous.api_key
    changes_mode = plan.serving_class and plan.platform.cluster.mode != previous.plan.platform.cluster.mode
    if recorded.active and not (is_rekeyed or changes_mode):
        return
    tables = host_of(site).tables(site)
    if changes_mode or not recorded.active:
        must_be_free(site, tables, "given another cluster.mode" if recorded.active else "deactivated")
    if is_rekeyed:
        api_keys.check_member_key_change(recorded, tables)


def _developer(site: Site, identifier: str) -> str:
    told = site.model_copy(update={"backend": ""}).journal().status(identifier)
    if told and told.developer_uid:
        return told.developer_uid
    record = outputs_if_any(identifier).get("record")
    return (read_record(record).plan.spec.developer_uid or "") if record else ""
