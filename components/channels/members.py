"""The rules on a channel's members, and on when its shares may change."""

from collections.abc import Callable, Iterable, Mapping

from stack_state.journal import Journal
from stack_state.records import SubmissionRecord
from stack_state.site import Site
from submission.channel import ChannelSpec, Shares, format_shares, without_zeros
from submission.errors import RefusedError
from submission.names import canonical_id
from submission.platform import Platform
from submission.settings.serving import API_KEY_VARIABLE
from targets.channels import ChannelState
from targets.kubernetes.platform.platform_key import PLACEHOLDER, looks_generated


def platform_warnings(spec: ChannelSpec, platform: Platform) -> list[str]:
    if spec.replicas and "cluster" in platform.unused_sections:
        return ["replicas has no effect on this machine, where each submission is one process."]
    return []


def resolve_members(spec: ChannelSpec, site: Site, is_deployed: Callable[[str], bool]) -> ChannelSpec:
    """Returns the spec with each member under its stack's own id, however the file spells it."""
    missing = {canonical_id(name) for name in spec.traffic if not is_deployed(name)}
    # A program cannot list the stacks, but the journal knows every id that was ever deployed.
    spellings = [name for name in Journal.at(site).ids() if canonical_id(name) in missing] if missing else []
    return spec.with_spellings(list(filter(is_deployed, spellings)))


def member_problems(site: Site, members: Mapping[str, SubmissionRecord | None]) -> list[str]:
    """Lists the reasons why these submissions cannot be members. One that is not deployed has the record None."""
    problems, keys = [], {}
    for name, record in members.items():
        if record is None:
            problems.append(f"{name} is not a deployed submission: only one that has passed its check can be a member")
        elif not record.active:
            problems.append(f"{name} is inactive: `slipway redeploy {name}` starts it")
        elif not site.is_colocated_with(record.site):
            problems.append(f"{name} is deployed in another home, cluster or namespace")
        else:
            keys[name] = record.api_key
    # In a preview, a new member's placeholder stands for the platform's key, which the others may have already.
    generated = next((key for key in keys.values() if looks_generated(key) and key != PLACEHOLDER), PLACEHOLDER)
    keys = {name: generated if key == PLACEHOLDER else key for name, key in keys.items()}
    if len(set(keys.values())) > 1:
        groups = ([name for name in keys if keys[name] == key] for key in dict.fromkeys(keys.values()))
        details = [f"{' and '.join(names)}: {'a key' if keys[names[0]] else 'no key'}" for names in groups]
        problems.append(
            f"its members must share one API key, but they differ ({'; '.join(details)}). "
            f"Run `slipway up` on them with the same {API_KEY_VARIABLE}"
        )
    return problems


def shared_key(members: Mapping[str, SubmissionRecord | None]) -> str | None:
    """Returns the API key of members that `member_problems` has accepted."""
    keys = [record.api_key for record in members.values() if record]
    return next((key for key in keys if key != PLACEHOLDER), PLACEHOLDER)


def check_against_rollbacks(spec: ChannelSpec, rolled_back: Iterable[Shares]) -> None:
    if without_zeros(spec.traffic) in rolled_back:
        raise RefusedError(
            f"The channel {spec.channel} was rolled back from {format_shares(without_zeros(spec.traffic))}, and its "
            "file has exactly those shares. Pull or commit the file that the rollback wrote. To deploy them all the "
            f"same, run `slipway up {spec.channel} --undo-rollback`."
        )


def require_no_promotion(live: ChannelState | None) -> None:
    if live and live.promotion and live.promotion.is_running:
        raise RefusedError(
            f"{live.promotion.member} is being promoted in the channel {live.channel}. Wait for that, or stop it with "
            f"`slipway rollback {live.channel}`."
        )
