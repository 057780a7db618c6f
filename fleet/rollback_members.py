"""Finds the members that a channel's rollback restores."""

from components.channels.members import member_problems, shared_key
from components.planning.api_keys import check_open_channel
from components.progress import Message
from fleet.automation.workspace import Listener
from fleet.channels import member_records
from fleet.core import Fleet
from stack_state.records import ChannelRecord
from stack_state.site import Site
from submission.channel import Shares, format_shares, scaled_to_total, without_zeros
from submission.errors import RefusedError, refuse_if_any
from targets.channels import ChannelState, Members, route_member, shares_of, with_shares


def members_to_restore(fleet: Fleet, record: ChannelRecord, live: ChannelState, listener: Listener) -> Members:
    """Returns the members before the last change. The share of any that is gone goes to the rest."""
    earlier = live.promotion.original if live.promotion else live.previous
    if not (shares := shares_of(earlier) or record.before):
        raise RefusedError(f"{live.channel} has only ever had the shares {format_shares(live.shares)}.")
    members = _returning_members(fleet, record.site, live, shares) | live.members
    if gone := " and ".join(name for name in shares if name not in members):
        shares = {name: share for name, share in shares.items() if name in members}
        if not without_zeros(shares):
            raise RefusedError(
                f"A rollback of {live.channel} needs {gone}, which is no longer deployed and active. Bring it back "
                "with `slipway redeploy` or `slipway up`, or give the channel another member."
            )
        listener(Message(kind="warning", text=f"The share of {gone}, which is gone, goes to the other members."))
        shares = scaled_to_total(shares)
    return with_shares(members, shares)


def _returning_members(fleet: Fleet, site: Site, live: ChannelState, shares: Shares) -> Members:
    """Returns the former members that can serve again. It refuses any whose API key no longer fits the channel."""
    if not (absent := sorted(shares.keys() - live.members.keys())):
        return {}
    # One current member, if possible one that stays, shows which key the channel has.
    current = min(live.members, key=lambda name: name not in shares)
    records = member_records(fleet, [*absent, current])
    keyed = records.pop(current)
    returning = {name: each for name, each in records.items() if each and not member_problems(site, {name: each})}
    staying = {current: keyed} if keyed and current in shares else {}
    refuse_if_any(f"The channel {live.channel}", member_problems(site, staying | returning))
    if returning and shared_key(returning) is None and keyed and keyed.api_key:
        check_open_channel(live.channel, fleet.platform)
    return {name: route_member(each.plan.platform, each.site.owner_id, 0) for name, each in returning.items()}
