"""Chooses an endpoint's API key, and decides when it may have none, which makes it "open".

A stack keeps its key until it is given another. On loopback a key is optional. On a cluster a new endpoint gets the
platform's key, unless the platform file lists it under `cluster.open_endpoints`.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

from stack_state.records import SubmissionRecord
from stack_state.site import Site
from submission.errors import RefusedError, SlipwayError
from submission.platform import Platform
from submission.settings.serving import API_KEY_VARIABLE
from targets.channels import RoutingTable, channels_with_member, describe_membership
from targets.hosts import host_for
from targets.kubernetes.client.api import ApiError, if_permitted
from targets.kubernetes.client.connection import connect
from targets.kubernetes.client.ownership import is_reserved
from targets.kubernetes.naming import Owner
from targets.kubernetes.platform import platform_key

# A preview neither generates the platform's key nor needs to read it. `render` asks no cluster at all.
KeyMode = Literal["deploy", "preview", "offline"]

NO_KEY = "none"
_WITH_PLATFORM_KEY = f'{API_KEY_VARIABLE}="$(slipway platform key)" slipway up'


def given_key(configured: str | None = None) -> str | None:
    """Returns the key from the config or the arguments, or else from the environment. It may be `NO_KEY`."""
    key = configured or os.environ.get(API_KEY_VARIABLE) or None
    if key and not key.strip():
        raise RefusedError(f"The API key is blank, which would protect nothing. Correct {API_KEY_VARIABLE} or apiKey.")
    return key


def choose_key(
    configured: str | None,
    platform: Platform,
    site: Site,
    previous: SubmissionRecord | None,
    *,
    active: bool = True,
    mode: KeyMode = "deploy",
) -> str | None:
    """Returns the key of an update from a file or a spec. `previous` is the record of the last good update."""
    given, kept = given_key(configured), previous.api_key if previous else None
    if not _requires_key(site):
        return None if given == NO_KEY else given or kept
    if given and given != NO_KEY:
        if mode != "offline" and _replacement_key(given, site, mode):
            raise RefusedError(
                f"The API key given for {site.submission_id} is one that the platform has rotated out. "
                f"Unset {API_KEY_VARIABLE} and apiKey, or give the key that `slipway platform key` prints."
            )
        return given
    kept = kept if kept and kept.strip() else None  # a predictor treats a blank key as no key
    if kept and not given:
        return _replacement_key(kept, site, mode) or kept
    if platform.cluster.is_open(site.submission_id):
        return None
    if previous and not kept and _is_open_by_old_default(previous):
        if active and platform.route.host:
            raise _open_endpoint_error(site.submission_id, previous.active)
        return None
    if given:
        raise RefusedError(
            f"The API key given for {site.submission_id} is `{NO_KEY}`, but an endpoint on this cluster needs a key. "
            f"Unset {API_KEY_VARIABLE} and apiKey, or {_how_to_open(site.submission_id)}."
        )
    return platform_key.ensure(connect(site)).value if mode == "deploy" else _key_for_preview(site, mode)


def check_redeploy(previous: SubmissionRecord, current: Platform | None) -> None:
    """Refuses to start an inactive stack's endpoint from a record that has no key, or a retired one.

    `current` is today's platform file, where the command was given one. Without it the record's settings decide.
    """
    site, deployed = previous.site, previous.plan.platform
    name = site.submission_id
    if not previous.api_key and given_key() not in (None, NO_KEY):
        raise RefusedError(
            f"{API_KEY_VARIABLE} is set, but {name} has no key in its record and would come back open. "
            "Run `slipway up` on its file, which records the key, and then redeploy it. Or unset the variable."
        )
    if not _requires_key(site):
        return
    if previous.api_key:
        if _replacement_key(previous.api_key, site, "deploy"):
            raise RefusedError(
                f"{name} would come back with an API key that the platform has rotated out. "
                "Run `slipway up` on its file, which records the new key, and then redeploy it."
            )
    elif not (current or deployed).cluster.is_open(name) and (
        deployed.route.host or not _is_open_by_old_default(previous)
    ):
        raise _open_endpoint_error(name, is_serving=False)


def check_finished_plan(record: SubmissionRecord) -> None:
    """Refuses an open endpoint in a program that supplies its own record, and so has no earlier one to compare."""
    site, platform = record.site, record.plan.platform
    if record.plan.key_fingerprint or not record.active or _may_be_open(platform, site.submission_id):
        return
    if platform.route.host or not is_reserved(connect(site), Owner.from_site(site)):
        raise RefusedError(
            f"The record of {site.submission_id} has no API key, but an endpoint on this cluster needs one. "
            f"Give SubmissionArgs a spec or a file in place of the record, or {_how_to_open(site.submission_id)}."
        )


def check_member_key_change(record: SubmissionRecord, tables: Iterable[RoutingTable]) -> None:
    """Refuses a new key that would split a channel's members, or leave a channel open.

    Members may move to the platform's key one by one, since they all end up with the same one.
    """
    site, platform = record.site, record.plan.platform
    if _requires_key(site) and platform_key.looks_generated(record.api_key):
        return
    own = [table for table in tables if table.has_member(site.submission_id, site.owner_id)]
    if names := channels_with_member([table for table in own if len(table.members) > 1], site):
        raise RefusedError(
            f"{site.submission_id} cannot get another API key: it is {describe_membership(names)}, "
            "whose members share one. Leave it as the channel's only member first."
        )
    if not record.api_key and (names := sorted(t.channel for t in own if not _may_be_open(platform, t.channel))):
        raise RefusedError(
            f"{site.submission_id} cannot give up its API key: it is {describe_membership(names)}, "
            f"which would then be open. Take it out of the channel, or {_how_to_open(names[0])}."
        )


def check_channel_key(name: str, platform: Platform, shared: str | None, configured: str | None = None) -> None:
    """Refuses a key other than the members'. A channel has none of its own, since its members enforce theirs."""
    given = given_key(configured)
    if given and (None if given == NO_KEY else given) != shared:
        found = "have no key" if shared is None else "require a key" if given == NO_KEY else "require another key"
        raise RefusedError(
            f"The channel {name} cannot take the API key that was given: its members check the key, and they {found}. "
            f"Run `slipway up` on the members with that key first, or unset {API_KEY_VARIABLE} and apiKey."
        )
    if shared is None:
        check_open_channel(name, platform)


def check_open_channel(name: str, platform: Platform) -> None:
    """Refuses a channel whose members have no key, unless it may be open."""
    if not _may_be_open(platform, name):
        raise RefusedError(
            f"The channel {name} would be open to anyone who can reach it, since its members have no API key. "
            f"Either give them the platform's key (`{_WITH_PLATFORM_KEY} FILE...`), or {_how_to_open(name)}."
        )


def _requires_key(settings: Platform | Site) -> bool:
    return host_for(settings).updates.REQUIRES_API_KEY


def _may_be_open(platform: Platform, name: str) -> bool:
    return not _requires_key(platform) or platform.cluster.is_open(name)


def _is_open_by_old_default(previous: SubmissionRecord) -> bool:
    """Returns True if a stack has no key because of an earlier release's default, and not by the operator's choice."""
    return not previous.plan.platform.cluster.is_open(previous.site.submission_id)


def _replacement_key(key: str, site: Site, mode: KeyMode) -> str | None:
    """Returns the platform's current key if a rotation has retired `key`, and otherwise None."""
    if not platform_key.looks_generated(key):
        return None
    current = None
    with if_permitted() if mode == "deploy" else suppress(SlipwayError):
        current = platform_key.read(connect(site))
    return current.value if current and current.has_replaced(key) else None


def _key_for_preview(site: Site, mode: KeyMode) -> str:
    current = None
    if mode == "preview":
        with suppress(ApiError):
            current = platform_key.read(connect(site))
    return current.value if current else platform_key.PLACEHOLDER


def _open_endpoint_error(name: str, is_serving: bool) -> RefusedError:
    found = "is published with no API key, and keeps serving" if is_serving else "would start with no API key"
    then = ", which its clients must send from then on" if is_serving else " before you redeploy it"
    return RefusedError(
        f"{name} {found}. Either give it the platform's key (`{_WITH_PLATFORM_KEY} FILE`){then}, "
        f"or {_how_to_open(name)}."
    )


def _how_to_open(name: str) -> str:
    return f"declare it open in the platform file (`cluster: {{open_endpoints: [{name}]}}`)"
