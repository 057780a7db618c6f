"""Previews of channels. Within one merge submissions come first, so a member may be one that it deploys."""

from collections.abc import Mapping

from components.api_keys import check_channel_key
from components.channels.record import must_be_possible, problems_with, shared_key
from components.record import Recorded
from fleet.channels import must_be_a_channel
from fleet.core import Fleet
from fleet.files import File, RemovedChannel, Selection
from fleet.preview.result import Change, Effect, Preview, differences
from fleet.state import StackState
from submission.channel import ChannelSpec
from submission.errors import refuse


def compare_channel(
    fleet: Fleet, result: Preview, file: File, state: StackState | None, members: Mapping[str, Recorded | None]
) -> None:
    """`members` are the records that they will have by then. One that is left out could not be read."""
    spec = file.channel
    assert spec
    before = (state.channel.spec if state and state.channel else None) if result.compared else file.earlier_channel
    before = before and before.respelled(spec.traffic)
    result.is_new = before is None
    result.changes = _changes(before, spec)
    result.shares = (before.traffic if before else {}, spec.traffic)
    must_be_a_channel(spec.channel, state)
    result.warnings += must_be_possible(spec, fleet.platform)
    site = fleet.site(spec.channel).model_copy(update={"home": None})
    refuse(f"The channel {spec.channel}", problems_with(site, members))
    if members:
        check_channel_key(spec.channel, fleet.platform, shared_key(members))
    if result.compared and result.changes:
        moves = before is None or before.traffic != spec.traffic
        text = "a new address" if before is None else "a move of traffic" if moves else "a change of replicas"
        result.effects = [Effect("traffic", f"{text}, after a probe of each member")]


def preview_removal(result: Preview, removed: RemovedChannel, state: StackState | None) -> None:
    record = state.channel if state else None
    if record and (reason := removed.why_not_of(record.origin, record.spec)):
        result.kept = reason
        result.warnings.append(f"The stack is kept: {reason}.")
    elif record or not result.compared:
        result.shares = ((record.spec if record else removed.spec).traffic, {})
        result.effects = [Effect("teardown", "a teardown of the channel's address; its members stay")]


def channels_after(selection: Selection, deployed: Mapping[str, ChannelSpec]) -> dict[str, ChannelSpec]:
    """As they will be when the teardowns begin."""
    gone = {each.spec.channel for each in selection.removed_channels}
    written = {file.channel.channel: file.channel for file in selection.channels if file.channel}
    return {name: spec for name, spec in deployed.items() if name not in gone} | written


def _changes(before: ChannelSpec | None, after: ChannelSpec) -> list[Change]:
    def fields(spec: ChannelSpec | None) -> dict[str, object]:
        return spec.model_dump(mode="json", exclude={"channel"}, exclude_none=True) if spec else {}

    return differences(fields(before), fields(after))
