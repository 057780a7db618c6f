"""What a channel's stack remembers, and the rules on who may be a member."""

from collections.abc import Callable, Mapping

from components.record import Recorded
from submission.base_model import Model
from submission.channel import Bounds, ChannelSpec, Shares
from submission.errors import RefusedError, refuse
from submission.names import canonical_id
from submission.platform import Platform
from submission.settings.serving import API_KEY_VARIABLE
from submission.stored import restore
from targets.channels import Member, Table
from targets.kubernetes.platform_key import PLACEHOLDER, looks_generated
from targets.site import Site

_FORMAT = 1


class ChannelRecord(Model):
    format: int = _FORMAT
    spec: ChannelSpec
    # The shares before the last change, which `slipway rollback` restores.
    before: Shares | None = None
    site: Site
    # Its file: as a path in its git repository and, on the local target, on this machine.
    origin: str | None = None
    file: str | None = None

    @classmethod
    def read(cls, text: str) -> "ChannelRecord":
        record = restore(cls, text)
        if record.format > _FORMAT:
            raise RefusedError(f"{record.site.submission_id} was last changed by a later Slipway. Upgrade this one.")
        return record


def must_be_possible(spec: ChannelSpec, platform: Platform) -> list[str]:
    """Returns the warnings."""
    refuse(f"The channel {spec.channel}", platform.objections_to_channels())
    if spec.replicas and "cluster" in platform.unused_sections:
        return ["replicas has no effect on this machine, where each submission is one process."]
    return []


def resolve_members(spec: ChannelSpec, site: Site, is_deployed: Callable[[str], bool]) -> ChannelSpec:
    """Returns the spec with each member under its stack's own id, however the file spells it."""
    missing = {canonical_id(name) for name in spec.traffic if not is_deployed(name)}
    # A program cannot list the stacks, but the journal knows every id that was ever deployed.
    spellings = [name for name in site.journal().ids() if canonical_id(name) in missing] if missing else []
    return spec.respelled(list(filter(is_deployed, spellings)))


def problems_with(site: Site, members: Mapping[str, Recorded | None]) -> list[str]:
    """`members` are their stacks' records."""
    problems, keys = [], {}
    for name, record in members.items():
        if record is None:
            problems.append(f"{name} is not a deployed submission: only one that has passed its check can be a member")
        elif not record.active:
            problems.append(f"{name} is inactive: `slipway redeploy {name}` starts it")
        elif not site.shares_a_place_with(record.site):
            problems.append(f"{name} is deployed in another home, cluster or namespace")
        elif record.plan.platform.cluster.mode == "knative" and record.plan.serving_class:
            problems.append(f"{name} was deployed with cluster.mode: knative")
        else:
            keys[name] = record.api_key
    # In a preview, a new member's placeholder stands for the platform's key, which the others may have already.
    generated = next((key for key in keys.values() if looks_generated(key) and key != PLACEHOLDER), PLACEHOLDER)
    keys = {name: generated if key == PLACEHOLDER else key for name, key in keys.items()}
    if len(set(keys.values())) > 1:
        groups = ([name for name in keys if keys[name] == key] for key in dict.fromkeys(keys.values()))
        told = [f"{' and '.join(names)}: {'a key' if keys[names[0]] else 'no key'}" for names in groups]
        problems.append(
            f"its members must share one API key, but they differ ({'; '.join(told)}). "
            f"Run `slipway up` on them with the same {API_KEY_VARIABLE}"
        )
    return problems


def shared_key(members: Mapping[str, Recorded | None]) -> str | None:
    """Returns the key of members in which `problems_with` has found no fault."""
    keys = [record.api_key for record in members.values() if record]
    return next((key for key in keys if key != PLACEHOLDER), PLACEHOLDER)


def table_of(spec: ChannelSpec, platform: Platform, members: Mapping[str, Recorded]) -> Table:
    def member(record: Recorded, share: int) -> Member:
        own = record.plan.platform.cluster.replicas
        return Member(share=share, backend=record.site.backend, own=Bounds(min=own.at_start, max=own.at_most))

    on_a_cluster = "route" not in platform.unused_sections
    return Table(
        channel=spec.channel,
        members={name: member(members[name], share) for name, share in spec.traffic.items()},
        replicas=spec.replicas if on_a_cluster else None,
        route=platform.route if on_a_cluster else None,
    )
