"""The resource graph of one channel."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import pulumi
from pulumi import Output, ResourceOptions

from components.channels import providers
from components.channels.members import (
    check_against_rollbacks,
    member_problems,
    platform_warnings,
    require_no_promotion,
    resolve_members,
    shared_key,
)
from components.dynamic import declare, wait_for
from components.planning import api_keys
from components.providers import shared
from components.runtime import log, new_owner_id, read_stack_outputs, read_stack_outputs_if_any, without_traceback
from stack_state.records import CHANNEL_RECORD, ChannelRecord, SubmissionRecord, path_in_git
from submission.channel import ChannelSpec, Shares
from submission.errors import RefusedError, refuse_if_any
from submission.platform import PLATFORM_VARIABLE, Platform
from submission.reading import read_channel, read_platform
from targets import engine_watchdog
from targets.channels import ChannelState, RoutingTable, confirmed, route_member, routing_table
from targets.hosts import host_for
from targets.live_channel import SupersededError
from targets.shared_resources import require_room_for_replicas

_Outputs = dict[str, Any]


@dataclass(frozen=True)
class ChannelArgs:
    # The channel file. Without one, the stack's last record is deployed again, with `traffic` as its shares if given.
    file: Path | None
    platform: Path | None = None
    traffic: Shares | None = None
    # Confirms shares that a rollback has left.
    undo_rollback: bool = False
    # Given by a promotion or a rollback, whose change of the live state this update records: that state's version,
    # and the shares that are to be refused from now on.
    version: int | None = None
    rolled_back: list[Shares] | None = None
    # Default: SLIPWAY_API_KEY. A channel has no key of its own, so this must be its members' key.
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    @without_traceback()
    def from_config(cls, config: pulumi.Config) -> "ChannelArgs":
        file, shares = config.get("channel"), config.get("channelShares")
        if config.get("submission"):
            raise RefusedError("The stack's config names both a channel and a submission. Remove one of them.")
        platform = config.get("platform") or os.environ.get(PLATFORM_VARIABLE)
        return cls(
            Path(file) if file else None,
            Path(platform) if platform else None,
            api_key=pulumi.runtime.get_config(config.full_key("apiKey")),
            **json.loads(shares or "{}"),
        )


class Channel(pulumi.ComponentResource):
    """One address over submissions of the same project. No output changes until the whole update has succeeded."""

    url: Output[str]
    outputs: dict[str, Output[Any]]

    @without_traceback()
    def __init__(self, name: str, args: ChannelArgs, opts: ResourceOptions | None = None) -> None:
        engine_watchdog.start_watchdog()
        platform, last_outputs = read_platform(args.platform), read_stack_outputs(name)
        read_outputs = cache(read_stack_outputs_if_any)
        record = _next_record(name, args, platform, last_outputs, read_outputs)
        spec, site = record.spec, record.site
        live = host_for(site).channels.router(site).read() if last_outputs or not pulumi.runtime.is_dry_run() else None
        record = record.model_copy(update={"rolled_back": _check_against_live(record, args, live)})
        for warning in platform_warnings(spec, platform):
            log("warning", warning)
        found = {member: read_outputs(member) for member in spec.traffic}
        members = {
            key: SubmissionRecord.read(outputs["record"]) for key, outputs in found.items() if outputs.get("record")
        }
        refuse_if_any(f"The channel {name}", member_problems(site, {member: members.get(member) for member in found}))
        if spec.replicas and "cluster" not in platform.unused_sections:
            plans = [(each.site, each.plan) for each in members.values()]
            require_room_for_replicas(plans, spec.replicas.effective_max, platform.capacity.gpus)
        routed = {
            member: route_member(members[member].plan.platform, members[member].site.owner_id, share)
            for member, share in spec.traffic.items()
        }
        table = routing_table(spec, platform, routed).model_copy(update={"rolled_back": record.rolled_back})
        _require_same_url(record, table, last_outputs.get("url"))
        if last_outputs or not pulumi.runtime.is_dry_run():
            host_for(site).channels.validate(site, table)
        key = shared_key(members)
        if args.file:
            api_keys.check_channel_key(name, platform, key, args.api_key)
        elif key is None and not _has_open_member(last_outputs, read_outputs):
            # A change of shares is refused only if it would take the key away from a channel that had one.
            api_keys.check_open_channel(name, platform)

        super().__init__("slipway:index:Channel", name, None, opts)
        claim = declare(shared.ClaimProvider, f"{name}-claim", site, {}, ResourceOptions(parent=self))
        inputs = {
            "table": table.model_dump_json(),
            "version": live.version if live else None,
            "has_drifted": True if live and (live.promotion or live.table != table) else None,
            "api_key": Output.secret(key) if key else None,
            "timeout": platform.gate.timeout,
        }
        options = ResourceOptions(parent=self, depends_on=[claim])
        traffic = declare(providers.TrafficProvider, f"{name}-traffic", site, inputs, options)
        values = spec.model_dump(mode="json") | {"url": traffic.result["url"]}
        options = ResourceOptions(parent=self, depends_on=[claim, traffic])
        shares = declare(providers.ChannelRecordProvider, f"{name}-shares", site, values, options)
        values[CHANNEL_RECORD] = record.model_dump_json()
        self.outputs = {key: wait_for(shares.id, value) for key, value in values.items()}
        self.url = self.outputs["url"]
        self.register_outputs(self.outputs)


def _check_against_live(record: ChannelRecord, args: ChannelArgs, live: ChannelState | None) -> tuple[Shares, ...]:
    """Refuses to undo what another command does or did, and returns the shares that stay refused."""
    if live and args.version is not None and live.version > args.version:
        raise SupersededError(live.channel)
    require_no_promotion(live)
    rolled_back = (live or record).rolled_back if args.rolled_back is None else args.rolled_back
    if not args.undo_rollback:
        check_against_rollbacks(record.spec, rolled_back)
    return confirmed(rolled_back, record.spec.traffic)


def _has_open_member(last_outputs: _Outputs, read_outputs: Callable[[str], _Outputs]) -> bool:
    members = ChannelRecord.read(last_outputs[CHANNEL_RECORD]).spec.traffic
    records = (read_outputs(member).get("record") for member in members)
    return any(SubmissionRecord.read(record).api_key is None for record in records if record)


def _next_record(
    name: str, args: ChannelArgs, platform: Platform, last_outputs: _Outputs, read_outputs: Callable[[str], _Outputs]
) -> ChannelRecord:
    if last_outputs and CHANNEL_RECORD not in last_outputs:
        raise RefusedError(f"The stack {name} is not a channel's, and a channel would replace it. Choose another name.")
    previous = ChannelRecord.read(last_outputs[CHANNEL_RECORD]) if last_outputs else None
    owner_id = previous.site.owner_id if previous else new_owner_id(platform, name)
    site = host_for(platform).updates.locate(platform, name, owner_id)
    if previous:
        site.require_same_location(previous.site)
    if args.file:
        spec, origin = read_channel(args.file), path_in_git(args.file)
        if spec.channel != name:
            raise RefusedError(f"The file's channel is {spec.channel}, but the stack is {name}. The two must match.")
        file = str(args.file.absolute()) if site.home else None
    elif previous:
        spec = ChannelSpec.model_validate(dict(previous.spec) | ({"traffic": args.traffic} if args.traffic else {}))
        origin, file = previous.origin, previous.file
    else:
        raise RefusedError(f"The channel {name} has never been deployed, so it has no record to deploy from.")
    spec = resolve_members(spec, site, lambda member: bool(read_outputs(member).get("record")))
    record = ChannelRecord(spec=spec, site=site, origin=origin, file=file)
    if previous is None:
        return record
    return record.model_copy(update={"before": previous.rollback_shares(spec), "rolled_back": previous.rolled_back})


def _require_same_url(record: ChannelRecord, table: RoutingTable, url: str | None) -> None:
    if url and (new := host_for(record.site).channels.url(record.site, table)) and new != url:
        raise RefusedError(
            f"The address of the channel {table.channel} never changes, but these settings would move it from {url} to "
            f"{new}. Keep route.host and route.scheme, or destroy the channel first."
        )
