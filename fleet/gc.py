"""What carries this backend's mark and belongs to none of its stacks, as after `pulumi stack rm --force`.

That no stack here holds it proves too little: a stack that was exported to another backend leaves the same picture. So
only what cannot be in use is removed, unless someone names it.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from fleet.core import Fleet
from fleet.status import cannot_be_in_use
from storage.journal import CHECKED, of_backend, retell
from submission.errors import SlipwayError
from submission.names import canonical_id
from targets import engine_watch, ownership, scratch, stack
from targets.backend import backend_of
from targets.channels import membership, must_be_free, names_holding
from targets.host import Leftover
from targets.hosts import host_of
from targets.site import Site


@dataclass(frozen=True)
class Orphan:
    # None for what a killed command has left, which is no submission's.
    submission_id: str | None
    items: list[str]
    # Why it may belong to a stack elsewhere. Empty where it cannot.
    doubt: str = ""
    removed: bool = False


def collect(fleet: Fleet, remove: bool = False, named: Collection[str] = ()) -> list[Orphan]:
    """With `named`, only those submissions, and they are removed on the caller's word."""
    host, made = host_of(fleet.platform), defaultdict(list)
    try:
        for leftover in _select(fleet, host.leftovers(fleet.platform), named):
            made[leftover.submission_id, leftover.backend].append(leftover)
        # The stacks are read second: one that has made something by now has recorded its claim before.
        orphans = [
            _collect(fleet, host.locate(fleet.platform, *key), made[key], remove, bool(named))
            for key in sorted(_unheld(fleet, set(made)))
        ]
        return [*filter(None, orphans), *([] if named else _of_killed_commands(fleet, remove))]
    finally:
        host.rest(Site.shared(fleet.platform))


def remove_unowned(fleet: Fleet, site: Site, on_my_word: bool) -> None:
    """For a caller who holds the id's lock."""
    if _unheld(fleet, {(site.submission_id, site.backend)}) and (on_my_word or not _doubt(fleet, site, True)):
        stack.remove_stack(site)


def _select(fleet: Fleet, leftovers: list[Leftover], named: Collection[str]) -> list[Leftover]:
    """Those of this backend, and of the named ids in either spelling."""
    if not named:
        # An older mark of Pulumi Cloud has no organization, so what carries it may be a teammate's.
        return [each for each in leftovers if backend_of(each.backend) == fleet.fingerprint]
    ours = [each for each in leftovers if backend_of(each.backend) in fleet.fingerprints]
    respelled = {canonical_id(name) for name in set(named) - {each.submission_id for each in ours}}
    return [each for each in ours if each.submission_id in named or canonical_id(each.submission_id) in respelled]


def _unheld(fleet: Fleet, keys: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Of these ids and marks, those that no stack of any project holds. The likeliest holders are read first."""
    backend, unreadable = fleet.backend, []
    for everywhere in (False, True):
        if keys:
            stacks = backend.stacks(everywhere)
            ids = {identifier for identifier, _ in keys}
            for state in backend.states(each for each in stacks if everywhere or each in ids).values():
                if isinstance(state, SlipwayError):
                    unreadable.append(state)
                else:
                    keys = keys - {(each.site.submission_id, each.site.backend) for each in state.holdings}
    if keys and unreadable:
        raise SlipwayError(f"{unreadable[0]}\nUntil it can be, nothing shows that it does not own {min(keys)[0]}.")
    return keys


def _collect(fleet: Fleet, site: Site, leftovers: list[Leftover], remove: bool, is_named: bool) -> Orphan | None:
    has_address = any(leftover.is_address for leftover in leftovers)
    orphan = Orphan(site.submission_id, [leftover.description for leftover in leftovers])
    tables = host_of(site).tables(site)
    if remove and is_named:
        must_be_free(site, tables, "collected")
    if names := names_holding(tables, site.submission_id, site.backend):
        return replace(orphan, doubt=f"it is {membership(names)}")
    if not remove:
        return replace(orphan, doubt=_doubt(fleet, site, has_address))
    with fleet.exclusive(site.submission_id) as workspace:
        # Pulumi's own word, and no command on this machine can change it now.
        state = workspace.state(show_secrets=False)
        if state and any(holding.site.backend == site.backend for holding in state.holdings):
            return None
        if not is_named and (doubt := _doubt(fleet, site, has_address)):
            return replace(orphan, doubt=doubt)
        stack.remove_stack(site)
    return replace(orphan, removed=True)


def _doubt(fleet: Fleet, site: Site, has_address: bool) -> str:
    events = of_backend(fleet.journal.latest(site.submission_id), site.backend)
    if fleet.listing.is_at_work(site, events):
        return "an update of it may be running"
    if cannot_be_in_use(events):
        return ""
    if (told := retell(site.submission_id, events)) and told.state in CHECKED:
        return f"it was {told.state} and never torn down"
    return "it may have been deployed" if has_address or ownership.has_finished_artifact(site) else ""


def _of_killed_commands(fleet: Fleet, remove: bool) -> list[Orphan]:
    plugins = [f"process {plugin.pid} (a Pulumi plugin)" for plugin in engine_watch.stray_plugins(fleet.home)]
    items = [*plugins, *map(str, scratch.abandoned(fleet.home))]
    if items and remove:
        engine_watch.end_strays(fleet.home)
    return [Orphan(None, items, removed=remove)] if items else []
