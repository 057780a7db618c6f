"""Previews channels. A merge deploys its submissions first, so a channel's member may be new in the same merge."""

from collections.abc import Mapping

from components.channels.members import member_problems, shared_key, validate_for_platform
from components.planning.api_keys import check_channel_key
from fleet.changes.selection import RemovedChannel, SelectedFile, Selection
from fleet.channels import require_channel_stack
from fleet.core import Fleet
from fleet.preview.result import Effect, FieldChange, Preview, differences
from stack_state.records import SubmissionRecord
from stack_state.snapshot import StackSnapshot
from submission.channel import ChannelSpec
from submission.errors import refuse_if_any


def compare_channel(
    fleet: Fleet,
    result: Preview,
    file: SelectedFile,
    state: StackSnapshot | None,
    members: Mapping[str, SubmissionRecord | None],
) -> None:
    """Fills in `result`. `members` has the records that the members will have by then, where those could be read."""
    spec = file.channel
    assert spec
    before = (state.channel.spec if state and state.channel else None) if result.compared else file.earlier_channel
    before = before and before.with_spellings(spec.traffic)
    result.is_new = before is None
    result.changes = _changes(before, spec)
    result.shares = (before.traffic if before else {}, spec.traffic)
    require_channel_stack(spec.channel, state)
    result.warnings += validate_for_platform(spec, fleet.platform)
    site = fleet.site(spec.channel).model_copy(update={"home": None})
    refuse_if_any(f"The channel {spec.channel}", member_problems(site, members))
    if members:
        check_channel_key(spec.channel, fleet.platform, shared_key(members))
    if result.compared and result.changes:
        moves = before is None or before.traffic != spec.traffic
        text = "a new address" if before is None else "a move of traffic" if moves else "a change of replicas"
        result.effects = [Effect("traffic", f"{text}, after a probe of each member")]


def preview_removal(result: Preview, removed: RemovedChannel, state: StackSnapshot | None) -> None:
    record = state.channel if state else None
    if record and (reason := removed.origin_mismatch(record.origin, record.spec)):
        result.kept = reason
        result.warnings.append(f"The stack is kept: {reason}.")
    elif record or not result.compared:
        result.shares = ((record.spec if record else removed.spec).traffic, {})
        result.effects = [Effect("teardown", "a teardown of the channel's address; its members stay")]


def channels_after(selection: Selection, deployed: Mapping[str, ChannelSpec]) -> dict[str, ChannelSpec]:
    """Returns the channels as they will be when the merge begins to tear submissions down."""
    gone = {each.spec.channel for each in selection.removed_channels}
    written = {file.channel.channel: file.channel for file in selection.channels if file.channel}
    return {name: spec for name, spec in deployed.items() if name not in gone} | written


def _changes(before: ChannelSpec | None, after: ChannelSpec) -> list[FieldChange]:
    def fields(spec: ChannelSpec | None) -> dict[str, object]:
        return spec.model_dump(mode="json", exclude={"channel"}, exclude_none=True) if spec else {}

    return differences(fields(before), fields(after))
