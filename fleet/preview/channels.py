"""Previews channels. A merge deploys its submissions first, so a channel's member may be new in the same merge."""

from collections.abc import Mapping

from components.channels.members import check_against_rollbacks, member_problems, platform_warnings, shared_key
from components.planning.api_keys import check_channel_key
from fleet.channels import require_channel_stack
from fleet.core import Fleet
from fleet.preview.result import Effect, Preview, differences
from stack_state.records import ChannelRecord, SubmissionRecord
from stack_state.snapshot import StackSnapshot
from submission.channel import ChannelSpec
from submission.errors import refuse_if_any


def compare_channel(
    fleet: Fleet,
    result: Preview,
    spec: ChannelSpec,
    earlier: ChannelSpec | None,
    state: StackSnapshot | None,
    members: Mapping[str, SubmissionRecord | None],
) -> None:
    """Fills in `result`. `earlier` is the spec in git, and `members` has the members' records after the merge."""
    before = (state.channel.spec if state and state.channel else None) if result.compared else earlier
    before = before and before.with_spellings(spec.traffic)
    result.is_new = before is None
    result.changes = differences(_fields(before), _fields(spec))
    result.shares = (before.traffic if before else {}, spec.traffic)
    require_channel_stack(spec.channel, state)
    check_against_rollbacks(spec, state.channel.rolled_back if state and state.channel else ())
    result.warnings += platform_warnings(spec, fleet.platform)
    site = fleet.site(spec.channel).model_copy(update={"home": None})
    refuse_if_any(f"The channel {spec.channel}", member_problems(site, members))
    if members:
        check_channel_key(spec.channel, fleet.platform, shared_key(members))
    if result.compared and result.changes:
        moves = before is None or before.traffic != spec.traffic
        text = "a new address" if before is None else "a move of traffic" if moves else "a change of settings"
        result.effects = [Effect("traffic", f"{text}, after a probe of each member that gains traffic")]


def rollback_warning(deployed: ChannelRecord, spec: ChannelSpec, submission_id: str) -> str | None:
    """Returns a warning if, once `spec` is deployed, a rollback would restore the submission."""
    restored = deployed.rollback_shares(spec.with_spellings(deployed.spec.traffic)) or {}
    if submission_id not in restored:
        return None
    return (
        f"A rollback of {spec.channel} would restore it, so it is kept until {spec.rollback_window} after it leaves "
        "that channel. The first `prune` after that tears it down."
    )


def _fields(spec: ChannelSpec | None) -> dict[str, object]:
    return spec.model_dump(mode="json", exclude={"channel"}, exclude_none=True) if spec else {}
