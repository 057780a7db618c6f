"""Finds resources with this backend's owner id that none of its stacks holds, as after `pulumi stack rm --force`.

A stack that was exported to another backend looks the same. So only what cannot be in use is removed, unless the user
names it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from fleet.core import Fleet
from stack_state.backends import fingerprint_from_owner_id
from stack_state.site import Site
from stack_state.status import DEPLOYED_STATES, cannot_be_in_use, state_from_events
from submission.errors import SlipwayError
from submission.names import PLATFORM_STACK, canonical_id
from targets import engine_watchdog, s3_prefixes, scratch, shared_resources, stack_resources
from targets.channels import channels_with_member, describe_membership, require_not_member
from targets.host import Leftover
from targets.hosts import host_for
from targets.reporter import SILENT


@dataclass(frozen=True)
class Orphan:
    """The leftovers of one stack that no longer exists."""

    # None for the processes and folders that a killed command has left.
    submission_id: str | None
    items: list[str]
    # If set, the reason why these may still be in use, for example by a stack in another backend.
    doubt: str = ""
    removed: bool = False


def collect(fleet: Fleet, remove: bool = False, named: Collection[str] = ()) -> list[Orphan]:
    """Lists or removes orphans. With `named` it covers only those ids, and removes them even if they may be in use."""
    host, by_stack = host_for(fleet.platform), defaultdict(list)
    try:
        shared = host.updates.locate(fleet.platform, PLATFORM_STACK, fleet.backend_fingerprint)
        for leftover in _select(
            fleet, [*host.cleanup.leftovers(fleet.platform), *shared_resources.leftovers(shared)], named
        ):
            by_stack[leftover.submission_id, leftover.owner_id].append(leftover)
        # Stacks are read after the leftovers. A stack records its claim before it creates anything, so none is missed.
        orphans = [
            _collect_stack(fleet, host.updates.locate(fleet.platform, *key), by_stack[key], remove, bool(named))
            for key in sorted(_without_stack(fleet, set(by_stack)))
        ]
        orphans += _collect_unleased(shared, remove, named)
        return [*filter(None, orphans), *([] if named else _collect_killed_commands(fleet, remove))]
    finally:
        host.cleanup.stop_idle_s3_server(Site.for_platform(fleet.platform))


def remove_unowned(fleet: Fleet, site: Site, force: bool) -> None:
    """Removes the leftovers of one id that has no stack. The caller holds its lock."""
    is_unowned = _without_stack(fleet, {(site.submission_id, site.owner_id)})
    if is_unowned and (force or not _reason_to_keep(fleet, site, has_address=True)):
        stack_resources.remove_stack(site)


def _select(fleet: Fleet, leftovers: list[Leftover], named: Collection[str]) -> list[Leftover]:
    """Selects this backend's leftovers. With `named`, it keeps only those ids, spelled with `-` or `_`."""
    if not named:
        # On Pulumi Cloud an older owner id has no organization, so its resources may be a teammate's.
        return [each for each in leftovers if fingerprint_from_owner_id(each.owner_id) == fleet.backend_fingerprint]
    owned = [each for each in leftovers if fingerprint_from_owner_id(each.owner_id) in fleet.listing.fingerprints]
    respelled = {canonical_id(name) for name in set(named) - {each.submission_id for each in owned}}
    return [each for each in owned if each.submission_id in named or canonical_id(each.submission_id) in respelled]


def _without_stack(fleet: Fleet, keys: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Returns the pairs of submission id and owner id that no stack holds. Stacks of the same name are read first."""
    backend, unreadable = fleet.backend, []
    for all_projects in (False, True):
        if keys:
            stacks = backend.stacks(all_projects)
            ids = {identifier for identifier, _ in keys}
            for state in backend.states(each for each in stacks if all_projects or each in ids).values():
                if isinstance(state, SlipwayError):
                    unreadable.append(state)
                else:
                    keys = keys - {(each.site.submission_id, each.site.owner_id) for each in state.stacks}
    if keys and unreadable:
        raise SlipwayError(f"{unreadable[0]}\nThat stack may own {min(keys)[0]}, so make it readable first.")
    return keys


def _collect_stack(fleet: Fleet, site: Site, leftovers: list[Leftover], remove: bool, is_named: bool) -> Orphan | None:
    has_address = any(leftover.is_address for leftover in leftovers)
    orphan = Orphan(site.submission_id, [leftover.description for leftover in leftovers])
    tables = host_for(site).channels.states(site)
    if remove and is_named:
        require_not_member(site, tables, "collected")
    if names := channels_with_member(tables, site):
        return replace(orphan, doubt=f"it is {describe_membership(names)}")
    if not remove:
        return replace(orphan, doubt=_reason_to_keep(fleet, site, has_address))
    with fleet.locked_workspace(site.submission_id) as workspace:
        # This asks Pulumi itself, under a lock that keeps other commands on this machine from changing the answer.
        state = workspace.state(show_secrets=False)
        if state and any(each.site.owner_id == site.owner_id for each in state.stacks):
            return None
        if not is_named and (doubt := _reason_to_keep(fleet, site, has_address)):
            return replace(orphan, doubt=doubt)
        stack_resources.remove_stack(site)
    return replace(orphan, removed=True)


def _reason_to_keep(fleet: Fleet, site: Site, has_address: bool) -> str:
    events = fleet.journal.stack(site.submission_id, site.owner_id).status_events()
    if fleet.listing.is_updating(site, events):
        return "an update of it may be running"
    if cannot_be_in_use(events):
        return ""
    if (state := state_from_events(events)) in DEPLOYED_STATES:
        return f"it was {state} and never torn down"
    has_artifact = s3_prefixes.has_finished_artifact(site) or shared_resources.holds_finished_artifact(site)
    return "it may have been deployed" if has_address or has_artifact else ""


def _collect_unleased(site: Site, remove: bool, named: Collection[str]) -> Iterator[Orphan]:
    """Yields the engines and artifacts that no lease covers. Each goes by its own name, and only if it is named."""
    for name, description in shared_resources.unleased(site).items():
        if name in named and remove:
            shared_resources.remove_unleased(site, name, SILENT)
            yield Orphan(name, [description], removed=True)
        elif name in named or not named:
            yield Orphan(
                name, [description], "no lease is recorded for it, and `slipway up` of each user restores theirs"
            )


def _collect_killed_commands(fleet: Fleet, remove: bool) -> list[Orphan]:
    plugins = [f"process {plugin.pid} (a Pulumi plugin)" for plugin in engine_watchdog.orphaned_plugins(fleet.home)]
    items = [*plugins, *map(str, scratch.abandoned(fleet.home))]
    if items and remove:
        engine_watchdog.kill_orphaned_plugins(fleet.home)
    return [Orphan(None, items, removed=remove)] if items else []
